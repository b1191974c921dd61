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
from mamba2_megatron.model.cost import FP32
from mamba2_megatron.model.init import zeros
from mamba2_megatron.optim.dealer import Dealer, Place
from mamba2_megatron.optim.dealing import Grid, Job, Shape, plan_rounds
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.plugins import read_options


class Slot(NamedTuple):
    """What this rank holds of one weight, as plain, contiguous fp32 tensors on one device."""

    weight: Tensor
    gradient: Tensor
    state: Mapping[str, Tensor]  # by the kind's `state_names`
    updates: Tensor  # () the count before this update, without the skipped steps


class UpdateCost(NamedTuple):
    bytes_moved: float
    flops: float = 0.0  # of matrix products
    scratch_bytes: float = 0.0


class OptimizerKind(ABC):
    """Subclass this, give it a `name` and an `update`, and list it in a module's `OPTIMIZERS`.

    Attributes:
        name: what `optim=NAME` selects.
        state_names: the fp32 tensors kept for each weight. They start at zero, and are saved.
        reads: which of `optim.betas`, `optim.eps` and `optim.backend` it reads from `config`.
        elementwise: each value's update depends on that value's own gradient and state alone, so
            it may run on shards. Otherwise one rank updates each weight whole, for all.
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
        return UpdateCost(bytes_moved=2 * FP32 * values)

    def check(self, parallel: ParallelConfig) -> None:  # noqa: B027
        """Raise a UserError, with the fix, for settings that this kind cannot run with."""

    def check_device(self, device: torch.device) -> None:  # noqa: B027
        """Likewise for this rank's device and libraries, at start-up."""

    # The rest is what the trainer calls. A kind need not replace any of it.

    @property
    def claims_everything(self) -> bool:
        return type(self).claims is OptimizerKind.claims

    def unsupported_reason(self, parallel: ParallelConfig) -> str | None:
        """Why this kind cannot run on that layout, with the fix."""
        chosen = f"optim={self.name}"
        if parallel.engine == "deepspeed":
            if not (self.supports_zero and self.elementwise):
                return f"{chosen} does not support DeepSpeed's ZeRO. Use parallel.engine=torch"
            if parallel.offload_optimizer and not self.supports_offload:
                return f"{chosen} does not support parallel.offload_optimizer. Leave that out"
        if parallel.ep > 1 and not (self.elementwise or isinstance(self, MatrixKind)):
            return (
                f"{chosen} needs whole weights, so it does not support parallel.ep. Set that to 1"
            )
        return None

    def is_dealt(self, grid: Grid) -> bool:
        """Whether its weights go through a `Dealer` on those ranks."""
        return not self.elementwise and grid.ranks > 1

    def plan_rounds(self, specs: list[ParamSpec], grid: Grid) -> list[list[Job]]:
        unstack = isinstance(self, MatrixKind)
        return plan_rounds(specs, grid, lambda shape: self.update_cost(shape).flops, unstack)

    def new_state(self, weight: Tensor) -> Mapping[str, Tensor]:
        """Read-only, so that assigning a new tensor, which no checkpoint would see, fails."""
        shapes = self.state_shapes(tuple(weight.shape))
        on_shards = self.elementwise or isinstance(self, MatrixKind)
        if on_shards and set(shapes.values()) - {tuple(weight.shape)}:
            raise UserError(
                f"optim={self.name} runs on shards, so each tensor of its state must have its "
                "weight's shape. Remove `state_shapes`, or make it a plain OptimizerKind without "
                "`elementwise = True`."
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


class MatrixKind(OptimizerKind):
    """A kind that is elementwise but for one function of each whole matrix.

    Its state stays beside the weights' shards, and only that function's input and output travel.
    A weight of three dimensions is a stack of matrices.

    Attributes:
        matrix_dtype: what it gives `Dealer.transform`. The planner reads it too.
    """

    matrix_dtype: ClassVar[torch.dtype] = torch.float32

    @abstractmethod
    def update_shards(
        self,
        slots: Mapping[str, Slot],
        dealer: Dealer,
        lr: float,
        weight_decay: float,
        divisor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """As `step`, but it need not count. Every rank must call `dealer.transform` alike.

        `slots` are by the weights' names. They leave out empty shards, so there may be none.
        """

    def update(self, slots: list[Slot], lr: float, weight_decay: float) -> None:
        """On whole weights, with no other rank."""
        by_name = {str(index): slot for index, slot in enumerate(slots)}
        specs = [
            ParamSpec(name, tuple(slot.weight.shape), zeros, role=Role.LINEAR, dtype="fp32")
            for name, slot in by_name.items()
        ]
        alone = Place(slots[0].weight.device)
        dealer = Dealer(specs, self.plan_rounds(specs, alone.grid), alone)
        self.update_shards(by_name, dealer, lr, weight_decay, divisor=None, skip=None)

    def is_dealt(self, grid: Grid) -> bool:
        return True  # on one rank too, where the dealer batches them
