"""The division of an RMS norm, delayed until its squares have been summed over ranks or heads."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.annotations import Float, Int, Pointer
from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher
from mamba2_megatron.kernels.norm.stages import by_rows, strided

BLOCK = 1024
PARTS, ROWS = tl.constexpr(16), tl.constexpr(64)  # of a tile of partial sums of squares


class Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, squares: Tensor, width: int, eps: float) -> Tensor:
        y, squares = x.new_empty(x.shape), squares.contiguous()
        divide_pass(by_rows(x), squares, None, by_rows(y), None, width, eps)
        ctx.save_for_backward(x, squares)
        ctx.settings = width, eps, slot_of(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, squares), (width, eps, slot) = ctx.saved_tensors, ctx.settings
        dx, d_squares = new_gradient(slot, x), torch.empty_like(squares)
        divide_pass(by_rows(dy), squares, by_rows(x), by_rows(dx), d_squares, width, eps)
        return dx, d_squares, None, None


@launcher("out", "d_squares")
def divide_pass(
    values: Tensor,
    squares: Tensor,
    x: Tensor | None,
    out: Tensor,
    d_squares: Tensor | None,
    width: int,
    eps: float,
) -> Launches:
    """Forward, the `values` are x. Backward they are dy, and `x` is given as well."""
    yield Launch(
        _divide, len(values),
        *strided(values), *strided(x), *strided(out), squares, d_squares, eps,
        width, values.shape[1], BLOCK,
    )  # fmt: skip


def sum_squares(
    parts: Tensor, squares: Tensor, scale: Tensor | None, width: int, eps: float | None
) -> Launch:
    """Sum `parts` (any, rows) into `squares`, and give `scale` what the division multiplies by."""
    count, rows = parts.shape
    return Launch(
        _sum_squares, ceil_div(rows, ROWS.value), parts, squares, scale, count, rows, eps, width
    )


@triton.jit(do_not_specialize=["rows"])
def _sum_squares(
    Parts: Pointer, Squares: Pointer, Scale: Pointer, COUNT: tl.constexpr, rows: Int, eps: Float,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    partial_sums = tl.zeros((PARTS, ROWS), tl.float32)
    for first in tl.static_range(0, COUNT, PARTS):
        part = first + tl.arange(0, PARTS)[:, None].to(tl.int64)
        partial_sums += tl.load(Parts + part * rows + row, (part < COUNT) & (row < rows), 0.0)
    squares = tl.sum(partial_sums, 0)
    tl.store(Squares + row, squares, row < rows)
    if Scale is not None:
        tl.store(Scale + row, tl.rsqrt(squares / WIDTH + eps), row < rows)


@triton.jit
def _divide(
    Values: Pointer, VALUES_STRIDE: tl.constexpr, X: Pointer, X_STRIDE: tl.constexpr, Out: Pointer,
    OUT_STRIDE: tl.constexpr, Squares: Pointer, DSquares: Pointer, eps: Float, WIDTH: tl.constexpr,
    D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    scale, d_scale = tl.rsqrt(tl.load(Squares + row) / WIDTH + eps), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        values = tl.load(Values + row * VALUES_STRIDE + d, d < D, 0.0).to(tl.float32)
        if X is not None:
            d_scale += values * tl.load(X + row * X_STRIDE + d, d < D, 0.0)
        tl.store(Out + row * OUT_STRIDE + d, values * scale, d < D)
    if X is not None:
        tl.store(DSquares + row, tl.sum(d_scale) * scale * scale * scale / (-2 * WIDTH))
