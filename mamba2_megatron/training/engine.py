"""What the loop asks of whatever holds the weights, and the default that does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.checkpoint.shards import StoredTensors
from mamba2_megatron.checkpoint.writer import Tensors
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.piece_norms import PieceNorms
from mamba2_megatron.parallel.transfer import start_reading
from mamba2_megatron.training.source_losses import source_losses, source_totals
from mamba2_megatron.training.step import TrainStep


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, but for the last two fields."""

    loss: float  # the mean cross-entropy of the global batch
    grad_norm: float  # before clipping
    skipped: bool  # one of those was not finite, so the weights and the optimizer did not change
    statistics: dict[str, float]  # the layers' own, and their auxiliary loss
    source_losses: dict[int, float]  # of the sources that it read, by index in data.train
    own_seconds: float = field(compare=False)  # this rank's work, without its waits for others
    gradient_norms: list[PieceNorms] | None = field(compare=False)


class Engine(Protocol):
    """The model and its optimizer, spread over the ranks. Every method is collective.

    A batch is this data-parallel rank's rows. The weights are unset until they are drawn,
    taken or restored.
    """

    language_model: LanguageModel

    def draw(self, seed: int) -> None:
        """Set the weights to their initial values."""

    def take_weights(self, stored: StoredTensors) -> None:
        """Set the weights from a disk. Each rank reads only its share."""

    def step(self, batch: Batch, lr: float, with_gradient_norms: bool = False) -> StepResult:
        """Train on a batch. An engine may always give the gradient norms, if they cost nothing."""

    def own_weights(self) -> Iterable[tuple[str, Tensor]]:
        """This rank's pieces of the fp32 weights. Over all the ranks, each value comes once."""

    def total_loss(self, batch: Batch) -> float:
        """The sum of each row's mean loss, over all ranks' rows. A rank may have none."""

    def tensors(self) -> Tensors:
        """The weights and the optimizer's state, for a checkpoint."""

    def restore(self, checkpoint: Checkpoint, updates: int) -> None:
        """Take its weights, and its optimizer's state, which has seen that many updates."""

    def close(self) -> None:
        """Undo whatever would keep its memory alive once nothing of ours refers to it."""


class TorchEngine:
    """`parallel.engine=torch`: every axis, with FSDP2 for data parallelism."""

    def __init__(self, config: Config, mesh: Mesh, device: torch.device) -> None:
        self.model = TrainStep.of(config, mesh, device)
        self.language_model = self.model.model
        self._optimizer = Optimizer(self.model.parameters, self.model.weights.parts, config.optim)

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        self.model.load(whole)

    def draw(self, seed: int) -> None:
        self.model.weights.draw(seed)

    def take_weights(self, stored: StoredTensors) -> None:
        self.model.weights.discard_opening()
        stored.fill(self._optimizer.weights())

    def step(self, batch: Batch, lr: float, with_gradient_norms: bool = False) -> StepResult:
        self.model.stopwatch.begin()
        loss = self.model.forward_backward(batch.tokens, batch.documents)
        grad_norm = self.model.gradient_norm()
        skip = (loss + grad_norm).isfinite().logical_not().float()
        if self.model.mesh.world_size > 1:
            dist.all_reduce(skip, dist.ReduceOp.MAX)
        self._optimizer.step(lr, grad_norm, skip)
        self.model.update_state(skip)
        by_source = source_totals(batch, self.model.row_losses, self.model.mesh.config.pp)
        statistics = self.model.statistics
        scalars = (value.view(1) for value in (loss, grad_norm, skip))
        read = start_reading(torch.cat([*scalars, by_source, statistics.totals]))
        # This needs no result of the step, so the GPU need not wait for Python to launch it.
        self.model.weights.open_ahead()
        mean, norm, skipped, *rest = read()  # the step's one wait for the device
        return StepResult(
            mean,
            norm,
            bool(skipped),
            statistics.named(rest[len(by_source) :]),
            source_losses(rest[: len(by_source)], mean),
            self.model.stopwatch.seconds(),
            self.model.weights.gradient_norms,
        )

    def own_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self.model.weights.counted_pieces()

    def total_loss(self, batch: Batch) -> float:
        return self.model.total_loss(batch.tokens, batch.documents).item()

    def tensors(self) -> Tensors:
        optimizer = self._optimizer
        return {"model": optimizer.weights().items(), "optimizer": optimizer.state.items()}

    def restore(self, checkpoint: Checkpoint, updates: int) -> None:
        self.take_weights(checkpoint.weights)
        checkpoint.moments.fill(self._optimizer.state)
        self._optimizer.set_updates(updates)

    def close(self) -> None:
        """Nothing outside this object refers to its tensors."""
