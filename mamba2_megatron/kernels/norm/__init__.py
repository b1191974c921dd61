"""The RMS norms: gated inside the mixer, and fused with the residual add between layers.

A `caster` is that of the FP8 projection which takes the result. Triton then does its cast too.
"""

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.norm import reference


def gated_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    groups: int = 1,
    eps: float = 1e-5,
    caster: Caster | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Normalise `x * SiLU(z)` within each group of channels. x, z (..., D); weight (D,)."""
    check_shapes("gated_norm", z=(z, x.shape), weight=(weight, x.shape[-1:]))
    if x.shape[-1] % groups:
        raise ValueError(f"gated_norm: {groups} groups do not divide {x.shape[-1]} channels")
    if use_triton("gated_norm", backend, x):
        from mamba2_megatron.kernels.norm.autograd import Gate

        return Gate.apply(x, z, weight, groups, eps, caster)[0]
    return reference.gated_norm(x, z, weight, groups, eps)


def gate_and_sum_squares(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    caster: Caster | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated norm short of its division, for a group that is split among ranks.

    Returns `x * SiLU(z) * weight` (..., D), and the fp32 sum of squares (...) of `x * SiLU(z)`.
    """
    check_shapes("gated_norm", z=(z, x.shape), weight=(weight, x.shape[-1:]))
    if use_triton("gated_norm", backend, x):
        from mamba2_megatron.kernels.norm.autograd import Gate

        y, squares = Gate.apply(x, z, weight, 1, None, caster)
        return y, squares.squeeze(-1)
    return reference.gate_and_sum_squares(x, z, weight)


def divide_by_rms(
    x: Tensor, squares: Tensor, width: int, eps: float, *, backend: Backend | None = None
) -> Tensor:
    """That division: of x (..., D) by the root of the mean of `width` summed `squares` (...)."""
    check_shapes("divide_by_rms", squares=(squares, x.shape[:-1]))
    if use_triton("divide_by_rms", backend, x):
        from mamba2_megatron.kernels.norm.division import Divide

        return Divide.apply(x, squares, width, eps)
    return (x * (squares / width + eps).rsqrt()[..., None]).to(x.dtype)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    *,
    dtype: torch.dtype,
    eps: float = 1e-5,
    caster: Caster | None = None,
    update_caster: Caster | None = None,
    update_scale: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Add the last layer's `update` to the fp32 `residual` (..., D), and normalise the sum.

    Returns the normalised sum in `dtype`, and the sum itself in fp32. `update_caster` is that of
    the FP8 projection which takes the gradient of `update`. Each row of `update` is first
    multiplied by its `update_scale` (...), which is in fp32 and gets no gradient.
    """
    check_shapes(
        "add_norm",
        update=(update, residual.shape),
        weight=(weight, residual.shape[-1:]),
        update_scale=(update_scale, residual.shape[:-1]),
    )
    update_scale = None if update_scale is None else update_scale.detach().contiguous()
    if use_triton("add_norm", backend, residual):
        from mamba2_megatron.kernels.norm.autograd import AddNorm

        normalised, total = AddNorm.apply(
            residual, update, weight, eps, dtype, caster, update_caster, update_scale
        )
        return normalised, residual if total is None else total
    if update is not None and update_scale is not None:
        update = update * update_scale[..., None]
    return reference.add_norm(residual, update, weight, eps, dtype)
