"""dB and dC, with the decay's gradient from pairs that have a token outside the chunk.

A program takes half a chunk of one group, for a block of state columns, and sums over the heads in
registers: no atomics, so the bits repeat.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import ceil_div, launcher
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    CHUNK_LENGTH,
    HALF,
    Tiling,
    dot,
    load_tile,
    matrices,
    pipeline_depth,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def key_tiling(x: Tensor, N: int) -> Tiling:
    return tiling(x, N, widest_n=64)


@launcher("dB", "dC", "partials")
def ssd_key_grads(
    x: Tensor,
    dy: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    d_states: Tensor,
    d_scores: Tensor,
    steps: list[Tensor],
    dB: Tensor,
    dC: Tensor,
    partials: list[Tensor],
) -> None:
    """The three `partials` are for pairs that enter the chunk, leave it, and pass over it."""
    (_, T, H, _), (G, N), (blocks, tiles) = x.shape, B.shape[2:], d_scores.shape[:2]
    tile, half, planes = key_tiling(x, N), HALF.value, Steps(*steps)
    _key_grads[(2 * tile.n_blocks * blocks,)](
        *(tokens(t, half, tile.p) for t in (x, dy)),
        *(tokens(t, half, tile.n) for t in (B, C, dB, dC)),
        *(matrices(t, tile.p, tile.n) for t in (states, d_states)),
        matrices(d_scores, half, half), planes.from_start, planes.write, *partials,
        H, G, ceil_div(T, CHUNK_LENGTH), tiles // 3,
        tile.p, tile.slices, tile.n, tile.n_blocks, pipeline_depth(x, 3),
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _key_grads(
    X: Tiles, Dy: Tiles, B: Tiles, C: Tiles, DB: Tiles, DC: Tiles, States: Tiles, DStates: Tiles,
    DScores: Tiles, FromStart: Pointer, Write: Pointer, Read: Pointer, Written: Pointer,
    Across: Pointer, H: Int, G: Int, chunks: Int, parts: Int, BLOCK_P: tl.constexpr,
    SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rest, half = unravel(tl.program_id(0), 2)
    block, n_block = unravel(rest, N_BLOCKS)
    stored, g = unravel(block, G)
    b, chunk = unravel(stored, chunks)
    t, other_t = chunk * CHUNK + half * HALF, chunk * CHUNK + (1 - half) * HALF
    n0, per_group = n_block * BLOCK_N, H // G * SLICES
    length, r = chunks.to(tl.int64) * CHUNK, tl.arange(0, HALF)
    keys, queries = load_tile(B, b, g, t, n0), load_tile(C, b, g, t, n0)

    near = tl.zeros((HALF, HALF), tl.float32)  # d(B C^T) within this half
    far = tl.zeros((HALF, HALF), tl.float32)  # from the first half to the second
    for part in tl.range(parts, num_stages=STAGES):
        near += load_tile(DScores, block, 3 * part + 2 * half, 0, 0)
        far += load_tile(DScores, block, 3 * part + 1, 0, 0)
    near, far = near.to(keys.dtype), far.to(keys.dtype)
    d_keys, d_queries = dot(near, queries), dot(near.T, keys)
    if half == 0:
        d_keys = dot(far, load_tile(C, b, g, other_t, n0), d_keys)
    else:
        d_queries = dot(far.T, load_tile(B, b, g, other_t, n0), d_queries)

    for head_slice in tl.range(g * per_group, (g + 1) * per_group, num_stages=STAGES):
        h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
        at = (b * H + h) * length + t + r
        partial = ((b * H * SLICES + head_slice) * N_BLOCKS + n_block) * length + t
        state, d_state = load_tile(States, stored, h, p0, n0), load_tile(DStates, stored, h, p0, n0)

        term, weight = dot(load_tile(Dy, b, h, t, p0), state), tl.load(FromStart + at)
        d_queries += term * weight[:, None]
        read = tl.sum(term * queries, 1) * weight

        term, weight = dot(load_tile(X, b, h, t, p0), d_state), tl.load(Write + at)
        d_keys += term * weight[:, None]
        written = tl.sum(term * keys, 1) * weight

        tl.store(Read + partial + r, read)
        tl.store(Written + partial + r, written)
        if half == head_slice % 2:  # either half could, so they take turns
            across = tl.sum(state.to(tl.float32) * d_state, 1)
            tl.store(Across + partial - half * HALF + tl.arange(0, BLOCK_P), across)

    store_tile(DB, b, g, t, n0, d_keys)
    store_tile(DC, b, g, t, n0, d_queries)
