"""What an optimizer says about itself. The engines, checkpoints and the planner know no more."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.plugins import read_options

Shape = tuple[int, ...]
FP32_BYTES = 4


class Slot(NamedTuple):
    """What this rank holds of one weight, as plain, contiguous fp32 tensors on one device."""

    weight: Tensor
    gradient: Tensor
    state: Mapping[str, Tensor]  # by the kind's `state_names`
    updates: Tensor  # () the count before this update, without the skipped steps


class UpdateCost(NamedTuple):
    bytes_moved: float
    flops: float = 0.0  # of matrix products


class OptimizerKind(ABC):
    """Subclass this, give it a `name` and an `update`, and list it in a module's `OPTIMIZERS`.

    Attributes:
        name: what `optim=NAME` selects.
        state_names: the fp32 tensors kept for each weight. They start at zero, and are saved.
        reads: which of `optim.betas`, `optim.eps` and `optim.backend` it reads from `config`.
        elementwise: each value's update depends on that value's own gradient and state alone, so
            it may run on shards. Otherwise only layouts that keep weights whole are accepted.
        supports_zero: DeepSpeed's ZeRO may run it, on flat partitions of many weights.
        supports_offload: DeepSpeed may run it on the CPU while the model is on a GPU.
        options: its `Options`, with the values of `optim.options`.
    """

    name: ClassVar[str]
    state_names: ClassVar[tuple[str, ...]] = ()
    reads: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False
    supports_zero: ClassVar[bool] = False
    supports_offload: ClassVar[bool] = False

    @dataclass
    class Options:
        """Replace this with a dataclass of the kind's own settings."""

    def __init__(self, config: OptimConfig) -> None:
        self.config = config
        self.options = read_options("optim.options", self.Options, config.options)

    @abstractmethod
    def update(self, slots: list[Slot], lr: float, weight_decay: float) -> None:
        """Change each slot's weight and state in place. The gradients are finite and clipped."""

    def claims(self, spec: ParamSpec) -> bool:
        """Whether this kind updates that weight. Choose by `spec.role`: AdamW takes the rest."""
        return True

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Of the state of a weight of that shape. An elementwise kind leaves this as it is."""
        return dict.fromkeys(self.state_names, shape)

    def update_cost(self, shape: Shape) -> UpdateCost:
        """For the planner. By default, one read and one write of each tensor."""
        values = 2 * math.prod(shape) + sum(map(math.prod, self.state_shapes(shape).values()))
        return UpdateCost(bytes_moved=2 * FP32_BYTES * values)

    def check(self, parallel: ParallelConfig) -> None:  # noqa: B027
        """Raise a UserError, with the fix, for settings that this kind cannot run with."""

    def check_device(self, device: torch.device) -> None:  # noqa: B027
        """Likewise for this rank's device and libraries, at start-up."""

    # The rest is what the trainer calls. A kind need not replace any of it.

    @property
    def claims_everything(self) -> bool:
        return type(self).claims is OptimizerKind.claims

    def unsupported_reason(self, parallel: ParallelConfig, world_size: int) -> str | None:
        """Why this kind cannot run on that layout, with the fix."""
        chosen = f"optim={self.name}"
        if parallel.engine == "deepspeed":
            if not (self.supports_zero and self.elementwise):
                return f"{chosen} does not support DeepSpeed's ZeRO. Use parallel.engine=torch"
            if parallel.offload_optimizer and not self.supports_offload:
                return f"{chosen} does not support parallel.offload_optimizer. Leave that out"
        elif not self.elementwise and parallel.tp * parallel.shards(world_size) > 1:
            return (
                f"{chosen} needs whole weights, as it does not declare `elementwise = True`, and "
                "this layout shards them. Set parallel.tp=1 parallel.shard_within=1"
            )
        return None

    def new_state(self, weight: Tensor) -> Mapping[str, Tensor]:
        """Read-only, so that assigning a new tensor, which no checkpoint would see, fails."""
        shapes = self.state_shapes(tuple(weight.shape))
        if self.elementwise and set(shapes.values()) - {tuple(weight.shape)}:
            raise UserError(
                f"optim={self.name} is declared elementwise, so each tensor of its state must have "
                "its weight's shape. Remove either `state_shapes` or `elementwise = True`."
            )
        return MappingProxyType({name: weight.new_zeros(shape) for name, shape in shapes.items()})

    @torch.no_grad()
    def step(
        self,
        slots: list[Slot],
        lr: float,
        weight_decay: float,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """Divide the gradients by `divisor`, update, and count. Nothing changes if `skip` is 1.

        This waits for the device, to read `skip`. A kernel that can skip by itself need not.
        """
        if skip:
            return
        if divisor is not None:
            torch._foreach_div_([slot.gradient for slot in slots], divisor)
        self.update(slots, lr, weight_decay)
        torch._foreach_add_([slot.updates for slot in slots], 1)
