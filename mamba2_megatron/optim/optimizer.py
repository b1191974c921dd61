"""The default engine's optimizer: clipping, and each kind's update of this rank's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.optim.dealer import Place
from mamba2_megatron.optim.groups import by_group
from mamba2_megatron.optim.updaters import new_updater
from mamba2_megatron.parallel.mesh import axis_size
from mamba2_megatron.parallel.param_spec import ParamSpec


class Optimizer:
    """Holds the optimizer's state. Every rank builds it, and takes each step.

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
        first = next(iter(parameters.values()))
        ep = max(axis_size(getattr(p, "device_mesh", None), "ep") for p in parameters.values())
        place = Place(first.device) if config.kind().elementwise else Place.of(first, ep)
        self._updaters = [
            new_updater(group, {spec.name: parameters[spec.name] for spec in some}, some, place)
            for group, some in by_group(specs.values(), config).items()
        ]
        self.state = {name: piece for one in self._updaters for name, piece in one.state.items()}

    def weights(self) -> dict[str, Piece]:
        """Views made afresh, since FSDP may move a parameter's storage."""
        return {name: Piece.of(parameter) for name, parameter in self._parameters.items()}

    def set_updates(self, count: int) -> None:
        """How many updates the state has seen."""
        for updater in self._updaters:
            for updates in updater.updates.values():
                updates.fill_(count)

    @torch.no_grad()
    def step(self, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        """No weight or state changes if `skip`, a float on the device, is 1.

        The gradients may be overwritten.
        """
        divisor = None if self._clip is None else (grad_norm.float() / self._clip).clamp(min=1)
        for updater in self._updaters:
            updater.step(lr, divisor, skip)
