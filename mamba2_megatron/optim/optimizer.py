"""The default engine's optimizer: clipping, and each kind's update on this rank's shards."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.optim.groups import OptimizerGroup, assign_groups
from mamba2_megatron.optim.kind import Slot
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.parallel.param_spec import ParamSpec


class Optimizer:
    """Holds the optimizer's state, and hands each kind plain local tensors.

    Args:
        parameters: this rank's fp32 masters by checkpoint name, as DTensors if sharded.
        specs: their declarations, by the same names.

    Attributes:
        state: this rank's piece of each tensor of the state, named WEIGHT/STATE.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], specs: Mapping[str, ParamSpec], config: OptimConfig
    ) -> None:
        self._parameters = parameters
        self._clip = config.clip
        self._members: dict[OptimizerGroup, list[str]] = {}
        self._states: dict[str, Mapping[str, Tensor]] = {}
        self._updates: dict[str, Tensor] = {}
        self.state: dict[str, Piece] = {}

        groups = assign_groups(specs.values(), config)
        for name, weight in self.weights().items():
            kind = groups[name].kind
            if not kind.elementwise and weight.box.shape != weight.box.whole:
                raise ValueError(f"{kind.name} is not elementwise, and {name} is sharded")
            self._states[name] = kind.new_state(weight.values)
            self._updates[name] = weight.values.new_zeros(())
            for key, values in self._states[name].items():
                piece = replace(weight, values=values) if kind.elementwise else Piece.of(values)
                self.state[f"{name}/{key}"] = piece
            # Transformer Engine refuses an empty shard. Apex, if one comes last, drops a launch.
            if weight.values.numel():
                self._members.setdefault(groups[name], []).append(name)

    def weights(self) -> dict[str, Piece]:
        """Views made afresh, since FSDP may move a parameter's storage."""
        return {name: Piece.of(parameter) for name, parameter in self._parameters.items()}

    def set_updates(self, count: int) -> None:
        """How many updates the state has seen."""
        for updates in self._updates.values():
            updates.fill_(count)

    @torch.no_grad()
    def step(self, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        """Nothing changes if `skip`, a float on the device, is 1."""
        divisor = None if self._clip is None else (grad_norm.float() / self._clip).clamp(min=1)
        for group, names in self._members.items():
            slots = [self._slot(name) for name in names]
            group.kind.step(slots, lr, group.weight_decay, divisor, skip)

    def _slot(self, name: str) -> Slot:
        parameter = self._parameters[name]
        assert parameter.grad is not None
        gradient = local(parameter.grad).contiguous()
        return Slot(local(parameter), gradient, self._states[name], self._updates[name])
