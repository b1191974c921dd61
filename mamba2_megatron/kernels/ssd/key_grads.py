"""dB and dC, with the decay's gradient from pairs that have a token outside the chunk.

A program takes one chunk of one group, for a block of state columns, and sums over the heads in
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
    Tiling,
    dot,
    load_tile,
    matrices,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def key_tiling(x: Tensor, N: int) -> Tiling:
    return tiling(x, N, widest_n=64, stages=3)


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
    (_, T, H, _), (G, N), (blocks, parts) = x.shape, B.shape[2:], d_scores.shape[:2]
    tile, planes = key_tiling(x, N), Steps(*steps)
    _key_grads[(tile.n_blocks * blocks,)](
        *(tokens(t, CHUNK_LENGTH, tile.p) for t in (x, dy)),
        *(tokens(t, CHUNK_LENGTH, tile.n) for t in (B, C, dB, dC)),
        *(matrices(t, tile.p, tile.n) for t in (states, d_states)),
        matrices(d_scores, CHUNK_LENGTH, CHUNK_LENGTH), planes.from_start, planes.write, *partials,
        H, G, ceil_div(T, CHUNK_LENGTH), parts,
        tile.p, tile.slices, tile.n, tile.n_blocks, tile.stages, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _key_grads(
    X: Tiles, Dy: Tiles, B: Tiles, C: Tiles, DB: Tiles, DC: Tiles, States: Tiles, DStates: Tiles,
    DScores: Tiles, FromStart: Pointer, Write: Pointer, Read: Pointer, Written: Pointer,
    Across: Pointer, H: Int, G: Int, chunks: Int, parts: Int, BLOCK_P: tl.constexpr,
    SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    block, n_block = unravel(tl.program_id(0), N_BLOCKS)
    stored, g = unravel(block, G)
    b, chunk = unravel(stored, chunks)
    t, n0, per_group = chunk * CHUNK, n_block * BLOCK_N, H // G * SLICES
    length, q = chunks.to(tl.int64) * CHUNK, tl.arange(0, CHUNK)
    keys, queries = load_tile(B, b, g, t, n0), load_tile(C, b, g, t, n0)

    d_keys = tl.zeros((CHUNK, BLOCK_N), tl.float32)
    d_queries = tl.zeros((CHUNK, BLOCK_N), tl.float32)
    for part in tl.range(parts, num_stages=1):
        d_scores = load_tile(DScores, block, part, 0, 0)
        d_queries = dot(d_scores, keys, d_queries)
        d_keys = dot(d_scores.T, queries, d_keys)

    for head_slice in tl.range(g * per_group, (g + 1) * per_group, num_stages=STAGES):
        h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
        at = (b * H + h) * length + t + q
        partial = ((b * H * SLICES + head_slice) * N_BLOCKS + n_block) * length + t
        state, d_state = load_tile(States, stored, h, p0, n0), load_tile(DStates, stored, h, p0, n0)

        term, weight = dot(load_tile(Dy, b, h, t, p0), state), tl.load(FromStart + at)
        d_queries += term * weight[:, None]
        read = tl.sum(term * queries, 1) * weight

        term, weight = dot(load_tile(X, b, h, t, p0), d_state), tl.load(Write + at)
        d_keys += term * weight[:, None]
        written = tl.sum(term * keys, 1) * weight

        across = tl.sum(state.to(tl.float32) * d_state, 1)
        tl.store(Read + partial + q, read)
        tl.store(Written + partial + q, written)
        tl.store(Across + partial + tl.arange(0, BLOCK_P), across)

    store_tile(DB, b, g, t, n0, d_keys)
    store_tile(DC, b, g, t, n0, d_queries)
