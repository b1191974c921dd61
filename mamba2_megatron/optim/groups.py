"""Which kind of optimizer updates each weight, and with how much weight decay."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.optim.kind import FP32_BYTES, OptimizerKind, Shape, Slot, UpdateCost
from mamba2_megatron.parallel.param_spec import ParamSpec


class _Untrained(OptimizerKind):
    """For weights that are saved, but that no optimizer may change."""

    name = "untrained"
    elementwise = True

    def update(self, slots: list[Slot], lr: float, weight_decay: float) -> None:
        pass

    def step(self, *_: object, **__: object) -> None:
        """Without the wait for the device."""

    def update_cost(self, shape: Shape) -> UpdateCost:
        return UpdateCost(bytes_moved=0)


class OptimizerGroup(NamedTuple):
    """Weights of one group are updated by one call."""

    kind: OptimizerKind
    decays: bool

    @property
    def weight_decay(self) -> float:
        return self.kind.config.weight_decay if self.decays else 0.0


class OptimizerCosts(NamedTuple):
    """For the planner. Each is the mean over a model's parameters."""

    state_bytes: float  # beside the master weight
    bytes_moved: float  # by an update
    flops: float


def assign_groups(specs: Iterable[ParamSpec], config: OptimConfig) -> dict[str, OptimizerGroup]:
    """The group of each weight, by its name. The fallback takes those left unclaimed."""
    chosen, fallback, untrained = config.kind(), config.fallback(), _Untrained(config)

    def kind_of(spec: ParamSpec) -> OptimizerKind:
        if not spec.trainable:
            return untrained
        return chosen if chosen.claims(spec) else fallback

    return {spec.name: OptimizerGroup(kind_of(spec), spec.weight_decay) for spec in specs}


def optimizer_costs(specs: list[ParamSpec], config: OptimConfig) -> OptimizerCosts:
    groups = assign_groups(specs, config)
    state_bytes = bytes_moved = flops = 0.0
    for spec in specs:
        kind = groups[spec.name].kind
        state_bytes += FP32_BYTES * sum(map(math.prod, kind.state_shapes(spec.shape).values()))
        cost = kind.update_cost(spec.shape)
        bytes_moved += cost.bytes_moved
        flops += cost.flops
    count = sum(math.prod(spec.shape) for spec in specs)
    return OptimizerCosts(state_bytes / count, bytes_moved / count, flops / count)
