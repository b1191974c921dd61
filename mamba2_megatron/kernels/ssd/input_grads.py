"""dx, dB and dC, with the gradients of dt and the decays from pairs that cross a chunk's edge.

One launch gives a chunk two programs: one sums dB over the heads in registers, and one dC. Two more
share dx. They pass through the heads at about the same speed, so what one reads the others find in
the L2 cache. There are no atomics, so the bits repeat.
"""

from collections.abc import Generator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import Launch, Scratch, ceil_div
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.outputs import chunk_outputs
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    Place,
    dot,
    head_and_channel,
    load_tile,
    locate,
    matrices,
    outside_if,
    pipeline_depth,
    store_tile,
    tiling,
    tokens,
    unravel,
)

DX_PARTS = tl.constexpr(2)


def input_grads(
    x: Tensor,
    dy: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    d_states: Tensor,
    d_scores: Tensor,
    steps: Steps,
    D: Tensor,
    dx: Tensor,
    dB: Tensor,
    dC: Tensor,
    *,
    from_zero: bool,
    to_zero: bool,
) -> Generator[Launch | Scratch, Any, Tensor]:
    """Fill dx, dB and dC. Returns `edge_sums` for the last stage.

    `from_zero` and `to_zero` say that the first state, and the last one's gradient, are zero.
    """
    (b, T, H, P), (G, N), (blocks, parts) = x.shape, B.shape[2:], d_scores.shape[:2]
    tile, chunks = tiling(x, N), ceil_div(T, CHUNK_LENGTH)
    edge_sums = yield Scratch(b, H, tile.slices * tile.n_blocks, chunks, 3, CHUNK_LENGTH)
    yield Launch(
        _input_grads, (2 * tile.n_blocks + DX_PARTS.value) * blocks,
        *(tokens(t, CHUNK_LENGTH, tile.p) for t in (x, dy, dx)),
        *(tokens(t, CHUNK_LENGTH, tile.n) for t in (B, C, dB, dC)),
        *(matrices(t, tile.p, tile.n) for t in (states, d_states)),
        matrices(d_scores, CHUNK_LENGTH, CHUNK_LENGTH),
        steps, D, edge_sums, H, G, chunks, parts, int(from_zero), int(to_zero),
        P if D.ndim == 2 else 0, tile.p, tile.slices, tile.n, tile.n_blocks,
        pipeline_depth(x, 4), pipeline_depth(x, 3 if tile.n_blocks == 1 else 2), num_warps=8,
    )  # fmt: skip
    return edge_sums


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts", "from_zero", "to_zero"])
def _input_grads(
    X: Tiles, Dy: Tiles, Dx: Tiles, B: Tiles, C: Tiles, DB: Tiles, DC: Tiles, States: Tiles,
    DStates: Tiles, DScores: Tiles, steps: Steps, D: Pointer, EdgeSums: Pointer, H: Int, G: Int,
    chunks: Int, parts: Int, from_zero: Int, to_zero: Int, D_WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr, SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr, DX_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    # Chunks and heads go last first: the score stage has just left those in the cache.
    block, role = unravel(tl.num_programs(0) - 1 - tl.program_id(0), 2 * N_BLOCKS + DX_PARTS)
    here = locate(block, H, G, chunks, SLICES)
    no_state, no_d_state = here.chunk < from_zero, here.chunk >= chunks - to_zero
    if role < N_BLOCKS:
        _key_grads(
            Dy, States, DStates, C, B, DC, DScores, steps,
            EdgeSums, here, block, parts, role, no_state, no_d_state, False,
            BLOCK_P, SLICES, BLOCK_N, N_BLOCKS, STAGES,
        )  # fmt: skip
    elif role < 2 * N_BLOCKS:
        _key_grads(
            X, DStates, States, B, C, DB, DScores, steps,
            EdgeSums, here, block, parts, role - N_BLOCKS, no_d_state, no_state, True,
            BLOCK_P, SLICES, BLOCK_N, N_BLOCKS, STAGES,
        )  # fmt: skip
    else:
        chunk_outputs(
            Dy, Dx, B, C, DStates, steps, D, here, role - 2 * N_BLOCKS, DX_PARTS, no_d_state, True,
            D_WIDTH, BLOCK_P, SLICES, BLOCK_N, N_BLOCKS, DX_STAGES,
        )  # fmt: skip


@triton.jit
def _key_grads(
    Values: Tiles, States: Tiles, Opposite: Tiles, Own: Tiles, Other: Tiles, Out: Tiles,
    DScores: Tiles, steps: Steps,
    EdgeSums: Pointer, here: Place, block: Int, parts: Int, n_block: Int, state_is_zero: Int,
    opposite_is_zero: Int, SOURCES: tl.constexpr, BLOCK_P: tl.constexpr, SLICES: tl.constexpr,
    BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """dC from dy and the entering state or, for the SOURCES, dB from x and the leaving gradient."""
    b, g, t, n0, q = here.b, here.g, here.t, n_block * BLOCK_N, tl.arange(0, CHUNK)
    EdgeDecay = steps.to_end if SOURCES else steps.from_start
    away = outside_if(state_is_zero, BLOCK_P, SLICES)
    opposite_away = outside_if(state_is_zero | opposite_is_zero, BLOCK_P, SLICES)

    document = tl.load(steps.documents + b * here.length + t + q)
    own, other = load_tile(Own, b, g, t, n0), load_tile(Other, b, g, t, n0)
    d_scores = load_tile(DScores, block, 0, 0, 0).to(tl.float32)  # [source, reader]
    for part in tl.range(1, parts, num_stages=1):
        d_scores += load_tile(DScores, block, part, 0, 0)
    paired = (q[:, None] <= q) & (document[:, None] == document)
    d_scores = tl.where(paired, d_scores, 0.0).to(own.dtype)
    # In fp32, three tf32 products of this size would not fit every card's shared memory.
    total = tl.dot(d_scores if SOURCES else d_scores.T, other, input_precision="ieee")

    for turn in tl.range(here.per_group, num_stages=STAGES):
        head_slice, h, p0 = head_and_channel(turn, here, True, BLOCK_P, SLICES)
        at = (b * here.H + h) * here.length + t
        plane = (b * here.H * SLICES + head_slice) * N_BLOCKS + n_block
        Sums = EdgeSums + 3 * (plane * here.length + t)

        state = load_tile(States, here.state, h, p0 + away, n0)
        term = dot(load_tile(Values, b, h, t, p0 + away), state)
        edge = tl.load(EdgeDecay + at + q)
        total += term * (edge * tl.load(steps.dt + at + q) if SOURCES else edge)[:, None]
        tl.store(Sums + (CHUNK if SOURCES else 0) + q, tl.sum(term * own, 1) * edge)
        if not SOURCES:
            opposite = load_tile(Opposite, here.state, h, p0 + opposite_away, n0)
            over = tl.sum(state.to(tl.float32) * opposite, 1)
            tl.store(Sums + 2 * CHUNK + tl.arange(0, BLOCK_P), over)

    store_tile(Out, b, g, t, n0, total)
