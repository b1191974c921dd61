"""Outputs from (x, C, B, states), and with time reversed dx from (dy, B, C, state gradients).

A program takes one chunk. It forms the scores C B^T once, then walks several heads of the group.
For each it reads the state, and adds the quadratic form over the chunk's own tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import MULTIPROCESSORS, Launch, ceil_div
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    Place,
    decay,
    dot,
    for_each_row,
    head_and_channel,
    load_tile,
    locate,
    matrices,
    outside_if,
    pipeline_depth,
    scores,
    split_heads,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def outputs(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    steps: Steps,
    D: Tensor,
    y: Tensor,
    *,
    from_zero: bool,
) -> Launch:
    (b, T, H, P), (G, N) = x.shape, B.shape[2:]
    stages = pipeline_depth(x, 3 if N <= 128 else 2)
    tile = tiling(x, N, widest_n=256 if stages > 1 else 128)
    chunks = ceil_div(T, CHUNK_LENGTH)
    parts = split_heads(H // G * tile.slices, b * chunks * G, MULTIPROCESSORS)
    return Launch(
        _outputs, parts * G * chunks * b,
        *(tokens(t, CHUNK_LENGTH, tile.p) for t in (x, y)),
        *(tokens(t, CHUNK_LENGTH, tile.n) for t in (B, C)), matrices(states, tile.p, tile.n),
        steps, D, H, G, chunks, parts, int(from_zero),
        P if D.ndim == 2 else 0, tile.p, tile.slices, tile.n, tile.n_blocks, stages, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts", "from_zero"])
def _outputs(
    X: Tiles, Y: Tiles, B: Tiles, C: Tiles, States: Tiles, steps: Steps, D: Pointer, H: Int, G: Int,
    chunks: Int, parts: Int, from_zero: Int, D_WIDTH: tl.constexpr, BLOCK_P: tl.constexpr,
    SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    block, part = unravel(tl.program_id(0), parts)
    here = locate(block, H, G, chunks, SLICES)
    chunk_outputs(
        X, Y, C, B, States, steps, D, here, part, parts, here.chunk < from_zero, False,
        D_WIDTH, BLOCK_P, SLICES, BLOCK_N, N_BLOCKS, STAGES,
    )  # fmt: skip


@triton.jit
def chunk_outputs(
    Values: Tiles, Out: Tiles, Own: Tiles, Other: Tiles, States: Tiles, steps: Steps, D: Pointer,
    here: Place, part: Int, parts: Int, state_is_zero: Int, REVERSE: tl.constexpr,
    D_WIDTH: tl.constexpr, BLOCK_P: tl.constexpr, SLICES: tl.constexpr, BLOCK_N: tl.constexpr,
    N_BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The `parts` programs of a chunk take its heads in rotation."""
    b, g, t, q = here.b, here.g, here.t, tl.arange(0, CHUNK)
    EdgeDecay = steps.to_end if REVERSE else steps.from_start
    away = outside_if(state_is_zero, BLOCK_P, SLICES)

    own = load_tile(Own, b, g, t, 0)
    cb = scores(own, Own, Other, steps.documents + b * here.length, b, g, t, t, N_BLOCKS)
    cb = tl.where(q[:, None] <= q if REVERSE else q[:, None] >= q, cb, 0.0)

    for turn in tl.range(part, here.per_group, parts, num_stages=STAGES):
        _, h, p0 = head_and_channel(turn, here, REVERSE, BLOCK_P, SLICES)
        at = (b * here.H + h) * here.length + t
        y = dot(own, load_tile(States, here.state, h, p0 + away, 0).T)
        for n in range(BLOCK_N, N_BLOCKS * BLOCK_N, BLOCK_N):
            y = dot(load_tile(Own, b, g, t, n), load_tile(States, here.state, h, p0 + away, n).T, y)
        y *= tl.load(EdgeDecay + at + q)[:, None]

        log_decay, dt = tl.load(steps.log_decay + at + q), tl.load(steps.dt + at + q)
        if REVERSE:  # the rows are the sources, and their dt comes later
            mixing = cb * decay(log_decay[None, :], log_decay[:, None])
        else:
            mixing = cb * decay(log_decay[:, None], log_decay[None, :]) * dt[None, :]
        values = load_tile(Values, b, h, t, p0)
        y = dot(mixing.to(values.dtype), values, y)
        if REVERSE:
            y *= dt[:, None]

        if D_WIDTH:
            p = p0 + tl.arange(0, BLOCK_P)[None, :]
            y += tl.load(D + h * D_WIDTH + p, p < D_WIDTH, 0.0) * values
        else:
            y += for_each_row(D + h, CHUNK) * values
        store_tile(Out, b, h, t, p0, y)
