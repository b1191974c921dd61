"""Outputs from (x, C, B, states), and with time reversed dx from (dy, B, C, state gradients).

A program takes one chunk. It forms the scores C B^T once, then walks several heads of the group.
For each it reads the state, and adds the quadratic form over the chunk's own tokens.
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


@launcher("out", "partials")
def ssd_outputs(
    values: Tensor,
    own: Tensor,
    other: Tensor,
    states: Tensor,
    steps: list[Tensor],
    D: Tensor,
    x: Tensor | None,
    out: Tensor,
    partials: list[Tensor],
) -> None:
    """Given `x`, run in reverse and fill two `partials`: the direct gradient of dt, and of D."""
    (b, T, H, P), (G, N) = values.shape, own.shape[2:]
    stages = pipeline_depth(values, 3 if N <= 128 else 2)
    tile = tiling(values, N, widest_n=256 if stages > 1 else 128)
    chunks, planes = ceil_div(T, CHUNK_LENGTH), Steps(*steps)
    # One program fills a multiprocessor.
    parts = split_heads(H // G * tile.slices, b * chunks * G, FULL_GRID // 2)
    _outputs[(parts * G * chunks * b,)](
        *(None if t is None else tokens(t, CHUNK_LENGTH, tile.p) for t in (values, out, x)),
        *(tokens(t, CHUNK_LENGTH, tile.n) for t in (own, other)), matrices(states, tile.p, tile.n),
        planes.dt, planes.log_decay, planes.from_start if x is None else planes.to_end,
        planes.documents, D, *(partials or (None, None)), H, G, chunks, parts,
        P if D.ndim == 2 else 0, tile.p, tile.slices, tile.n, tile.n_blocks, stages,
        num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _outputs(
    Values: Tiles, Out: Tiles, X: Tiles, Own: Tiles, Other: Tiles, States: Tiles, Dt: Pointer,
    LogDecay: Pointer, EdgeDecay: Pointer, Documents: Pointer, D: Pointer, Direct: Pointer,
    Skip: Pointer, H: Int, G: Int, chunks: Int, parts: Int, D_WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr, SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    REVERSE: tl.constexpr = X is not None
    rest, part = unravel(tl.program_id(0), parts)
    stored, g = unravel(rest, G)
    b, chunk = unravel(stored, chunks)
    first, end = share_of_group(g, part, parts, H // G * SLICES)
    length, t, q = chunks.to(tl.int64) * CHUNK, chunk * CHUNK, tl.arange(0, CHUNK)

    own = load_tile(Own, b, g, t, 0)
    cb = scores(own, Own, Other, Documents + b * length, b, g, t, t, N_BLOCKS)
    cb = tl.where(q[:, None] <= q if REVERSE else q[:, None] >= q, cb, 0.0)

    for head_slice in tl.range(first, end, num_stages=STAGES):
        h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
        at = (b * H + h) * length + t + q
        y = dot(own, load_tile(States, stored, h, p0, 0).T)
        for n in range(BLOCK_N, N_BLOCKS * BLOCK_N, BLOCK_N):
            y = dot(load_tile(Own, b, g, t, n), load_tile(States, stored, h, p0, n).T, y)
        y *= tl.load(EdgeDecay + at)[:, None]

        log_decay, dt = tl.load(LogDecay + at), tl.load(Dt + at)
        if REVERSE:  # the rows are the sources, and their dt comes later
            mixing = cb * decay(log_decay[None, :], log_decay[:, None])
        else:
            mixing = cb * decay(log_decay[:, None], log_decay[None, :]) * dt[None, :]
        values = load_tile(Values, b, h, t, p0)
        y = dot(mixing.to(values.dtype), values, y)

        if REVERSE:
            x = load_tile(X, b, h, t, p0).to(tl.float32)
            partial = (b * H * SLICES + head_slice) * length + t
            tl.store(Direct + partial + q, tl.sum(y * x, 1))
            if D_WIDTH:  # by channel, in the slots of the first tokens
                tl.store(Skip + partial + tl.arange(0, BLOCK_P), tl.sum(x * values, 0))
            else:
                tl.store(Skip + partial + q, tl.sum(x * values, 1))
            y *= dt[:, None]
        if D_WIDTH:
            p = p0 + tl.arange(0, BLOCK_P)[None, :]
            y += tl.load(D + h * D_WIDTH + p, p < D_WIDTH, 0.0) * values
        else:
            y += tl.load(D + h) * values
        store_tile(Out, b, h, t, p0, y)
