"""`rotary`: position encoding by rotating pairs of dimensions."""

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, backend: Backend | None = None) -> Tensor:
    """Turn dimensions i and i + R of each head together, for i < R, and pass the rest through.

    x (b, T, H, P); cos, sin (T, R), in fp32 or wider, which get no gradient.
    """
    (_, T, _, P), R = x.shape, cos.shape[-1]
    check_shapes("rotary", cos=(cos, (T, R)), sin=(sin, (T, R)))
    if 2 * R > P:
        raise ValueError(f"rotary: {R} pairs do not fit in heads of {P}")
    if use_triton("rotary", backend, x):
        from mamba2_megatron.kernels.rotary.stages import Rotary

        return Rotary.apply(x, cos, sin)
    first, second, still = x.split([R, R, P - 2 * R], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    turned = first * cos - second * sin, first * sin + second * cos
    return torch.cat([*(t.to(x.dtype) for t in turned), still], dim=-1)
