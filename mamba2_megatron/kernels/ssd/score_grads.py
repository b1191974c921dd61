"""Gradients from pairs of tokens inside a chunk: of the scores C B^T, and of the decays between.

A program takes one of a chunk's three 64 x 64 tiles of causal pairs, and sums over several heads.
Two are "near", within a half; tile 1 is "far", across them. Rows j are sources, columns i readers.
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
    pipeline_depth,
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
    """Fill the decay's partials, and return d(B C^T) in parts: (b chunks G, 3 parts, 64, 64)."""
    (b, T, H, _), G = x.shape, B.shape[2]
    blocks = b * ceil_div(T, CHUNK_LENGTH) * G
    parts = split_heads(H // G * near.shape[2], 3 * blocks, FULL_GRID)
    d_scores = x.new_empty(blocks, 3 * parts, HALF.value, HALF.value)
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
    (_, T, H, _), (G, N), (blocks, tiles) = x.shape, B.shape[2:], d_scores.shape[:2]
    tile, half, planes = tiling(x, N), HALF.value, Steps(*steps)
    _score_grads[(tiles * blocks,)](
        tokens(x, half, tile.p), tokens(dy, half, tile.p),
        tokens(B, half, tile.n), tokens(C, half, tile.n), matrices(d_scores, half, half),
        planes.dt, planes.log_decay, planes.documents, near, far,
        H, G, ceil_div(T, CHUNK_LENGTH), tiles // 3,
        tile.p, tile.slices, tile.n_blocks, pipeline_depth(x, 3),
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

    j0, i0, r = tile // 2 * HALF, (tile + 1) // 2 * HALF, tl.arange(0, HALF)
    j_t, i_t, is_far = chunk * CHUNK + j0, chunk * CHUNK + i0, tile == 1
    keys = load_tile(B, b, g, j_t, 0)
    # A pair's gradient multiplies four inputs, which can leave the range of fp16.
    PAIR_TYPE: tl.constexpr = tl.bfloat16 if keys.dtype == tl.bfloat16 else tl.float32
    bc = scores(keys, B, C, Documents, b, g, j_t, i_t, N_BLOCKS)
    bc = tl.where(j0 + r[:, None] < i0 + r, bc, 0.0).to(PAIR_TYPE)
    is_before = (j0 + r < i0 + r[:, None]).to(PAIR_TYPE)  # [t, j]: j < t, for t among the i
    Crossing = tl.where(is_far, Far, Near)

    total = tl.zeros((HALF, HALF), tl.float32)
    for head_slice in tl.range(first, end, num_stages=STAGES):
        h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
        at = (b * H + h) * length + r
        d_bc = dot(load_tile(X, b, h, j_t, p0), load_tile(Dy, b, h, i_t, p0).T)
        d_bc *= decay(tl.load(LogDecay + at + i_t)[None, :], tl.load(LogDecay + at + j_t)[:, None])
        d_bc *= tl.load(Dt + at + j_t)[:, None]
        total += d_bc

        # The decay at t gets the sum of the pairs with j < t <= i. The tensor cores sum over j.
        pairs = d_bc.to(PAIR_TYPE) * bc
        partial = (b * H * SLICES + head_slice) * length + r
        if is_far:  # for t in the first half every i counts; the last stage sums over j < t
            tl.store(Far + partial + j_t, tl.sum(pairs.to(tl.float32), 1))
        by_reader = dot(is_before, pairs)  # [t, i]
        tl.store(Crossing + partial + i_t, tl.sum(tl.where(r >= r[:, None], by_reader, 0.0), 1))

    same = tl.load(Documents + j_t + r)[:, None] == tl.load(Documents + i_t + r)[None, :]
    total = tl.where(same & (j0 + r[:, None] <= i0 + r), total, 0.0)
    store_tile(DScores, block, 3 * part + tile, 0, 0, total)
