"""What the loop asks of whatever holds the weights, and the default that does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.checkpoint.shards import StoredTensors
from mamba2_megatron.checkpoint.writer import Tensors
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.transfer import start_reading
from mamba2_megatron.training.step import TrainStep


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float  # the mean cross-entropy of the global batch
    grad_norm: float  # before clipping
    skipped: bool  # one of those was not finite, so the weights and the optimizer did not change
    statistics: dict[str, float]  # the layers' own, and their auxiliary loss


class Engine(Protocol):
    """The model and its optimizer, spread over the ranks. Every method is collective.

    A batch is this data-parallel rank's rows. The weights are unset until they are drawn,
    taken or restored.
    """

    def draw(self, seed: int) -> None:
        """Set the weights to their initial values."""

    def take_weights(self, stored: StoredTensors) -> None:
        """Set the weights from a disk. Each rank reads only its share."""

    def step(self, batch: Batch, lr: float) -> StepResult:
        """Train on a batch."""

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
        self._optimizer = Optimizer(self.model.parameters, self.model.weights.parts, config.optim)

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        self.model.load(whole)

    def draw(self, seed: int) -> None:
        self.model.weights.draw(seed)

    def take_weights(self, stored: StoredTensors) -> None:
        self.model.weights.discard_opening()
        stored.fill(self._optimizer.weights())

    def step(self, batch: Batch, lr: float) -> StepResult:
        loss = self.model.forward_backward(batch.tokens, batch.documents)
        grad_norm = self.model.gradient_norm()
        skip = (loss + grad_norm).isfinite().logical_not().float()
        if self.model.mesh.world_size > 1:
            dist.all_reduce(skip, dist.ReduceOp.MAX)
        self._optimizer.step(lr, grad_norm, skip)
        self.model.update_state(skip)
        read = start_reading(torch.stack([loss, grad_norm, skip]))
        # This needs no result of the step, so the GPU need not wait for Python to launch it.
        self.model.weights.open_ahead()
        values = read()  # the step's one wait for the device
        return StepResult(values[0], values[1], bool(values[2]), self.model.statistics.as_floats())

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
