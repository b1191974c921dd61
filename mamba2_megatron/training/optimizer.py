"""The default engine's optimizer: AdamW, with clipping, on this rank's shards."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.training.adamw import MOMENTS, Slot, update


class Optimizer:
    """The update is elementwise, so it runs on plain local tensors whatever their sharding."""

    def __init__(
        self, parameters: Mapping[str, Tensor], no_decay: Collection[str], config: OptimConfig
    ) -> None:
        self._parameters, self._config = parameters, config
        self._by_decay = [
            (config.weight_decay, [name for name in parameters if name not in no_decay]),
            (0.0, [name for name in parameters if name in no_decay]),
        ]
        weights = self.weights()
        self.moments = {
            f"{name}/{moment}": replace(piece, values=torch.zeros_like(piece.values))
            for name, piece in weights.items()
            for moment in MOMENTS
        }
        self._counts = {
            name: piece.values.new_zeros((), dtype=torch.float32) for name, piece in weights.items()
        }

    def weights(self) -> dict[str, Piece]:
        """Views made afresh, since FSDP may move a parameter's storage."""
        return {name: Piece.of(parameter) for name, parameter in self._parameters.items()}

    def set_updates(self, count: int) -> None:
        """How many updates the moments have seen, which sets Adam's bias correction."""
        for tensor in self._counts.values():
            tensor.fill_(count)

    @torch.no_grad()
    def step(self, lr: float, grad_norm: Tensor, skip: Tensor) -> None:
        """Nothing changes if `skip`, a float on the device, is 1."""
        config = self._config
        divisor = None if config.clip is None else (grad_norm.float() / config.clip).clamp(min=1)
        for decay, names in self._by_decay:
            slots = [self._slot(name) for name in names]
            update(slots, config, lr=lr, weight_decay=decay, divisor=divisor, skip=skip)

    def _slot(self, name: str) -> Slot:
        parameter = self._parameters[name]
        exp_avg, exp_avg_sq = (self.moments[f"{name}/{moment}"].values for moment in MOMENTS)
        assert parameter.grad is not None
        gradient = local(parameter.grad).contiguous()
        return Slot(local(parameter), gradient, exp_avg, exp_avg_sq, self._counts[name])
