"""The RMS norms: gated inside the mixer, and fused with the residual add between layers."""

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton
from mamba2_megatron.kernels.norm import reference


def gated_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    groups: int = 1,
    eps: float = 1e-5,
    backend: Backend | None = None,
) -> Tensor:
    """Normalise `x * SiLU(z)` within each group of channels. x, z (..., D); weight (D,)."""
    use_triton("gated_norm", backend, x)
    return reference.gated_norm(x, z, weight, groups, eps)


def gate_and_sum_squares(
    x: Tensor, z: Tensor, weight: Tensor, *, backend: Backend | None = None
) -> tuple[Tensor, Tensor]:
    """The gated norm short of its division, for a group that is split among ranks.

    Returns `x * SiLU(z) * weight` (..., D), and the fp32 sum of squares (...) of `x * SiLU(z)`.
    """
    use_triton("gated_norm", backend, x)
    return reference.gate_and_sum_squares(x, z, weight)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    *,
    dtype: torch.dtype,
    eps: float = 1e-5,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Add the last layer's `update` to the fp32 `residual` (..., D), and normalise the sum.

    Returns the normalised sum in `dtype`, and the sum itself in fp32.
    """
    use_triton("add_norm", backend, residual)
    return reference.add_norm(residual, update, weight, eps, dtype)
