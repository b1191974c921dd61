"""The three ways in which the default engine runs a kind on sharded weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.optim.dealer import Dealer, Place
from mamba2_megatron.optim.groups import OptimizerGroup
from mamba2_megatron.optim.kind import MatrixKind, Slot
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.parallel.param_spec import ParamSpec


class Updater(ABC):
    """Holds the state of one group's weights, which are this rank's masters by name.

    Attributes:
        state: this rank's piece of each tensor of the state, named WEIGHT/STATE.
        updates: the count of each weight for which this rank has state.
    """

    def __init__(self, group: OptimizerGroup, masters: Mapping[str, Tensor]) -> None:
        self._group = group
        # Transformer Engine refuses an empty shard. Apex, if one comes last, drops a launch.
        self._held = {name: master for name, master in masters.items() if local(master).numel()}
        self._states: dict[str, Mapping[str, Tensor]] = {}
        self.state: dict[str, Piece] = {}
        self.updates: dict[str, Tensor] = {}

    @abstractmethod
    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        """As `OptimizerKind.step`."""

    def _allocate(self, name: str, weight: Piece) -> None:
        self._states[name] = self._group.kind.new_state(weight.values)
        self.updates[name] = weight.values.new_zeros(())
        is_whole = weight.box.shape == weight.box.whole
        for key, values in self._states[name].items():
            piece = Piece.of(values) if is_whole else replace(weight, values=values)
            self.state[f"{name}/{key}"] = piece

    def _slot(self, name: str, weight: Tensor, gradient: Tensor) -> Slot:
        return Slot(weight, gradient, self._states[name], self.updates[name])

    def _pieces(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Of the weights and the gradients. Afresh, since FSDP may move their storage."""
        weights, gradients = {}, {}
        for name, master in self._held.items():
            assert master.grad is not None
            weights[name] = local(master)
            gradients[name] = local(master.grad).contiguous()
        return weights, gradients


class OnShards(Updater):
    """For an elementwise kind, or weights that no other rank holds. Nothing is sent."""

    def __init__(self, group: OptimizerGroup, masters: Mapping[str, Tensor]) -> None:
        super().__init__(group, masters)
        for name, master in masters.items():
            self._allocate(name, Piece.of(master))

    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        if slots := list(self._slots().values()):
            self._group.kind.step(slots, lr, self._group.weight_decay, divisor, skip)

    def _slots(self) -> dict[str, Slot]:
        weights, gradients = self._pieces()
        return {name: self._slot(name, weights[name], gradients[name]) for name in weights}


class OnShardsWithDealer(OnShards):
    """For a `MatrixKind`, whose state lies beside the weights' shards."""

    def __init__(
        self, group: OptimizerGroup, masters: Mapping[str, Tensor], dealer: Dealer
    ) -> None:
        super().__init__(group, masters)
        self._dealer = dealer

    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        kind, slots = self._group.kind, self._slots()
        assert isinstance(kind, MatrixKind)
        kind.update_shards(slots, self._dealer, lr, self._group.weight_decay, divisor, skip)
        if counts := [slot.updates for slot in slots.values()]:
            torch._foreach_add_(counts, [1 - skip] * len(counts))


class OnOwners(Updater):
    """For any other kind. One rank keeps a weight's state, and updates it whole for all."""

    def __init__(
        self,
        group: OptimizerGroup,
        masters: Mapping[str, Tensor],
        dealer: Dealer,
        device: torch.device,
    ) -> None:
        super().__init__(group, masters)
        self._dealer = dealer
        for job in filter(None, (one.job for one in dealer.rounds)):
            stand_in = torch.empty((), device=device).expand(job.placement.shape)
            for item in job.items:
                self._allocate(item.name, Piece.of(stand_in))

    def step(self, lr: float, divisor: Tensor | None, skip: Tensor) -> None:
        weights, gradients = self._pieces()
        for one in self._dealer.rounds:
            whole = one.gather(weights, torch.float32)
            its_gradients = one.gather(gradients, torch.float32)
            if one.job is not None:
                assert whole is not None and its_gradients is not None
                names = (item.name for item in one.job.items)
                slots = list(map(self._slot, names, whole, its_gradients))
                self._group.kind.step(slots, lr, self._group.weight_decay, divisor, skip)
            one.scatter(whole, weights, torch.float32)


def new_updater(
    group: OptimizerGroup, masters: Mapping[str, Tensor], specs: list[ParamSpec], place: Place
) -> Updater:
    kind = group.kind
    if not kind.is_dealt(place.grid):
        return OnShards(group, masters)
    dealer = Dealer(specs, kind.plan_rounds(specs, place.grid), place)
    if isinstance(kind, MatrixKind):
        return OnShardsWithDealer(group, masters, dealer)
    return OnOwners(group, masters, dealer, place.device)
