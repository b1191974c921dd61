"""The RMS norms in Triton: one forward and one backward kernel for all of them.

The value that is normalised is `x * SiLU(z)` or `x + update`. An absent tensor is passed as None,
and its code is compiled out. All tensors are (rows, D), and a program takes one group of channels.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import FULL_GRID, ceil_div, launcher, power_of_two
from mamba2_megatron.kernels.primitives import sigmoid

WIDEST_GROUP = 32768


def _tile(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps for a group of `width` channels."""
    if width > WIDEST_GROUP:
        raise ValueError(f"the Triton norm takes groups up to {WIDEST_GROUP} wide, not {width}")
    columns = power_of_two(width)
    rows = max(1, 2048 // columns)
    return rows, columns, min(16, rows * columns // 512)


def _strided(t: Tensor | None) -> tuple[Tensor | None, int]:
    """`t`, or a copy with adjacent channels, and its row stride."""
    if t is None:
        return None, 0
    t = t if t.stride(1) == 1 else t.contiguous()
    return t, t.stride(0)


def backward_programs(rows: int, groups: int) -> int:
    """For each group. Each one leaves a row of partial sums of the weight's gradient."""
    return min(rows, ceil_div(FULL_GRID, groups))


@launcher("y", "total", "squares")
def norm_forward(
    x: Tensor,
    z: Tensor | None,
    update: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    squares: Tensor | None,
    groups: int,
    eps: float | None,
) -> None:
    """`total` gets `x + update`, and `squares` the sum of squares. No `eps` means no division."""
    rows, width = len(x), x.shape[1] // groups
    tile_rows, columns, warps = _tile(width)
    _forward[(ceil_div(rows, tile_rows) * groups,)](
        *_strided(x), *_strided(z), *_strided(update), weight, y, total, squares, rows, eps,
        groups, width, tile_rows, columns, num_warps=warps,
    )  # fmt: skip


@launcher("dx", "dz", "d_update", "d_weight")
def norm_backward(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    dy: Tensor,
    d_total: Tensor | None,
    d_squares: Tensor | None,
    dx: Tensor,
    dz: Tensor | None,
    d_update: Tensor | None,
    d_weight: Tensor | None,
    groups: int,
    eps: float | None,
) -> None:
    """With no gate, `x` is the forward pass's `total`."""
    rows, width = len(x), x.shape[1] // groups
    tile_rows, columns, warps = _tile(width)
    programs = backward_programs(rows, groups)
    stages = 3 if columns * x.element_size() <= 16384 else 1  # while shared memory holds the rows
    _backward[(programs * groups,)](
        *_strided(x), *_strided(z), *_strided(dy), *_strided(d_total), weight, d_squares,
        *_strided(dx), *_strided(dz), d_update, d_weight, rows, programs, eps,
        groups, width, tile_rows, columns, stages, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _load(Source: Pointer, STRIDE: tl.constexpr, row: Block, channel: Block, mask: Block) -> Block:
    return tl.load(Source + row * STRIDE + channel, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: Pointer, X_STRIDE: tl.constexpr, Z: Pointer, Z_STRIDE: tl.constexpr, Update: Pointer,
    UPDATE_STRIDE: tl.constexpr, Weight: Pointer, Y: Pointer, Total: Pointer, Squares: Pointer,
    rows: Int, eps: Float, GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    group, column = tl.program_id(0) % GROUPS, tl.arange(0, COLUMNS)[None, :]
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, mask = group * WIDTH + column, (row < rows) & (column < WIDTH)
    at = row * (GROUPS * WIDTH) + channel

    value = _load(X, X_STRIDE, row, channel, mask)
    if Z is not None:
        z = _load(Z, Z_STRIDE, row, channel, mask)
        value *= z * sigmoid(z)
    if Update is not None:
        value += _load(Update, UPDATE_STRIDE, row, channel, mask)
        tl.store(Total + at, value, mask)
    squares = tl.sum(value * value, 1, keep_dims=True)
    if Squares is not None:
        tl.store(Squares + row, squares, row < rows)
    if eps is not None:
        value *= tl.rsqrt(squares / WIDTH + eps)
    if Weight is not None:
        value *= tl.load(Weight + channel, column < WIDTH, 0.0)
    tl.store(Y + at, value, mask)


@triton.jit(do_not_specialize=["rows", "programs"])
def _backward(
    X: Pointer, X_STRIDE: tl.constexpr, Z: Pointer, Z_STRIDE: tl.constexpr, Dy: Pointer,
    DY_STRIDE: tl.constexpr, DTotal: Pointer, D_TOTAL_STRIDE: tl.constexpr, Weight: Pointer,
    DSquares: Pointer, Dx: Pointer, DX_STRIDE: tl.constexpr, Dz: Pointer, DZ_STRIDE: tl.constexpr,
    DUpdate: Pointer, DWeight: Pointer, rows: Int, programs: Int, eps: Float, GROUPS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    program, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    column = tl.arange(0, COLUMNS)[None, :]
    channel = group * WIDTH + column
    weight = 1.0 if Weight is None else tl.load(Weight + channel, column < WIDTH, 0.0)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)

    for first in tl.range(program * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        mask, at = (row < rows) & (column < WIDTH), row * (GROUPS * WIDTH) + channel
        x, dy = _load(X, X_STRIDE, row, channel, mask), _load(Dy, DY_STRIDE, row, channel, mask)
        value = x
        if Z is not None:
            z = _load(Z, Z_STRIDE, row, channel, mask)
            s = sigmoid(z)
            gate, by_z = z * s, x * s * (1 + z * (1 - s))
            value = x * gate

        d_value = dy * weight
        if eps is not None:
            scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps)
            along = tl.sum(d_value * value, 1, keep_dims=True) / WIDTH
            d_value = (d_value - value * (along * scale * scale)) * scale
            dy *= scale
        d_weight += dy * value
        if DSquares is not None:
            d_value += 2 * value * tl.load(DSquares + row, row < rows, 0.0)
        if DTotal is not None:
            d_value += _load(DTotal, D_TOTAL_STRIDE, row, channel, mask)

        if Z is not None:
            tl.store(Dz + row * DZ_STRIDE + channel, d_value * by_z, mask)
            d_value *= gate
        tl.store(Dx + row * DX_STRIDE + channel, d_value, mask)
        if DUpdate is not None:
            tl.store(DUpdate + at, d_value, mask)

    if Weight is not None:
        share = tl.sum(d_weight, 0, keep_dims=True)
        tl.store(DWeight + program * (GROUPS * WIDTH) + channel, share, column < WIDTH)
