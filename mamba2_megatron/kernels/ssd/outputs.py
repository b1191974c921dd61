"""Outputs from (x, C, B, states), and with time reversed dx from (dy, B, C, state gradients).

A program takes half a chunk. It forms the scores C B^T once, then walks several heads of the
group. For each it reads the state, and adds the quadratic form over the tokens in its own half
("near") and, if they lie in its past, those in the other ("far").
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Tiles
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
    tile, half = tiling(values, N), HALF.value
    chunks, planes = ceil_div(T, CHUNK_LENGTH), Steps(*steps)
    parts = split_heads(H // G * tile.slices, 2 * b * chunks * G, 2 * FULL_GRID)
    _outputs[(2 * parts * G * chunks * b,)](
        tokens(values, half, tile.p), tokens(own, half, tile.n), tokens(other, half, tile.n),
        matrices(states, tile.p, tile.n), tokens(out, half, tile.p),
        None if x is None else tokens(x, half, tile.p),
        planes.dt, planes.log_decay, planes.from_start if x is None else planes.to_end,
        planes.documents, D, *(partials or (None, None)), H, G, chunks, parts,
        P if D.ndim == 2 else 0, tile.p, tile.slices, tile.n, tile.n_blocks, tile.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["H", "G", "chunks", "parts"])
def _outputs(
    Values: Tiles, Own: Tiles, Other: Tiles, States: Tiles, Out: Tiles, X: Tiles, Dt: Pointer,
    LogDecay: Pointer, EdgeDecay: Pointer, Documents: Pointer, D: Pointer, Direct: Pointer,
    Skip: Pointer, H: Int, G: Int, chunks: Int, parts: Int, D_WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr, SLICES: tl.constexpr, BLOCK_N: tl.constexpr, N_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    REVERSE: tl.constexpr = X is not None
    rest, my_half = unravel(tl.program_id(0), 2)
    rest, part = unravel(rest, parts)
    rest, g = unravel(rest, G)
    b, chunk = unravel(rest, chunks)
    first, end = share_of_group(g, part, parts, H // G * SLICES)
    length = chunks.to(tl.int64) * CHUNK
    Documents += b * length
    r = tl.arange(0, HALF)

    for half in tl.static_range(2):  # one copy of the loop with far tokens, and one without
        if my_half == half:
            near_t, far_t = chunk * CHUNK + half * HALF, chunk * CHUNK + (1 - half) * HALF
            own = load_tile(Own, b, g, near_t, 0)
            near = scores(own, Own, Other, Documents, b, g, near_t, near_t, N_BLOCKS)
            near = tl.where(r[:, None] <= r if REVERSE else r[:, None] >= r, near, 0.0)
            if half != REVERSE:
                far = scores(own, Own, Other, Documents, b, g, near_t, far_t, N_BLOCKS)

            for head_slice in tl.range(first, end, num_stages=STAGES):
                h, p0 = head_slice // SLICES, head_slice % SLICES * BLOCK_P
                at = (b * H + h) * length + r
                y = dot(own, load_tile(States, b * chunks + chunk, h, p0, 0).T)
                for n in tl.static_range(BLOCK_N, N_BLOCKS * BLOCK_N, BLOCK_N):
                    state = load_tile(States, b * chunks + chunk, h, p0, n)
                    y = dot(load_tile(Own, b, g, near_t, n), state.T, y)
                y *= tl.load(EdgeDecay + at + near_t)[:, None]

                log_decay = tl.load(LogDecay + at + near_t)
                values = load_tile(Values, b, h, near_t, p0)
                mixing = _mixing(near, log_decay, log_decay, Dt + at + near_t, REVERSE)
                y = dot(mixing.to(values.dtype), values, y)
                if half != REVERSE:
                    far_log_decay = tl.load(LogDecay + at + far_t)
                    mixing = _mixing(far, log_decay, far_log_decay, Dt + at + far_t, REVERSE)
                    y = dot(mixing.to(values.dtype), load_tile(Values, b, h, far_t, p0), y)

                if REVERSE:
                    x = load_tile(X, b, h, near_t, p0).to(tl.float32)
                    partial = (b * H * SLICES + head_slice) * length + near_t
                    tl.store(Direct + partial + r, tl.sum(y * x, 1))
                    if D_WIDTH:  # by channel, in the slots of the first tokens
                        tl.store(Skip + partial + tl.arange(0, BLOCK_P), tl.sum(x * values, 0))
                    else:
                        tl.store(Skip + partial + r, tl.sum(x * values, 1))
                    y *= tl.load(Dt + at + near_t)[:, None]
                if D_WIDTH:
                    p = p0 + tl.arange(0, BLOCK_P)[None, :]
                    y += tl.load(D + h * D_WIDTH + p, p < D_WIDTH, 0.0) * values
                else:
                    y += tl.load(D + h) * values
                store_tile(Out, b, h, near_t, p0, y)


@triton.jit
def _mixing(
    tile: Block, row_log_decay: Block, column_log_decay: Block, ColumnDt: Pointer,
    REVERSE: tl.constexpr,
) -> Block:  # fmt: skip
    """Scores under the decay mask. In reverse the rows are the sources, and dt comes later."""
    if REVERSE:
        mixing = tile * decay(column_log_decay[None, :], row_log_decay[:, None])
    else:
        mixing = tile * decay(row_log_decay[:, None], column_log_decay[None, :])
        mixing *= tl.load(ColumnDt)[None, :]
    return mixing
