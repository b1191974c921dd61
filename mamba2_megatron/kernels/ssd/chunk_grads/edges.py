"""The two jobs for the pairs that cross an edge of the chunk. They also finish dB and dC."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
)

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Shared, Tiles
from mamba2_megatron.kernels.ssd.chunk_grads.turns import (
    OWN_VALUES,
    ROWS,
    SQUARE,
    STATES,
    WIDTH,
    Half,
    Turns,
    across_channels,
    head_of_turn,
    sum_of_products,
    zeros,
)
from mamba2_megatron.kernels.ssd.products import (
    widen,
)
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    copy_out,
    mark_empty,
    slot,
    tile,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    HALF,
)


@gluon.jit
def take_edge(
    Out: Tiles, EdgeSums: Pointer, turns: Turns, keys: Shared, spare: Shared, summed: Ring,
    half: Half, SIDE: tl.constexpr, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """dB from x and the leaving state's gradient, or dC from dy and the entering state."""
    N_TILES: tl.constexpr = keys.shape[0] // 2
    totals = ()  # type: tuple[Block, ...]
    for _ in gl.static_range(N_TILES):
        totals += (zeros(),)
    wait_until_full(turns.ring, 0)
    mark_empty(turns.ring, 0)

    for turn in range(1, half.chunk.per_group + 1):
        wait_until_full(turns.ring, turn)
        values = across_channels(turns, OWN_VALUES, 2 * turn + SIDE)
        edge_decay = slot(turns.edge_decay, 2 * turn + SIDE).load(ROWS)
        weight = edge_decay * slot(turns.dt, turn).load(ROWS) if SIDE == 0 else edge_decay
        sums = gl.zeros([HALF], gl.float32, ROWS)
        added = ()  # type: tuple[Block, ...]
        for n in gl.static_range(N_TILES):
            state = across_channels(turns, STATES, (2 * turn + SIDE) * N_TILES + n)
            term = sum_of_products(values, state, False)
            added += (totals[n] + term * weight[:, None],)
            sums += gl.sum(term * widen(tile(keys, SIDE * N_TILES + n).load(SQUARE)), 1)
        totals = added
        over = _pass_over(turns, turn, half.number, SIDE, N_TILES)
        mark_empty(turns.ring, turn)
        Sums = EdgeSums + head_of_turn(half, turn, SLICES)[0] * 3 * CHUNK + half.number * HALF
        gl.store(Sums + (1 - SIDE) * CHUNK + gl.arange(0, HALF, ROWS), sums * edge_decay)
        gl.store(Sums + 2 * CHUNK + SIDE * 32 + gl.arange(0, 32, over.type.layout), over)

    last = half.chunk.per_group + 1
    wait_until_full(turns.ring, last)
    wait_until_full(summed, 0)
    d_scores = tile(spare, 0) if SIDE == 0 else tile(spare, 0).permute((1, 0))
    d_far_scores = tile(turns.channels[0].far_values, last)
    for n in gl.static_range(N_TILES):
        total = totals[n] + sum_of_products(
            (d_scores,), (tile(keys, (1 - SIDE) * N_TILES + n),), False
        )
        index = (2 * last + SIDE) * N_TILES + n  # of the far keys, and then of the result
        if half.number == SIDE:
            total += sum_of_products(
                (d_far_scores,), (tile(turns.channels[0].states, index),), False
            )
        tl.debug_barrier()
        tile(turns.channels[0].states, index).store(total.to(gl.bfloat16))
        fence_async_shared()
        tl.debug_barrier()
        at = [half.chunk.b, half.chunk.g, half.t, n * WIDTH]
        copy_out(Out, at, slot(turns.channels[0].states, index))
    tma.store_wait(0)


@gluon.jit
def _pass_over(turns: Turns, turn: Int, n: Int, SIDE: tl.constexpr, N_TILES: tl.constexpr) -> Block:
    """The entering state times the leaving one's gradient, in 32 parts.

    Each side takes half of the rows of the tile of columns `n`.
    """
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    total = gl.zeros([8, WIDTH], gl.float32, LAYOUT)
    if n < N_TILES:
        d_state = across_channels(turns, STATES, 2 * turn * N_TILES + n)
        state = across_channels(turns, STATES, (2 * turn + 1) * N_TILES + n)
        for i in gl.static_range(len(state)):
            total = _add_products(total, d_state[i], state[i], SIDE, state[i].shape[0])
    return gl.sum(total.reshape([32, 16]), 1)


@gluon.jit
def _add_products(
    total: Block, a: Shared, b: Shared, SIDE: tl.constexpr, HEIGHT: tl.constexpr
) -> Block:
    for row in gl.static_range(8 * SIDE, HEIGHT, 16):
        factor = widen(a.slice(row, 8).load(total.type.layout))
        total += factor * widen(b.slice(row, 8).load(total.type.layout))
    return total
