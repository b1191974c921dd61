"""Which kind of optimizer updates each weight, and with how much weight decay."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.optim.dealing import Shape
from mamba2_megatron.optim.kind import OptimizerKind, Slot, UpdateCost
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


def assign_groups(specs: Iterable[ParamSpec], config: OptimConfig) -> dict[str, OptimizerGroup]:
    """The group of each weight, by its name. The fallback takes those left unclaimed."""
    chosen, fallback, untrained = config.kind(), config.fallback(), _Untrained(config)

    def kind_of(spec: ParamSpec) -> OptimizerKind:
        if not spec.trainable:
            return untrained
        return chosen if chosen.claims(spec) else fallback

    decayed = config.weight_decay_roles
    return {spec.name: OptimizerGroup(kind_of(spec), spec.role in decayed) for spec in specs}


def by_group(
    specs: Collection[ParamSpec], config: OptimConfig
) -> dict[OptimizerGroup, list[ParamSpec]]:
    """The weights of each group, in their own order."""
    groups = assign_groups(specs, config)
    members: dict[OptimizerGroup, list[ParamSpec]] = {}
    for spec in specs:
        members.setdefault(groups[spec.name], []).append(spec)
    return members
