"""A weight's gradient from FP8 operands, added straight into fp32, for Hopper.

It is a sum over tokens, and Hopper's tensor cores want each FP8 operand with its tokens adjacent.
But they can take the left one from registers, so this kernel transposes that one as it loads it,
and only the narrower operand needs a transposed copy in memory.

A program has three jobs, which hand their work on through a ring: one warp loads 128 tokens a turn,
and two groups of four warps each multiply 64 rows of the tile. While one group adds a turn's
product to its fp32 sums, the other has the tensor cores. Triton's interpreter cannot run Gluon.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Shared, Tiles
from mamba2_megatron.kernels.launch import (
    MULTIPROCESSORS,
    Launch,
    Launches,
    Scratch,
    ceil_div,
    launcher,
)
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    copy_in,
    mark_empty,
    new_ring,
    slot,
    wait_until_empty,
    wait_until_full,
)

ROWS, COLUMNS, TOKENS = tl.constexpr(128), tl.constexpr(256), tl.constexpr(128)  # of a tile
SLOTS = tl.constexpr(4)
PART_PROGRAMS = tl.constexpr(16)  # that share the adding of a tile's later parts


def _parts(tiles: int, turns: int, at_once: int) -> int:
    """Into how many runs of tokens to cut each of the `tiles`."""

    def cost(parts: int) -> float:
        """In turns. Starting and ending a part takes about four, and its sums are read again."""
        waves = ceil_div(tiles * parts, at_once)
        return waves * (ceil_div(turns, parts) + 4) + (parts > 1) * (4 + tiles * parts / 16)

    return min(range(1, min(turns, 16) + 1), key=cost)


@launcher("total")
def add_product_pass(
    total: Tensor,
    wide: Tensor,
    wide_scale: Tensor,
    narrow: Tensor,
    narrow_scale: Tensor,
    reserved: int,
) -> Launches:
    """`total += (wide.T * wide_scale) @ (narrow.T * narrow_scale)`.

    `wide` is (M, rows), where 4 divides M, and `narrow` is (columns, M or more). `reserved`
    multiprocessors are left free for a collective.
    """
    (M, rows), columns = wide.shape, len(narrow)
    tiles = ceil_div(rows, ROWS.value) * ceil_div(columns, COLUMNS.value)
    turns = ceil_div(M, TOKENS.value)
    at_once = MULTIPROCESSORS - reserved
    cut = tiles % at_once  # those of the last wave, which would leave multiprocessors idle
    parts = _parts(cut, turns, at_once) if cut else 1
    later_parts = yield Scratch(max(1, cut * (parts - 1)), ROWS.value, COLUMNS.value)
    pieces = tiles + cut * (parts - 1)

    # Channels travel in pairs, as only 16-bit values can be loaded transposed. Of each four tokens,
    # the first two go to the first half of a slot, so that a thread's loads share no bank.
    pairs = wide.view(torch.int16)
    stride = pairs.stride(0)
    block = [2, TOKENS.value // 4, 2, ROWS.value // 2]
    wide_tiles = TensorDescriptor(
        pairs, [2, M // 4, 2, rows // 2], [2 * stride, 4 * stride, stride, 1], block,
        gl.NVMMASharedLayout(128, 16, rank=4),
    )  # fmt: skip
    narrow_tiles = TensorDescriptor.from_tensor(
        narrow, [COLUMNS.value, TOKENS.value], gl.NVMMASharedLayout(128, 8)
    )
    dtype = gl.float8e5 if wide.dtype == torch.float8_e5m2 else gl.float8e4nv
    sizes = rows, columns, *total.stride()
    # Unless some are reserved, each piece has its own program: that loses less beside a collective.
    yield Launch(
        _add_product, min(pieces, at_once) if reserved else pieces,
        wide_tiles, narrow_tiles, wide_scale, narrow_scale, total, later_parts, turns, parts,
        pieces, tiles - cut, max(cut, 1), dtype, *sizes,
    )  # fmt: skip
    if parts > 1:
        programs = cut * PART_PROGRAMS.value
        yield Launch(
            _add_later_parts, programs, total, later_parts, parts, tiles - cut, cut, *sizes
        )


class Work(NamedTuple):
    """The first `whole` pieces are tiles. The others are the `parts` of the last `cut` tiles."""

    turns: Int
    parts: Int
    pieces: Int
    whole: Int
    cut: Int


class Slots(NamedTuple):
    ring: Ring
    wide: Shared
    narrow: Shared


@gluon.jit(do_not_specialize=["turns", "parts", "pieces", "whole", "cut"])
def _add_product(
    Wide: Tiles, Narrow: Tiles, WideScale: Pointer, NarrowScale: Pointer, Total: Pointer,
    LaterParts: Pointer, turns: Int, parts: Int, pieces: Int, whole: Int, cut: Int,
    DTYPE: tl.constexpr, R: tl.constexpr, C: tl.constexpr, R_STRIDE: tl.constexpr,
    C_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    work = Work(turns, parts, pieces, whole, cut)
    slots = Slots(
        new_ring(SLOTS, USERS=2),
        gl.allocate_shared_memory(gl.int16, [SLOTS, 2, TOKENS // 4, 2, ROWS // 2], Wide.layout),
        gl.allocate_shared_memory(Narrow.dtype, [SLOTS, COLUMNS, TOKENS], Narrow.layout),
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (
                WideScale, NarrowScale, Total, LaterParts, slots, work, gl.constexpr(0), DTYPE, R,
                C, R_STRIDE, C_STRIDE,
            )),
            (_multiply, (
                WideScale, NarrowScale, Total, LaterParts, slots, work, gl.constexpr(1), DTYPE, R,
                C, R_STRIDE, C_STRIDE,
            )),
            (_load, (Wide, Narrow, slots, work, C)),
        ],
        # Warps, and registers of a thread. The first job has four warps and the other registers.
        [4, 1],
        [240, 24],
    )  # fmt: skip


@triton.jit
def _corner(tile: Int, C: tl.constexpr) -> tuple[Int, Int]:
    across: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    return tile // across * ROWS, tile % across * COLUMNS


@gluon.jit
def _locate(piece: Int, work: Work, C: tl.constexpr) -> tuple[Int, ...]:
    """A piece's first row and column, its first turn, and the turn after its last."""
    part = gl.maximum(piece - work.whole, 0) // work.cut
    parts = gl.where(piece < work.whole, 1, work.parts)
    row, column = _corner(piece - part * work.cut, C)
    return row, column, work.turns * part // parts, work.turns * (part + 1) // parts


@gluon.jit
def _load(Wide: Tiles, Narrow: Tiles, slots: Slots, work: Work, C: tl.constexpr) -> None:
    used = 0
    for piece in range(gl.program_id(0), work.pieces, gl.num_programs(0)):
        row, column, begin, end = _locate(piece, work, C)
        for turn in range(begin, end):
            wait_until_empty(slots.ring, used)
            full = slot(slots.ring.full, used)
            mbarrier.expect(full, (ROWS + COLUMNS) * TOKENS)
            copy_in(Wide, [0, turn * (TOKENS // 4), 0, row // 2], full, slot(slots.wide, used))
            copy_in(Narrow, [column, turn * TOKENS], full, slot(slots.narrow, used))
            used += 1


@gluon.constexpr_function
def _pair_layout() -> Any:
    """Of (32 pairs of channels, a slot's 128 rows): a thread has runs of four tokens of a pair."""
    registers = [[0, 1], [0, 64], [0, 8], [0, 16], [0, 32]]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [32, 128])


@gluon.constexpr_function
def _sum_layout(along_rows: bool) -> Any:
    """Of (64 channels, 128 columns), with first the registers that are adjacent in memory."""
    square = [[0, 1], [1, 0]] if along_rows else [[1, 0], [0, 1]]
    registers = [*square, [0, 8], [0, 16], [0, 32], [0, 64]]
    lanes = [[0, 2], [0, 4], [2, 0], [4, 0], [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 128])


@gluon.jit
def _load_pairs(slots: Slots, used: Int, GROUP: tl.constexpr) -> Block:
    pairs = slot(slots.wide, used).reshape([TOKENS, ROWS // 2]).slice(GROUP * 32, 32, 1)
    low, high = gl.split(pairs.permute((1, 0)).load(_pair_layout()).reshape([32, 64, 2]))
    # As whole registers, or the loop would take them apart to hand them to its next turn.
    return low.to(gl.uint16).to(gl.uint32) | high.to(gl.uint16).to(gl.uint32) << 16


@gluon.jit
def _left_factor(words: Block, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> Block:
    """(64, 128 tokens). Each 16 rows are 8 even channels, then the 8 odd ones.

    Only bytes within a thread move. Shifts would say the same, in six times the instructions.
    """
    pairs = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape([32, 128])
    pairs = gl.convert_layout(pairs, _pair_layout(), assert_trivial=True)
    even, odd = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;", "=&r,=&r,r,r", [pairs],
        (gl.int8, gl.int8), is_pure=True, pack=4,
    )  # fmt: skip
    # (warp, pair, half of the slot, run of four tokens, token in the half, even or odd)
    both = gl.join(even, odd).reshape([4, 8, 2, 32, 2, 2]).permute((0, 5, 1, 3, 2, 4))
    factor = both.reshape([64, 128]).to(DTYPE, bitcast=True)
    return gl.convert_layout(factor, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)


@gluon.jit
def _start_product(left: Block, narrow: Shared, HALF: tl.constexpr, unset: Block) -> Any:
    right = narrow.slice(HALF * 128, 128).permute((1, 0))
    return warpgroup_mma(left, right, unset, use_acc=False, is_async=True)


@gluon.jit
def _add_now(total: Block, term: Block) -> Block:
    """A compiler may put off a plain sum, and there are no registers to hold the term meanwhile."""
    return gl.inline_asm_elementwise(
        "add.f32 $0, $1, $2;", "=f,f,f", [total, term], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _multiply(
    WideScale: Pointer, NarrowScale: Pointer, Total: Pointer, LaterParts: Pointer, slots: Slots,
    work: Work, GROUP: tl.constexpr, DTYPE: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
    R_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    LAYOUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    SUMS: tl.constexpr = _sum_layout(C_STRIDE == 1)
    zeros = gl.zeros([64, 128], gl.float32, LAYOUT)
    used = 0
    for piece in range(gl.program_id(0), work.pieces, gl.num_programs(0)):
        row, column, begin, end = _locate(piece, work, C)
        first, second = zeros, zeros  # the tile's two halves
        wait_until_full(slots.ring, used)
        pairs = _load_pairs(slots, used, GROUP)
        # The tensor cores sum in fewer bits than fp32, so each turn starts them from zero.
        # Whatever involves a wait is done while they work.
        for turn in range(begin, end):
            left, narrow = _left_factor(pairs, DTYPE, LAYOUT), slot(slots.narrow, used)
            started = _start_product(left, narrow, 0, zeros)
            tl.debug_barrier()
            mbarrier.arrive(slot(slots.ring.empty, used + SLOTS - 1), pred=turn > begin)
            tl.debug_barrier()  # or the compiler would put one before the next product
            first = _add_now(first, warpgroup_mma_wait(0, [started]))
            started = _start_product(left, narrow, 1, zeros)
            used += 1
            upcoming = used - (turn == end - 1)  # the last turn loads its own again
            wait_until_full(slots.ring, upcoming)
            pairs = _load_pairs(slots, upcoming, GROUP)
            second += warpgroup_mma_wait(0, [started])
        mark_empty(slots.ring, used - 1)
        sums, scale = (first, second), gl.load(WideScale) * gl.load(NarrowScale)
        for half in gl.static_range(2):
            in_order = sums[half].reshape([4, 2, 8, 128]).permute((0, 2, 1, 3)).reshape([64, 128])
            term = gl.convert_layout(in_order, SUMS, assert_trivial=True) * scale
            r = GROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, SUMS))[:, None]
            c = half * 128 + gl.arange(0, 128, gl.SliceLayout(0, SUMS))[None, :]
            if begin == 0:
                # An atomic add needs no load. No other program adds here, so the order is fixed.
                exists = (r < R - row) & (c < C - column)
                at = (row + r).to(gl.int64) * R_STRIDE + (column + c).to(gl.int64) * C_STRIDE
                gl.atomic_add(Total + at, term, exists, "relaxed")
            else:
                own = LaterParts + (piece - work.whole - work.cut) * (ROWS * COLUMNS)
                gl.store(own + (r * COLUMNS + c if C_STRIDE == 1 else r + c * ROWS), term)


@triton.jit(do_not_specialize=["parts", "whole", "cut"])
def _add_later_parts(
    Total: Pointer, LaterParts: Pointer, parts: Int, whole: Int, cut: Int, R: tl.constexpr,
    C: tl.constexpr, R_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    SHARE: tl.constexpr = ROWS * COLUMNS // PART_PROGRAMS
    tile = tl.program_id(0) // PART_PROGRAMS
    row, column = _corner(whole + tile, C)
    at = tl.program_id(0) % PART_PROGRAMS * SHARE + tl.arange(0, SHARE)
    if C_STRIDE == 1:
        r, c = row + at // COLUMNS, column + at % COLUMNS
    else:
        r, c = row + at % ROWS, column + at // ROWS
    Total += r.to(tl.int64) * R_STRIDE + c.to(tl.int64) * C_STRIDE
    total = tl.load(Total, (r < R) & (c < C))
    for part in range(parts - 1):
        total += tl.load(LaterParts + (part * cut + tile) * (ROWS * COLUMNS) + at)
    tl.store(Total, total, (r < R) & (c < C))
