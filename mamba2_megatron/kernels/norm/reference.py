"""The RMS norms in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalise(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    gated = (_widen(x) * F.silu(_widen(z))).unflatten(-1, (groups, -1))
    return (_normalise(gated, eps).flatten(-2) * weight).to(x.dtype)


def gate_and_sum_squares(x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    gated = _widen(x) * F.silu(_widen(z))
    return (gated * weight).to(x.dtype), gated.square().sum(-1)


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if update is not None:
        residual = residual + update
    return (_normalise(residual, eps) * weight).to(dtype), residual
