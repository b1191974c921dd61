"""Gradients from pairs of tokens inside a chunk: of the scores C B^T, and of the decays between.

A program takes one of the three 64 x 64 tiles on or below a chunk's diagonal, and sums over several
heads. Rows i are readers and columns j are sources.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import FULL_GRID, ceil_div, launcher
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    CHUNK_LENGTH,
    HALF,
    decay,
    dot,
    load_tile,
    matrices,
    scores,
    share_of_group,
    split_heads,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def score_grads(
    x: Tensor, dy: Tensor, B: Tensor, C: Tensor, steps: Steps, near: Tensor, far: Tensor
) -> Tensor:
    """Fill the decay's partials, and return d(C B^T) in parts: (b chunks G, parts, 128, 128)."""
    (b, T, H, _), G = x.shape, B.shape[2]
    blocks = b * ceil_div(T, CHUNK_LENGTH) * G
    parts = split_heads(H // G * near.shape[2], 3 * blocks, FULL_GRID)
    d_scores = x.new_empty(blocks, parts, CHUNK_LENGTH, CHUNK_LENGTH)
    ssd_score_grads(x, dy, B, C, list(steps), d_scores, near, far)
    return d_scores


@launcher("d_scores", "near", "far")
def ssd_score_grads(
    x: Tensor,
    dy: Tensor,
    B: Tensor,
    C: Tensor,
    steps: list[Tensor],
    d_scores: Tensor,
    near: Tensor,
    far: Tensor,
) -> None:
    (_, T, H, _), (G, N), (blocks, parts) = x.shape, B.shape[2:], d_scores.shape[:2]
    tile, half, planes = tiling(x, N, stages=3), HALF.value, Steps(*steps)
    _score_grads[(3 * parts * blocks,)](
        tokens(x, half, tile.p), tokens(dy, half, tile.p),
        tokens(B, half, tile.n), tokens(C, half, tile.n), matrices(d_scores, half, half),
        planes.dt, planes.log_decay, planes.documents, near, far,
        H, G, ceil_div(T, CHUNK_LENGTH), parts, tile.p, tile.slices, tile.n_blocks, tile.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _score_grads(
    X: Tiles, Dy: Tiles, B: Tiles, C: Tiles, DScores: Tiles, Dt: Pointer, LogDecay: Pointer,
    Documents: Pointer, Near: Pointer, Far: Pointer, H: Int, G: Int, chunks: Int, parts: Int,
    BLOCK_P: tl.constexpr, SLICES: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rest, tile = unravel(tl.program_id(0), 3)
    block, part = unravel(rest, parts)
    rest, g = unravel(block, G)
    b, chunk = unravel(rest, chunks)
    first, end = share_of_group(g, part, parts, H // G * SLICES)
    length = chunks.to(tl.int64) * CHUNK
    Documents += b * length

    i0, j0, r = (tile + 1) // 2 * HALF, tile // 2 * HALF, tl.arange(0, HALF)
    i_t, j_t, is_far = chunk * CHUNK + i0, chunk * CHUNK + j0, tile == 1
    queries = load_tile(C, b, g, i_t, 0)
    # A pair's gradient multiplies four inputs, which can leave the range of fp16.
    PAIR_TYPE: tl.constexpr = tl.bfloat16 if queries.dtype == tl.bfloat16 else tl.float32
    cb = scores(queries, C, B, Documents, b, g, i_t, j_t, N_BLOCKS)
    cb = tl.where(i0 + r[:, None] > j0 + r, cb, 0.0)
    reads_after = (i0 + r >= j0 + r[:, None]).to(PAIR_TYPE)  # [t, i]: i >= t, for t among the j
    Crossing = tl.where(is_far, Far, Near)

    total = tl.zeros((HALF, HALF), tl.float32)
    for head_slice in tl.range(first, end, num_stages=STAGES):
        h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
        at = (b * H + h) * length + r
        d_cb = dot(load_tile(Dy, b, h, i_t, p0), load_tile(X, b, h, j_t, p0).T)
        d_cb *= decay(tl.load(LogDecay + at + i_t)[:, None], tl.load(LogDecay + at + j_t)[None, :])
        d_cb *= tl.load(Dt + at + j_t)[None, :]
        total += d_cb

        # The decay at t gets the sum of the pairs with j < t <= i. The tensor cores sum over i.
        pairs = d_cb * cb
        by_source = dot(reads_after, pairs.to(PAIR_TYPE))  # [t, j]
        partial = (b * H * SLICES + head_slice) * length + r
        tl.store(Crossing + partial + j_t, tl.sum(tl.where(r < r[:, None], by_source, 0.0), 1))
        if is_far:  # for t in the second half every j counts; the last stage sums over i >= t
            tl.store(Far + partial + i_t, tl.sum(pairs, 1))

    same = tl.load(Documents + i_t + r)[:, None] == tl.load(Documents + j_t + r)[None, :]
    total = tl.where(same & (i0 + r[:, None] >= j0 + r), total, 0.0)
    store_tile(DScores, block, part, i0, j0, total)
    if is_far:
        store_tile(DScores, block, part, j0, i0, tl.zeros((HALF, HALF), tl.float32))
