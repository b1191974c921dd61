"""The RMS norms in Triton: one forward and one backward kernel for all of them.

The value that is normalised is `x * SiLU(z)` or `x + update`. An absent tensor is passed as None,
and its code is compiled out. All tensors are (rows, D), and a program takes one group of channels.

The backward pass can work from the output, which the next matmul keeps anyway, so that no input is
kept but z. It then divides by the weight and by z, so both passes move their zeros to `TINY`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer, Pointers
from mamba2_megatron.kernels.fp8.stages import report_largest, scale_for, write_draft
from mamba2_megatron.kernels.launch import (
    FULL_GRID,
    MULTIPROCESSORS,
    Launch,
    Launches,
    Scratch,
    ceil_div,
    launcher,
    power_of_two,
)
from mamba2_megatron.kernels.primitives import reciprocal, sigmoid
from mamba2_megatron.kernels.sums import sum_shares

WIDEST_GROUP = 32768
TINY = tl.constexpr(2.0**-40)
FP8_RUN = tl.constexpr(8)  # the values in 16 bytes of bf16


def _tile(width: int) -> tuple[int, int, int]:
    """Rows, columns and warps for a group of `width` channels."""
    if width > WIDEST_GROUP:
        raise ValueError(f"the Triton norm takes groups up to {WIDEST_GROUP} wide, not {width}")
    columns = power_of_two(width)
    rows = max(1, 2048 // columns)
    return rows, columns, min(16, rows * columns // 512)


def by_rows(t: Tensor) -> Tensor:
    return t.reshape(-1, t.shape[-1])


def strided(t: Tensor | None) -> tuple[Tensor | None, int]:
    """`t`, or a copy with adjacent channels, and its row stride."""
    if t is None:
        return None, 0
    t = t if t.stride(1) == 1 else t.contiguous()
    return t, t.stride(0)


def can_run_back_from_output(dtype: torch.dtype) -> bool:
    return dtype != torch.float16  # which lacks the range


def _backward_programs(rows: int, width: int, groups: int) -> int:
    """For each group. Each one leaves a row of partial sums of the weight's gradient."""
    one_is_enough = _tile(width)[2] >= 8  # warps to keep a multiprocessor busy
    return min(rows, max(1, (MULTIPROCESSORS if one_is_enough else FULL_GRID) // groups))


@launcher("y", "total", "squares", "draft", "scale_inv")
def norm_forward(
    x: Tensor,
    z: Tensor | None,
    update: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    squares: Tensor | None,
    draft: list[Tensor],
    groups: int,
    eps: float | None,
    scale_inv: Tensor | None,
    update_scale: Tensor | None = None,
) -> Launches:
    """`total` gets `x + update`, `squares` each group's sum of squares, and `draft` y in FP8.

    No `eps` means no division. With a `scale_inv` to fill, y itself is in FP8. Each row of
    `update` is multiplied by its `update_scale`.
    """
    rows, width = len(x), x.shape[1] // groups
    tile_rows, columns, warps = _tile(width)
    if scale_inv is not None:
        assert weight is not None and eps is not None  # or there is no bound
        limit, block = torch.finfo(y.dtype).max, power_of_two(len(weight))
        yield Launch(_fp8_scale, 1, weight, scale_inv, len(weight), width**0.5, limit, block)
    yield Launch(
        _forward, ceil_div(rows, tile_rows) * groups,
        *strided(x), *strided(z), *strided(update), update_scale, weight, y, total, squares,
        tuple(draft) or None, scale_inv, rows, eps, groups, width, tile_rows, columns,
        num_warps=min(warps, max(8, columns // 1024)),
    )  # fmt: skip


@launcher("dx", "dz", "d_update", "d_weight", "draft")
def norm_backward(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    squares: Tensor | None,
    dy: Tensor,
    d_total: Tensor | None,
    d_squares: Tensor | None,
    dx: Tensor,
    dz: Tensor | None,
    d_update: Tensor | None,
    d_weight: Tensor | None,
    draft: list[Tensor],
    groups: int,
    eps: float | None,
    from_output: bool,
    delayed: bool = False,
    update_scale: Tensor | None = None,
) -> Launches:
    """`x` is the forward pass's `y` if `from_output`, or else its `x` or `total`.

    `draft` gets `d_update` or `dz` in FP8, with the same strides. `delayed` says that y was left
    undivided, and that the division followed a linear map of it.
    """
    rows, width = len(x), x.shape[1] // groups
    tile_rows, columns, warps = _tile(width)
    programs = _backward_programs(rows, width, groups)
    shares = None if d_weight is None else (yield Scratch(programs, x.shape[1]))
    row_bytes = columns * sum(t.element_size() for t in (x, z, dy, d_total) if t is not None)
    stages = 3 if row_bytes <= 48 * 1024 else 1  # while any card's shared memory holds two rows
    yield Launch(
        _backward, programs * groups,
        *strided(x), *strided(z), *strided(dy), *strided(d_total), weight, squares, d_squares,
        *strided(dx), *strided(dz), d_update, update_scale, shares, tuple(draft) or None, rows,
        programs, eps, from_output, delayed, groups, width, tile_rows, columns, stages,
        num_warps=warps,
    )  # fmt: skip
    if d_weight is not None and shares is not None:
        yield sum_shares(shares, d_weight)


@triton.jit
def _load(Source: Pointer, STRIDE: tl.constexpr, row: Block, channel: Block, mask: Block) -> Block:
    return tl.load(Source + row * STRIDE + channel, mask, 0.0).to(tl.float32)


@triton.jit
def _of_rows(Scale: Pointer, row: Block, rows: Int) -> Block:
    return 1.0 if Scale is None else tl.load(Scale + row, row < rows, 1.0)


@triton.jit
def nonzero(value: Block) -> Block:
    return tl.where(tl.abs(value) < TINY, TINY, value)


@triton.jit
def _offsets(row: Block, STRIDE: tl.constexpr, channel: Block, FP8: tl.constexpr) -> Block:
    """A thread stores the run of values that it loaded. For longer ones, threads would trade."""
    at = row * STRIDE + channel
    if FP8:
        at = tl.max_contiguous(at, (1, FP8_RUN))
    return at


@triton.jit
def _draft_runs(draft: Pointers, at: Block, value: Block, mask: Block) -> Block:
    """Returns the largest magnitude of each run."""
    RUN: tl.constexpr = min(FP8_RUN, at.shape[1])
    magnitudes = write_draft(draft, at, value, mask)
    return tl.max(magnitudes.reshape(at.shape[0], at.shape[1] // RUN, RUN), 2)


@triton.jit
def _fp8_scale(
    Weight: Pointer, ScaleInv: Pointer, D: tl.constexpr, ROOT_WIDTH: tl.constexpr,
    LIMIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A normalised value is at most the root of its group's width, so nothing can overflow."""
    channel = tl.arange(0, BLOCK)
    weight = nonzero(tl.load(Weight + channel, channel < D, 0.0).to(tl.float32))
    scale = scale_for(tl.max(tl.abs(weight)) * ROOT_WIDTH, LIMIT, 1)
    tl.store(ScaleInv, tl.div_rn(tl.full((), 1.0, tl.float32), scale))


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: Pointer, X_STRIDE: tl.constexpr, Z: Pointer, Z_STRIDE: tl.constexpr, Update: Pointer,
    UPDATE_STRIDE: tl.constexpr, UpdateScale: Pointer, Weight: Pointer, Y: Pointer, Total: Pointer,
    Squares: Pointer, draft: Pointers, ScaleInv: Pointer, rows: Int, eps: Float,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    group, column = tl.program_id(0) % GROUPS, tl.arange(0, COLUMNS)[None, :]
    row = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, mask = group * WIDTH + column, (row < rows) & (column < WIDTH)
    at = _offsets(row, GROUPS * WIDTH, channel, draft is not None or ScaleInv is not None)

    value = _load(X, X_STRIDE, row, channel, mask)
    if Z is not None:
        z = _load(Z, Z_STRIDE, row, channel, mask)
        z = z if Weight is None else nonzero(z)
        value *= z * sigmoid(z)
    if Update is not None:
        value += _load(Update, UPDATE_STRIDE, row, channel, mask) * _of_rows(UpdateScale, row, rows)
        tl.store(Total + at, value, mask)
    squares = tl.sum(value * value, 1, keep_dims=True)
    if Squares is not None:
        tl.store(Squares + row * GROUPS + group, squares, row < rows)
    if eps is not None:
        value *= tl.rsqrt(squares / WIDTH + eps)
    if Weight is not None:
        value *= nonzero(tl.load(Weight + channel, column < WIDTH, 0.0).to(tl.float32))
    if ScaleInv is not None:
        value *= tl.div_rn(tl.full((), 1.0, tl.float32), tl.load(ScaleInv))
    value = value.to(Y.dtype.element_ty)
    tl.store(Y + at, value, mask)
    if draft is not None:
        report_largest(draft, tl.max(_draft_runs(draft, at, value, mask)))


@triton.jit(do_not_specialize=["rows", "programs"])
def _backward(
    X: Pointer, X_STRIDE: tl.constexpr, Z: Pointer, Z_STRIDE: tl.constexpr, Dy: Pointer,
    DY_STRIDE: tl.constexpr, DTotal: Pointer, D_TOTAL_STRIDE: tl.constexpr, Weight: Pointer,
    Squares: Pointer, DSquares: Pointer, Dx: Pointer, DX_STRIDE: tl.constexpr, Dz: Pointer,
    DZ_STRIDE: tl.constexpr, DUpdate: Pointer, UpdateScale: Pointer, DWeight: Pointer,
    draft: Pointers, rows: Int, programs: Int, eps: Float, FROM_OUTPUT: tl.constexpr,
    DELAYED: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    program, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    column = tl.arange(0, COLUMNS)[None, :]
    channel, weight = group * WIDTH + column, 1.0
    if Weight is not None:
        weight = nonzero(tl.load(Weight + channel, column < WIDTH, 0.0).to(tl.float32))
    inverse_weight = 1 / weight
    FP8: tl.constexpr = draft is not None
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    largest = tl.zeros((ROWS, max(1, COLUMNS // FP8_RUN)), tl.float32)

    for first in tl.range(program * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        mask, at = (row < rows) & (column < WIDTH), _offsets(row, GROUPS * WIDTH, channel, FP8)
        x, dy = _load(X, X_STRIDE, row, channel, mask), _load(Dy, DY_STRIDE, row, channel, mask)
        update_scale = _of_rows(UpdateScale, row, rows)
        scale = 1.0
        if eps is not None:
            scale = tl.rsqrt(tl.load(Squares + row * GROUPS + group, row < rows, 1.0) / WIDTH + eps)
        if DELAYED:  # on to what they would have been with the division done
            dy *= 1 / scale
            x *= scale if FROM_OUTPUT else 1.0

        # `value` is the output short of its weight, and `by_z` its slope at a fixed scale.
        value = x * (inverse_weight if FROM_OUTPUT else scale)
        if Z is not None:
            z = _load(Z, Z_STRIDE, row, channel, mask)
            z = z if Weight is None else nonzero(z)
            s = sigmoid(z)
            by_z = value * (reciprocal(z) + (1 - s) if FROM_OUTPUT else s * (1 + z * (1 - s)))
            value = value if FROM_OUTPUT else value * z * s

        d_weight += dy * value
        d_value = dy * weight
        if eps is not None:
            d_value -= value * (tl.sum(d_value * value, 1, keep_dims=True) / WIDTH)
        if DSquares is not None:
            d_value += 2 * value * tl.load(DSquares + row, row < rows, 0.0)

        dx = d_value * scale
        if Z is not None:
            dz = (d_value * by_z).to(Dz.dtype.element_ty)
            in_dz = _offsets(row, DZ_STRIDE, channel, FP8)
            tl.store(Dz + in_dz, dz, mask)
            if draft is not None:
                largest = tl.maximum(largest, _draft_runs(draft, in_dz, dz, mask))
            dx *= z * s
        if DTotal is not None:
            dx += _load(DTotal, D_TOTAL_STRIDE, row, channel, mask)
        tl.store(Dx + row * DX_STRIDE + channel, dx, mask)
        if DUpdate is not None:
            d_update = (dx * update_scale).to(DUpdate.dtype.element_ty)
            tl.store(DUpdate + at, d_update, mask)
            if draft is not None:
                largest = tl.maximum(largest, _draft_runs(draft, at, d_update, mask))

    if Weight is not None:
        share = tl.sum(d_weight, 0, keep_dims=True)
        tl.store(DWeight + program * (GROUPS * WIDTH) + channel, share, column < WIDTH)
    if draft is not None:
        report_largest(draft, tl.max(largest))
