"""What the jobs share: a turn's slots in shared memory, and products of their tiles."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from mamba2_megatron.kernels.annotations import Block, Int, Shared, Tiles
from mamba2_megatron.kernels.ssd.products import (
    product_layout,
)
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    tile,
    tile_slots,
)
from mamba2_megatron.kernels.ssd.tiles import (
    HALF,
    Place,
    head_and_channel,
)

WIDTH = tl.constexpr(64)  # of a tile: channels of a head, or columns of B, C and the states
SQUARE = tl.constexpr(product_layout(64, 64))
ROWS = tl.constexpr(gl.SliceLayout(1, SQUARE.value))
COLUMNS = tl.constexpr(gl.SliceLayout(0, SQUARE.value))


class Channels(NamedTuple):
    """Each turn's tiles for some of a head's channels: a whole tile of them, or the tail."""

    own_values: Shared  # for each side, (64, channels)
    far_values: Shared  # of the far half's side
    states: Shared  # for each side and tile of columns, (channels, 64)


OWN_VALUES, FAR_VALUES, STATES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # those fields


class Turns(NamedTuple):
    """What the loader hands to the other jobs. Vectors are for the half's own tokens."""

    ring: Ring
    channels: tuple[Channels, ...]
    log_decay: Shared
    dt: Shared
    edge_decay: Shared  # for each side, from the token to that side's edge of the chunk
    middle_decay: Shared  # from the token to the middle of the chunk
    far_weight: Shared  # the same for the far tokens, times their dt if they are sources


class Half(NamedTuple):
    """The tokens that a program works on."""

    chunk: Place
    number: Int
    t: Int
    far_t: Int
    chunks: Int


@gluon.jit
def channel_slots(
    Values: Tiles, States: Tiles, AHEAD: tl.constexpr, N_TILES: tl.constexpr
) -> Channels:
    return Channels(
        tile_slots(Values, AHEAD * 2),
        tile_slots(Values, AHEAD),
        tile_slots(States, AHEAD * 2 * N_TILES),
    )


@gluon.jit
def head_of_turn(half: Half, turn: Int, SLICES: tl.constexpr) -> tuple[Int, Int, Int]:
    """For turns from 1 on: the chunk's place in the sums, the head, and its first channel."""
    chunk = half.chunk
    head_slice, h, p0 = head_and_channel(turn - 1, chunk, True, WIDTH, SLICES)
    plane = (chunk.b * chunk.H * SLICES + head_slice).to(gl.int64)
    return plane * half.chunks + chunk.chunk, h, p0


@gluon.jit
def zeros() -> Block:
    return gl.zeros([HALF, WIDTH], gl.float32, SQUARE)


@gluon.jit
def start_sum(left: tl.tuple, right: tl.tuple, TRANSPOSE: tl.constexpr) -> Any:
    """Start the sum of the products of tiles, with the `right` ones transposed if asked."""
    total = zeros()
    for i in gl.static_range(len(left)):
        factor = right[i].permute((1, 0)) if TRANSPOSE else right[i]
        total = warpgroup_mma(left[i], factor, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def sum_of_products(left: tl.tuple, right: tl.tuple, TRANSPOSE: tl.constexpr) -> Block:
    return warpgroup_mma_wait(0, [start_sum(left, right, TRANSPOSE)])


@gluon.jit
def across_columns(slots: Shared, index: Int, N_TILES: tl.constexpr) -> tl.tuple:
    tiles = ()  # type: tuple[Shared, ...]
    for n in gl.static_range(N_TILES):
        tiles += (tile(slots, index * N_TILES + n),)
    return tiles


@gluon.jit
def across_channels(turns: Turns, KIND: tl.constexpr, index: Int) -> tl.tuple:
    """The tile at `index` of one of the fields of `Channels`, and its tail if there is one."""
    tiles = ()  # type: tuple[Shared, ...]
    for i in gl.static_range(len(turns.channels)):
        tiles += (tile(turns.channels[i][KIND], index),)
    return tiles
