"""Rotary positions in Triton. The backward pass is the same turn the other way."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.annotations import Float, Int, Pointer
from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher, power_of_two


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y, cos, sin = x.new_empty(x.shape), cos.contiguous(), sin.contiguous()
        rotary_pass(x, cos, sin, y, 1.0)
        ctx.save_for_backward(cos, sin)
        ctx.slot = slot_of(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (cos, sin), dx = ctx.saved_tensors, new_gradient(ctx.slot, dy)
        rotary_pass(dy, cos, sin, dx, -1.0)
        return dx, None, None


@launcher("y")
def rotary_pass(x: Tensor, cos: Tensor, sin: Tensor, y: Tensor, direction: float) -> Launches:
    x = x if x.stride(3) == 1 else x.contiguous()
    (b, T, H, P), R = x.shape, cos.shape[1]
    strides = *x.stride()[:3], *y.stride()[:3]
    unit = math.gcd(8, *strides)  # tells the compiler how wide a load may be
    rows = 32
    yield Launch(
        _rotary, ceil_div(b * T * H, rows),
        x, cos, sin, y, direction, b, T, *(stride // unit for stride in strides),
        unit, H, P, R, rows, power_of_two(R), power_of_two(max(P - 2 * R, 1)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "T", "x_b", "x_t", "x_h", "y_b", "y_t", "y_h"])
def _rotary(
    X: Pointer, Cos: Pointer, Sin: Pointer, Y: Pointer, direction: Float, batch: Int, T: Int,
    x_b: Int, x_t: Int, x_h: Int, y_b: Int, y_t: Int, y_h: Int, UNIT: tl.constexpr,
    H: tl.constexpr, P: tl.constexpr, R: tl.constexpr, ROWS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_STILL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, h = (row // H).to(tl.int32), row % H
    b, t = (token // T).to(tl.int64), (token % T).to(tl.int64)
    X += (b * x_b + t * x_t + h * x_h) * UNIT
    Y += (b * y_b + t * y_t + h * y_h) * UNIT

    i = tl.arange(0, BLOCK_PAIRS)[None, :]
    mask = (b < batch) & (i < R)
    first, second = tl.load(X + i, mask).to(tl.float32), tl.load(X + R + i, mask).to(tl.float32)
    cos, sin = tl.load(Cos + t * R + i, mask), tl.load(Sin + t * R + i, mask) * direction
    if P > 2 * R:
        still = 2 * R + tl.arange(0, BLOCK_STILL)[None, :]
        exists = (b < batch) & (still < P)
        tl.store(Y + still, tl.load(X + still, exists), exists)
    tl.store(Y + i, first * cos - second * sin, mask)
    tl.store(Y + R + i, first * sin + second * cos, mask)
