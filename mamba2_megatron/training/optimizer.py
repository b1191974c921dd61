"""Fused AdamW on this rank's shards, which clips and skips without asking the host."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.training import OptimConfig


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
            for moment in ("exp_avg", "exp_avg_sq")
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
        # The kernel divides each gradient by this as it reads it, so clipping costs no pass.
        divisor = None if config.clip is None else (grad_norm.float() / config.clip).clamp(min=1)
        for decay, names in self._by_decay:
            adamw(
                params=[_local(self._parameters[name]) for name in names],
                grads=[_local(self._parameters[name].grad).contiguous() for name in names],
                exp_avgs=[self.moments[f"{name}/exp_avg"].values for name in names],
                exp_avg_sqs=[self.moments[f"{name}/exp_avg_sq"].values for name in names],
                max_exp_avg_sqs=[],
                state_steps=[self._counts[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=lr,
                weight_decay=decay,
                eps=config.eps,
                maximize=False,
            )


def _local(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
