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

        # The gated norm with no norm. Its groups are then only tiles, best a power of two wide.
        tiles = up.shape[-1] // math.gcd(up.shape[-1], 2048)
        return Gate.apply(up, gate, None, tiles, None, caster)[0]
    return up * F.silu(gate)


def squared_relu(x: Tensor, *, backend: Backend | None = None) -> Tensor:
    if use_triton("squared_relu", backend, x):
        from mamba2_megatron.kernels.activation.stages import SquaredRelu

        return SquaredRelu.apply(x)
    return F.relu(x).square()
