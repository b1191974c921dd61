"""The last step of a parameter's gradient: adding up the shares that many programs left."""

from collections.abc import Callable
from functools import wraps

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Pointers
from mamba2_megatron.kernels.launch import Launch, Launches, Parameters, ceil_div

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(32)


class _Sums(Launch):
    """One launch for several sums, each of which is its shares and its totals."""

    def __init__(self, sums: list[tuple[Tensor, tuple[Tensor, ...]]]) -> None:
        self.sums = sums
        shares, totals = zip(*sums, strict=True)
        widths = [t.shape[1] for t in shares]
        sizes = tuple(tuple(tl.constexpr(t.numel()) for t in own) for own in totals)
        # Triton compiles again when a number in a tuple becomes 1 or stops dividing by 16.
        sixteenths_of_rows = tuple(16 * len(t) for t in shares)
        super().__init__(
            _sum_shares, sum(ceil_div(width, COLUMNS.value) for width in widths),
            shares, totals, sixteenths_of_rows, sizes, tuple(map(tl.constexpr, widths)),
            num_warps=8,
        )  # fmt: skip


def sum_shares(shares: Tensor, *totals: Tensor | None) -> Launch:
    """Sum the rows of fp32 `shares`, whose columns are the contiguous `totals` end to end.

    The last total may be None, to leave its columns out.
    """
    return _Sums([(shares, tuple(total for total in totals if total is not None))])


def with_sums_last(stages: Callable[Parameters, Launches]) -> Callable[Parameters, Launches]:
    """For a launcher of several stages: put every `sum_shares` off to one launch at the end."""

    @wraps(stages)
    def merged(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Launches:
        launches, sums, reply = stages(*args, **kwargs), [], None
        while True:
            try:
                request = launches.send(reply)
            except StopIteration:
                break
            if isinstance(request, _Sums):
                sums += request.sums
                reply = None
            else:
                reply = yield request
        yield _Sums(sums)

    return merged


@triton.jit
def _sum_shares(
    shares: Pointers, totals: tl.tuple, sixteenths_of_rows: tl.tuple, sizes: tl.tuple,
    widths: tl.tuple,
) -> None:  # fmt: skip
    first = tl.program_id(0) * COLUMNS
    for i in tl.static_range(len(shares)):
        if (first >= 0) & (first < widths[i]):
            _sum(shares[i], totals[i], first, sixteenths_of_rows[i] // 16, sizes[i], widths[i])
        first -= (widths[i] + COLUMNS - 1) // COLUMNS * COLUMNS


@triton.jit
def _sum(
    Shares: Pointer, totals: Pointers, first_column: Int, rows: Int, sizes: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    column = first_column + tl.arange(0, COLUMNS)
    partial_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        partial_sums += tl.load(Shares + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)
    total = tl.sum(partial_sums, 0)
    for i in tl.static_range(len(totals)):
        tl.store(totals[i] + column, total, (column >= 0) & (column < sizes[i]))
        column -= sizes[i]
