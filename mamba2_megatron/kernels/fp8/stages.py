"""Quantising in Triton: a draft with a guessed scale, then a pass that settles it.

A draft is (values, guess, record). The record gets the largest magnitude and the scale that was
tried. Another kernel may write the draft of its own output, which spares reading that again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer, Pointers
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher

TILE, MOST_PROGRAMS = 128, 1024
BLOCK = 2048


def _programs(rows: int, columns: int) -> int:
    return min(MOST_PROGRAMS, ceil_div(rows, TILE) * ceil_div(columns, TILE))


@launcher("draft", "transposed", "scale_inv")
def finish_cast(
    x: Tensor,
    draft: list[Tensor],
    transposed: Tensor | None,
    scale_inv: Tensor,
    octaves: int,
    drafted: int,
) -> Launches:
    """Other kernels have written the draft's first `drafted` columns."""
    (M, K), pointers = x.shape, tuple(draft)
    padded_M = 0 if transposed is None else transposed.shape[1]
    if drafted < K:
        yield Launch(
            _draft, _programs(M, K - drafted), x, pointers, None if drafted else transposed, M,
            padded_M, drafted, K, TILE, num_warps=8,
        )  # fmt: skip
    yield Launch(
        _settle, _programs(M, K), x, pointers, transposed, scale_inv, M, padded_M, K,
        torch.finfo(draft[0].dtype).max, octaves, drafted > 0 and transposed is not None, TILE,
        num_warps=8,
    )  # fmt: skip


@launcher("transposed")
def transpose_pass(values: Tensor, transposed: Tensor) -> Launches:
    (M, K), padded_M = values.shape, transposed.shape[1]
    yield Launch(_transpose, _programs(M, K), values, transposed, M, padded_M, K, TILE, num_warps=8)


@launcher("total")
def accumulate_pass(total: Tensor, term: Tensor) -> Launches:
    yield Launch(_accumulate, ceil_div(len(total), BLOCK), total, term, len(total), BLOCK)


@triton.jit
def write_draft(draft: Pointers, at: Block, x: Block, mask: Block) -> Block:
    """Returns the magnitudes, whose largest the program must then report."""
    Values, Guess, _ = draft
    x = x.to(tl.float32)
    tl.store(Values + at, (x * tl.load(Guess)).to(Values.dtype.element_ty), mask)
    return tl.abs(x)


@triton.jit
def report_largest(draft: Pointers, largest: Float) -> None:
    _, Guess, Record = draft
    tl.atomic_max(Record, largest, sem="relaxed")  # a maximum is the same in any order
    if tl.program_id(0) == 0:
        tl.store(Record + 1, tl.load(Guess))  # for `_settle`, which overwrites the guess


@triton.jit
def scale_for(largest: Float, LIMIT: tl.constexpr, OCTAVES: tl.constexpr) -> Float:
    """The greatest power of 2 ** OCTAVES that takes `largest` no further than `LIMIT`."""
    room = tl.div_rn(tl.full((), LIMIT, tl.float32), tl.maximum(largest, 1e-30))
    # The exponent field is offset by 127. It is zero for no room, which makes every value NaN.
    exponent = tl.maximum((((room.to(tl.int32, bitcast=True) >> 23) + 1) & -OCTAVES) - 1, 0)
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _tile(tile: Int, K: tl.constexpr, TILE: tl.constexpr) -> tuple[Block, Block]:
    m = tl.cast(tile // tl.cdiv(K, TILE), tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    k = tl.cast(tile % tl.cdiv(K, TILE), tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    return m, k


@triton.jit
def _write(
    X: Pointer, Values: Pointer, Transposed: Pointer, scale: Float, M: Int, padded_M: Int,
    FIRST: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr,
) -> Block:  # fmt: skip
    """Cast this program's tiles of the columns from `FIRST`, and return their largest magnitude."""
    largest = tl.zeros((TILE,), tl.float32)
    tiles = tl.cdiv(M, TILE) * tl.cdiv(K - FIRST, TILE)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m, k = _tile(tile, K - FIRST, TILE)
        k += FIRST
        x = tl.load(X + m * K + k, (m < M) & (k < K), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
        x = (x * scale).to(Values.dtype.element_ty)
        tl.store(Values + m * K + k, x, (m < M) & (k < K))
        if Transposed is not None:
            tl.store(Transposed + k * padded_M + m, x, (m < padded_M) & (k < K))
    return tl.max(largest)


@triton.jit(do_not_specialize=["M"])
def _draft(
    X: Pointer, draft: Pointers, Transposed: Pointer, M: Int, padded_M: Int, FIRST: tl.constexpr,
    K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    Values, Guess, _ = draft
    largest = _write(X, Values, Transposed, tl.load(Guess), M, padded_M, FIRST, K, TILE)
    report_largest(draft, largest)


@triton.jit(do_not_specialize=["M"])
def _transpose(
    Values: Pointer, Transposed: Pointer, M: Int, padded_M: Int, K: tl.constexpr, TILE: tl.constexpr
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(M, TILE) * tl.cdiv(K, TILE), tl.num_programs(0)):
        m, k = _tile(tile, K, TILE)
        values = tl.load(Values + m * K + k, (m < M) & (k < K), 0.0)
        tl.store(Transposed + k * padded_M + m, values, (m < padded_M) & (k < K))


@triton.jit(do_not_specialize=["M"])
def _settle(
    X: Pointer, draft: Pointers, Transposed: Pointer, ScaleInv: Pointer, M: Int, padded_M: Int,
    K: tl.constexpr, LIMIT: tl.constexpr, OCTAVES: tl.constexpr, TRANSPOSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    Values, Guess, Record = draft
    scale = scale_for(tl.load(Record), LIMIT, OCTAVES)
    if scale != tl.load(Record + 1):
        _write(X, Values, Transposed, scale, M, padded_M, 0, K, TILE)
    elif TRANSPOSE:
        _transpose(Values, Transposed, M, padded_M, K, TILE)
    if tl.program_id(0) == 0:
        tl.store(Guess, scale)
        tl.store(ScaleInv, tl.div_rn(tl.full((), 1.0, tl.float32), scale))


@triton.jit
def _accumulate(Total: Pointer, Term: Pointer, size: Int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(Total + at, at < size) + tl.load(Term + at, at < size).to(tl.float32)
    tl.store(Total + at, total, at < size)
