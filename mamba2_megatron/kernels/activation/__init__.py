"""The MLP activations, each in one pass."""

import math

import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.fp8 import Caster


def swiglu(
    up: Tensor, gate: Tensor, *, caster: Caster | None = None, backend: Backend | None = None
) -> Tensor:
    """`up * SiLU(gate)`, both (..., D)."""
    check_shapes("swiglu", gate=(gate, up.shape))
    if use_triton("swiglu", backend, up):
        from mamba2_megatron.kernels.norm.autograd import Gate

        # The gated norm with no norm. Its groups are then only tiles.
        return Gate.apply(up, gate, None, column_tiles(up.shape[-1]), None, caster)[0]
    return up * F.silu(gate)


def column_tiles(width: int) -> int:
    """Into how many a row is cut, so that each is a power of two wide."""
    return width // math.gcd(width, 2048)


def squared_relu(x: Tensor, *, backend: Backend | None = None) -> Tensor:
    if use_triton("squared_relu", backend, x):
        from mamba2_megatron.kernels.activation.stages import SquaredRelu

        return SquaredRelu.apply(x)
    return F.relu(x).square()
