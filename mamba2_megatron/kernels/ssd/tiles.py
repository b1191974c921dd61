"""Tile sizes, and the pieces that the SSD stages share.

A chunk of 128 tokens has one stored state, and two halves of 64 rows. A head wider than a tile is
cut into slices, which are independent but for the step size they share. Tiles move through tensor
descriptors, which read zeros and write nothing outside the tensor, so no stage masks an edge.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import ceil_div, power_of_two
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH, WIDEST_SCAN

CHUNK = tl.constexpr(CHUNK_LENGTH)
HALF = tl.constexpr(CHUNK_LENGTH // 2)
BY_HEAD = 0, 2, 1, 3  # the axes of (b, T, H, P) in the order (batch, head, time, column)


class Tiling(NamedTuple):
    p: int  # channels of a head in one tile
    slices: int  # tiles across a head
    n: int  # state columns in one tile
    n_blocks: int  # tiles across the state


def tiling(x: Tensor, N: int, widest_n: int = 128) -> Tiling:
    """Fit a stage's preferred tile to the shape. fp32 takes four times the shared memory."""
    widest = (32, 32) if x.dtype == torch.float32 else (64, widest_n)
    P = x.shape[-1]
    p, n = max(16, min(power_of_two(P), widest[0])), max(16, min(power_of_two(N), widest[1]))
    return Tiling(p, ceil_div(P, p), n, ceil_div(N, n))


def can_scan(x: Tensor, N: int) -> bool:
    """Whether the Gluon kernels take these inputs. The scan holds a whole state in registers."""
    return is_tuned(x) and max(x.shape[-1], N) <= WIDEST_SCAN


def pipeline_depth(x: Tensor, wanted: int) -> int:
    """How many turns of a loop are loaded at once, as far as shared memory allows."""
    room = {80: 2, 90: 4, 100: 3, 103: 3}.get(capability(x.device), 1)
    return 1 if x.dtype == torch.float32 else min(wanted, room)


def is_tuned(x: Tensor) -> bool:
    """Whether the choices that only pay, or only fit, with bf16 on Hopper apply."""
    return capability(x.device) == 90 and x.dtype == torch.bfloat16


@cache
def capability(device: torch.device) -> int:
    """Such as 90 for Hopper, which the interpreter stands for."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def split_heads(slices: int, other_programs: int, at_once: int) -> int:
    """Among how many programs to share a group's `slices`, if the card holds `at_once`."""

    def turns(parts: int) -> int:
        """Waves of programs, times the heads of each, plus its start-up counted as three more."""
        return ceil_div(parts * other_programs, at_once) * (ceil_div(slices, parts) + 3)

    best = 1
    for parts in range(2, min(slices, 16) + 1):
        if turns(parts) < 0.95 * turns(best):
            best = parts
    return best


def aligned(t: Tensor) -> Tensor:
    """`t`, or a copy if a descriptor cannot address it: they need multiples of 16 bytes."""
    if torch.compiler.is_compiling():  # addresses are unknown here; `matrices` checks again
        return t
    *outer, inner = t.stride()
    unit = 16 // t.element_size()
    if inner == 1 and t.data_ptr() % 16 == 0 and all(s > 0 and s % unit == 0 for s in outer):
        return t
    return t.clone(memory_format=torch.contiguous_format)


class PlainTiles(NamedTuple):
    """Stands in for a descriptor on cards before Hopper, where Triton's own stand-in spills badly.

    Triton recompiles when one of these stops dividing by 16, so all are counted in sixteenths.
    """

    base: Tensor
    byte_strides: tuple[int, ...]
    sixteenths_of_shape: tuple[int, ...]
    rows: tl.constexpr
    columns: tl.constexpr


def matrices(
    t: Tensor, rows: int, columns: int, axes: tuple[int, ...] = (0, 1, 2, 3)
) -> TensorDescriptor | PlainTiles:
    """Tiles of the last two `axes` of a 4-d tensor."""
    t = aligned(t)
    shape = [t.shape[axis] for axis in axes]
    strides = [t.stride(axis) for axis in axes]
    if capability(t.device) >= 90:
        return TensorDescriptor(t, shape, strides, [1, 1, rows, columns])
    byte_strides = tuple(stride * t.element_size() for stride in strides[:3])
    sixteenths = tuple(16 * size for size in shape[2:])
    return PlainTiles(t, byte_strides, sixteenths, tl.constexpr(rows), tl.constexpr(columns))


def tokens(t: Tensor, rows: int, columns: int) -> TensorDescriptor | PlainTiles:
    """Tiles of (b, T, H, P) or (b, T, G, N), addressed as (batch, head or group, time, column)."""
    return matrices(t, rows, columns, BY_HEAD)


@triton.jit
def _addresses(tiles: Tiles, i: Int, j: Int, row: Int, column: Int) -> tuple[Block, Block]:
    base, strides, shape = tiles.base, tiles.byte_strides, tiles.sixteenths_of_shape
    rows = (row + tl.arange(0, tiles.rows)[:, None]).to(tl.int64)
    columns = column + tl.arange(0, tiles.columns)[None, :]
    offset = tl.cast(i, tl.int64) * strides[0] + tl.cast(j, tl.int64) * strides[1]
    offset = (offset + rows * strides[2]) // (base.dtype.element_ty.primitive_bitwidth // 8)
    # Widths are multiples of 8, and saying so lets the compiler move 16 bytes at a time.
    return base + offset + columns, (rows < shape[0] // 16) & (columns < shape[1] // 128 * 8)


@triton.jit
def load_tile(tiles: Tiles, i: Int, j: Int, row: Int, column: Int) -> Block:
    if isinstance(tiles, tl.tensor_descriptor):
        tile = tiles.load([i, j, row, column])
        tile = tile.reshape(tile.shape[2], tile.shape[3])
    else:
        addresses, inside = _addresses(tiles, i, j, row, column)
        tile = tl.load(addresses, inside, 0.0)
    return tile


@triton.jit
def store_tile(tiles: Tiles, i: Int, j: Int, row: Int, column: Int, tile: Block) -> None:
    if isinstance(tiles, tl.tensor_descriptor):
        tile = tile.to(tiles.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
        tiles.store([i, j, row, column], tile)
    else:
        addresses, inside = _addresses(tiles, i, j, row, column)
        tl.store(addresses, tile, inside)


@triton.jit
def dot(a: Block, b: Block, accumulator: Block = None) -> Block:
    # Three tf32 products make one of fp32 accuracy. 16-bit operands ignore the setting.
    return tl.dot(a, b, accumulator, input_precision="tf32x3")


@triton.jit
def decay(log_later: Block, log_earlier: Block) -> Block:
    """The decay between two tokens. The cap keeps masked pairs finite, so that zero masks them."""
    return tl.exp2(tl.minimum((log_later - log_earlier).to(tl.float32), 60.0))


@triton.jit
def high_and_low(pairs: Block) -> tuple[Block, Block]:
    """Two bf16 terms whose sum has 16 bits of the fp32 `pairs`.

    The gradient of A is a sum of these with random signs, and can come out at a small share of its
    usual size. One term's rounding would then be over a hundredth of it.
    """
    high = (pairs.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (pairs - high).to(tl.bfloat16)


@triton.jit
def scores(
    own: Block, Own: Tiles, Other: Tiles, documents: Pointer, b: Int, g: Int, row: Int, column: Int,
    N_BLOCKS: tl.constexpr,
) -> Block:  # fmt: skip
    """C B^T (or B C^T) for two runs of tokens; zero where their documents differ.

    `own` is the first tile of `Own` at `row`, which the callers hold already.
    """
    BLOCK_N: tl.constexpr = own.shape[1]
    total = dot(own, load_tile(Other, b, g, column, 0).T)
    for n in range(BLOCK_N, N_BLOCKS * BLOCK_N, BLOCK_N):
        total = dot(load_tile(Own, b, g, row, n), load_tile(Other, b, g, column, n).T, total)
    r = tl.arange(0, own.shape[0])
    same = tl.load(documents + row + r)[:, None] == tl.load(documents + column + r)[None, :]
    return tl.where(same, total, 0.0)


class Place(NamedTuple):
    """One chunk of one group, which a program works on."""

    b: Int
    chunk: Int
    g: Int
    t: Int  # its first token
    state: Int  # its row among the stored states
    H: Int
    per_group: Int  # head slices
    length: Int  # of a plane, in 64 bits


@triton.jit
def locate(block: Int, H: Int, G: Int, chunks: Int, SLICES: tl.constexpr) -> Place:
    state, g = unravel(block, G)
    b, chunk = unravel(state, chunks)
    return Place(b, chunk, g, chunk * CHUNK, state, H, H // G * SLICES, chunks.to(tl.int64) * CHUNK)


@triton.jit
def head_and_channel(
    turn: Int, here: Place, LAST_FIRST: tl.constexpr, BLOCK_P: tl.constexpr, SLICES: tl.constexpr
) -> tuple[Int, Int, Int]:
    """The head slice that comes at this turn of the group, its head, and its first channel."""
    head_slice = here.g * here.per_group + (here.per_group - 1 - turn if LAST_FIRST else turn)
    return head_slice, head_slice // SLICES, head_slice % SLICES * BLOCK_P


@triton.jit
def outside_if(condition: Int, BLOCK_P: tl.constexpr, SLICES: tl.constexpr) -> Int:
    """Added to a channel, this puts a tile past its tensor's edge: zeros, for no traffic."""
    return tl.where(condition, (SLICES + 1) * BLOCK_P, 0)  # one more, for a tail


@triton.jit
def for_each_row(Scalar: Pointer, ROWS: tl.constexpr) -> Block:
    """One number as a column. Triton fetches a column ahead of its turn, but not a scalar."""
    return tl.load(Scalar + (tl.arange(0, ROWS) >> 10))[:, None]


@triton.jit
def unravel(index: Int, inner: Int) -> tuple[Int, Int]:
    """Take the fastest axis off a flat program index. Only a grid's first axis may pass 65,535."""
    return index // inner, index % inner
