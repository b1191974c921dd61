"""The recurrence over chunks: states from (x, B), or in reverse their gradients from (dy, C).

One program walks the chunks of one segment in order, for one tile of a head's state.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import Launch
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.segments import (
    RUNTIME_VALUES,
    Segments,
    entering_state,
    find_segment,
    report_segment,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    dot,
    for_each_row,
    load_tile,
    matrices,
    pipeline_depth,
    store_tile,
    tiling,
    tokens,
    unravel,
)


def sweep(
    segments: Segments,
    values: Tensor,
    keys: Tensor,
    steps: Steps,
    states: Tensor | None,
    *,
    reverse: bool,
) -> Launch:
    """Walk the `segments`, and fill `states` if given."""
    (b, _, H, P), (G, N) = values.shape, keys.shape[2:]
    tile = tiling(values, N)
    return Launch(
        _sweep, segments.count * b * H * tile.slices * tile.n_blocks,
        tokens(values, CHUNK_LENGTH, tile.p), tokens(keys, CHUNK_LENGTH, tile.n),
        matrices(values if states is None else states, tile.p, tile.n),
        steps.from_start if reverse else steps.write, steps.from_start, *segments.arguments(steps),
        b, H, H // G, int(reverse), int(states is not None),
        P, N, tile.p, tile.n, pipeline_depth(values, 2),
    )  # fmt: skip


@triton.jit(do_not_specialize=[*RUNTIME_VALUES, "batch", "H", "group_size", "reverse", "keep"])
def _sweep(
    Values: Tiles, Keys: Tiles, States: Tiles, Weights: Pointer, FromStart: Pointer,
    Initial: Pointer, KnownDecay: Pointer, KnownState: Pointer, OutDecay: Pointer,
    OutState: Pointer, chunks: Int, segment_length: Int, first_segment: Int, first_out: Int,
    has_initial: Int, fold: Int, batch: Int, H: Int, group_size: Int, reverse: Int, keep: Int,
    P: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rest, n_block = unravel(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rest, p_block = unravel(rest, tl.cdiv(P, BLOCK_P))
    segment = find_segment(
        rest, FromStart, chunks, segment_length, first_segment, batch, H, reverse, keep == 0,
        tl.arange(0, 128),
    )  # fmt: skip
    b, h, g = segment.b, segment.h, segment.h // group_size
    p0, n0 = p_block * BLOCK_P, n_block * BLOCK_N
    p, n = p0 + tl.arange(0, BLOCK_P)[:, None], n0 + tl.arange(0, BLOCK_N)[None, :]
    state, earlier_decay = entering_state(
        Initial, KnownDecay, KnownState, segment, has_initial, fold, p, n, P, N
    )
    total_decay = tl.full((BLOCK_P, 1), earlier_decay, tl.float32)

    origin, direction = reverse * (chunks - 1), 1 - 2 * reverse
    Weights += segment.head * chunks * CHUNK + tl.arange(0, CHUNK)
    ChunkDecay = FromStart + segment.head * chunks * CHUNK + CHUNK - 1
    end = segment.end
    if segment.number < first_out:  # nobody asks what the last chunk adds
        end -= 1

    for turn in tl.range(segment.begin, end, num_stages=STAGES):
        chunk = origin + direction * turn
        t = chunk * CHUNK
        values, keys = load_tile(Values, b, h, t, p0).T, load_tile(Keys, b, g, t, n0)
        weighted = (values * tl.load(Weights + t)[None, :]).to(values.dtype)
        chunk_decay = for_each_row(ChunkDecay + t, BLOCK_P)
        if keep != 0 and turn + has_initial > 0:  # a first state of zero is left unwritten
            store_tile(States, b * chunks + chunk, h, p0, n0, state)
        total_decay *= chunk_decay
        state = dot(weighted, keys, state * chunk_decay)

    if segment.number < first_out:
        store_tile(States, b * chunks + origin + direction * end, h, p0, n0, state)
    else:
        report_segment(
            OutDecay, OutState, segment, first_out, state, tl.max(total_decay), p, n, P, N
        )
