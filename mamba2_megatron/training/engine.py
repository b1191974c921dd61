"""What the loop asks of whatever holds the weights, and the default that does."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.checkpoint.writer import Tensors
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.training.optimizer import Optimizer
from mamba2_megatron.training.step import TrainStep


class Engine(Protocol):
    """The model and its optimizer, spread over the ranks. Every method is collective.

    A batch is this data-parallel rank's rows. The weights are unset until `load` or `restore`.
    """

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        """Set the weights from whole tensors."""

    def step(self, batch: Batch, lr: float) -> tuple[float, float, bool]:
        """Train on a batch. Return its mean loss, the gradient's norm before clipping, and whether
        the update was skipped, as it is on every rank if either is not finite."""

    def total_loss(self, batch: Batch) -> float:
        """The sum of each row's mean loss, over all ranks' rows. A rank may have none."""

    def tensors(self) -> Tensors:
        """The weights and moments, for a checkpoint."""

    def restore(self, checkpoint: Checkpoint, updates: int) -> None:
        """Take its weights, and its moments, which have seen that many updates."""


class TorchEngine:
    """`parallel.engine=torch`: every axis, with FSDP2 for data parallelism."""

    def __init__(self, config: Config, mesh: Mesh, device: torch.device) -> None:
        self.model = TrainStep.of(config, mesh, device)
        self._optimizer = Optimizer(self.model.parameters, self.model.no_weight_decay, config.optim)

    def load(self, whole: Callable[[ParamSpec], Tensor]) -> None:
        self.model.load(whole)

    def step(self, batch: Batch, lr: float) -> tuple[float, float, bool]:
        loss = self.model.forward_backward(batch.tokens, batch.documents)
        grad_norm = self.model.gradient_norm()
        skip = (loss + grad_norm).isfinite().logical_not().float()
        if self.model.mesh.world_size > 1:
            dist.all_reduce(skip, dist.ReduceOp.MAX)
        self._optimizer.step(lr, grad_norm, skip)
        # The step's one wait for the device, after all of its work is queued.
        values = torch.stack([loss, grad_norm, skip]).tolist()
        return values[0], values[1], bool(values[2])

    def total_loss(self, batch: Batch) -> float:
        return self.model.total_loss(batch.tokens, batch.documents).item()

    def tensors(self) -> Tensors:
        optimizer = self._optimizer
        return {"model": optimizer.weights().items(), "optimizer": optimizer.moments.items()}

    def restore(self, checkpoint: Checkpoint, updates: int) -> None:
        checkpoint.weights.fill(self._optimizer.weights())
        checkpoint.moments.fill(self._optimizer.moments)
        self._optimizer.set_updates(updates)
