"""The last step of a parameter's gradient: adding up the shares that many programs left."""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Pointers
from mamba2_megatron.kernels.launch import Launch, ceil_div

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(32)


def sum_shares(shares: Tensor, *totals: Tensor) -> Launch:
    """Sum the rows of fp32 `shares`, whose columns are the contiguous `totals` end to end."""
    rows, width = shares.shape
    sizes = tuple(tl.constexpr(total.numel()) for total in totals)
    return Launch(
        _sum_shares, ceil_div(width, COLUMNS.value), shares, totals, sizes, rows, width, num_warps=8
    )


@triton.jit(do_not_specialize=["rows"])
def _sum_shares(
    Shares: Pointer, totals: Pointers, sizes: tl.tuple, rows: Int, WIDTH: tl.constexpr
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    partial_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        partial_sums += tl.load(Shares + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)
    total = tl.sum(partial_sums, 0)
    for i in tl.static_range(len(totals)):
        tl.store(totals[i] + column, total, (column >= 0) & (column < sizes[i]))
        column -= sizes[i]
