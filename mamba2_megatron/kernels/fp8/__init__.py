"""Matrices in 8-bit floats, with one scale each.

The scale is the largest power of 4 (of 16, for gradients) under which nothing overflows. It follows
from the matrix alone, so there is no history to save or to go stale. As it moves only exponents,
how a value rounds does not depend on which others share its micro-batch or rank. And as its steps
are coarse it seldom changes, so a kernel can cast with the last one while it finds the new one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton

PRECISE, WIDE_RANGE = torch.float8_e4m3fn, torch.float8_e5m2  # for values, and for gradients
OCTAVES = {PRECISE: 2, WIDE_RANGE: 4}  # between scales
ALIGNMENT = 16  # of the sizes in a matmul


class Fp8(NamedTuple):
    """A matrix (M, K) that is `values * unit`. FP8 matmuls sum along rows, hence two copies."""

    values: Tensor  # (M, K)
    transposed: Tensor  # (K, M), padded with zeros to the alignment
    unit: Tensor  # () fp32

    @classmethod
    def empty_like(cls, x: Tensor, dtype: torch.dtype) -> "Fp8":
        M, K = x.shape
        return cls(
            x.new_empty(M, K, dtype=dtype),
            x.new_empty(K, M + -M % ALIGNMENT, dtype=dtype),
            x.new_empty((), dtype=torch.float32),
        )


def quantise(x: Tensor, out: Fp8, guess: Tensor, *, backend: Backend | None = None) -> Fp8:
    """Fill and return `out`. A value that is not finite stays so.

    `guess` is an fp32 scalar, which is set to the scale. A right one saves a pass, and no more.
    """
    octaves = OCTAVES[out.values.dtype]
    if use_triton("quantise", backend, x):
        from mamba2_megatron.kernels.fp8.stages import quantise_pass

        quantise_pass(x.contiguous(), guess, out.values, out.transposed, out.unit, octaves)
        return out
    room = torch.finfo(out.values.dtype).max / x.abs().max().float().clamp(min=1e-30)
    scale = guess.copy_(((room.double().log2() / octaves).floor() * octaves).exp2())
    scaled = x.float() * scale
    out.values.copy_(scaled)
    out.transposed.copy_(torch.nn.functional.pad(scaled.T, (0, -len(x) % ALIGNMENT)))
    out.unit.copy_(1 / scale)
    return out


def product(a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`, summed in fp32."""
    return torch._scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype)
