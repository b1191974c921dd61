"""Gradients from pairs of tokens inside a chunk: of the scores C B^T, of dt, D and the decays.

A program takes one of a chunk's three 64 x 64 tiles of causal pairs, and sums over several heads.
Tiles 0 and 2 lie within a half, and tile 1 across them. Rows j are sources, columns i readers.
"""

from collections.abc import Generator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import MULTIPROCESSORS, Launch, Scratch, ceil_div
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    HALF,
    decay,
    dot,
    head_and_channel,
    high_and_low,
    is_tuned,
    load_tile,
    locate,
    matrices,
    pipeline_depth,
    scores,
    split_heads,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def score_grads(
    x: Tensor, dy: Tensor, B: Tensor, C: Tensor, steps: Steps
) -> Generator[Launch | Scratch, Any, tuple[Tensor, Tensor]]:
    """Return d(B C^T) in parts (b chunks G, parts, 128, 128), and `inner_sums` for the last stage.

    The first is not masked: it holds nonsense for pairs that are not causal or in one document.
    """
    (b, T, H, _), (G, N) = x.shape, B.shape[2:]
    tile, half, chunks = tiling(x, N), HALF.value, ceil_div(T, CHUNK_LENGTH)
    blocks = b * chunks * G
    parts = split_heads(H // G * tile.slices, 3 * blocks, 3 * MULTIPROCESSORS)
    stages = pipeline_depth(x, 3)
    d_scores = yield Scratch(blocks, parts, CHUNK_LENGTH, CHUNK_LENGTH, dtype=x.dtype)
    inner_sums = yield Scratch(b, H, tile.slices, chunks, 3, 3, half)
    yield Launch(
        _score_grads, 3 * parts * blocks,
        tokens(x, half, tile.p), tokens(dy, half, tile.p),
        tokens(B, half, tile.n), tokens(C, half, tile.n), matrices(d_scores, half, half),
        steps, inner_sums, H, G, chunks, parts,
        tile.p, tile.slices, tile.n_blocks, stages,
        maxnreg=168 if is_tuned(x) else None,  # three programs on a multiprocessor
    )  # fmt: skip
    return d_scores, inner_sums


@triton.jit
def _diagonal(tile: Block) -> Block:
    """In two steps, because a mask of the whole tile would take 32 registers."""
    r = tl.arange(0, HALF)[:, None]
    in_block = (tl.arange(0, HALF // 16) == r // 16).to(tl.float32)
    block = tl.sum(tile.reshape(HALF, HALF // 16, 16) * in_block[:, :, None], 1)
    return tl.sum(tl.where(tl.arange(0, 16) == r % 16, block, 0.0), 1)


@triton.jit
def _exact_dot(mask: Block, values: Block) -> Block:
    """`mask @ values` for fp32 `values`."""
    if mask.dtype == tl.bfloat16:
        high, low = high_and_low(values)
        product = dot(mask, low, dot(mask, high))
    else:
        product = dot(mask, values)
    return product


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _score_grads(
    X: Tiles, Dy: Tiles, B: Tiles, C: Tiles, DScores: Tiles,
    steps: Steps, InnerSums: Pointer, H: Int, G: Int, chunks: Int, parts: Int,
    BLOCK_P: tl.constexpr, SLICES: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rest, tile = unravel(tl.program_id(0), 3)
    block, part = unravel(rest, parts)
    here = locate(block, H, G, chunks, SLICES)
    j0, i0, r = tile // 2 * HALF, (tile + 1) // 2 * HALF, tl.arange(0, HALF)
    b, j_t, i_t = here.b, here.t + j0, here.t + i0

    keys = load_tile(B, b, here.g, j_t, 0)
    # A pair's gradient multiplies four inputs, which can leave the range of fp16.
    PAIR_TYPE: tl.constexpr = tl.bfloat16 if keys.dtype == tl.bfloat16 else tl.float32
    bc = scores(keys, B, C, steps.documents + b * here.length, b, here.g, j_t, i_t, N_BLOCKS)
    bc = tl.where(r[:, None] - r <= i0 - j0, bc, 0.0)
    is_before = (j0 + r < i0 + r[:, None]).to(PAIR_TYPE)  # [t, j]: j < t, for t among the i
    reach = tl.where(tile == 1, 0, HALF).to(tl.uint32)  # across halves, the last stage sums over i

    total = tl.zeros((HALF, HALF), tl.float32)
    # What the compiler would hoist out of this loop does not fit the registers.
    for turn in tl.range(part, here.per_group, parts, num_stages=STAGES, disable_licm=True):
        head_slice, h, p0 = head_and_channel(turn, here, False, BLOCK_P, SLICES)
        at = (b * H + h) * here.length
        plane = (b * H * SLICES + head_slice).to(tl.int64)
        Sums = InnerSums + ((plane * chunks + here.chunk) * 3 + tile) * 3 * HALF

        d_bc = dot(load_tile(X, b, h, j_t, p0), load_tile(Dy, b, h, i_t, p0).T)
        d_D, LogDecay = _diagonal(d_bc), steps.log_decay + at
        d_bc *= decay(tl.load(LogDecay + i_t + r)[None, :], tl.load(LogDecay + j_t + r)[:, None])
        dt = tl.load(steps.dt + at + j_t + r)[:, None]
        total += d_bc * dt
        pairs = d_bc * bc
        tl.store(Sums + r[:, None] + tl.arange(0, 2) * HALF, tl.join(tl.sum(pairs, 1), d_D))

        # The decay at t gets the sum of the pairs with j < t <= i. The tensor cores sum over j.
        by_reader = _exact_dot(is_before, pairs * dt)  # [t, i]
        wanted = (r - r[:, None]).to(tl.uint32) <= reach
        tl.store(Sums + 2 * HALF + r, tl.sum(tl.where(wanted, by_reader, 0.0), 1))

    store_tile(DScores, block, part, j0, i0, total)
