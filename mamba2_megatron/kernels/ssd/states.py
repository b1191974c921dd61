"""The recurrence over chunks: states from (x, B), or in reverse their gradients from (dy, C).

One program walks a head's chunks in order. When there are too few heads to fill the card, the
sequence is cut into spans. A span acts on the state as `leaving = decay * entering + local`, so a
first pass finds every `(decay, local)` at once, and a second starts each span from the true state.
Context parallelism sends the same summary, of all the spans together, through its relay.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import FULL_GRID, MULTIPROCESSORS, ceil_div, empty, launcher
from mamba2_megatron.kernels.primitives import only_if
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    CHUNK,
    dot,
    for_each_row,
    is_tuned,
    load_tile,
    matrices,
    pipeline_depth,
    store_tile,
    tiling,
    tokens,
    unravel,
)

SHORTEST_SPAN = 8  # chunks


class Pace(NamedTuple):
    turns: int  # of the loop, for each chunk
    stages: int
    registers: int | None = None


# By how many programs each multiprocessor gets. All fit at once, so none is left to run alone.
PACES = {1: Pace(1, 3), 2: Pace(1, 2), 3: Pace(4, 5, registers=168)}


def chunk_states(
    values: Tensor,
    keys: Tensor,
    steps: Steps,
    initial: Tensor | None,
    relay: StateRelay | None,
    *,
    reverse: bool,
    want_last: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The state as the walk meets each chunk (b chunks, H, P, N), then the first and last in fp32.

    If the first is None, it is zero, and its place among the chunks' states is left unwritten.
    """
    (b, T, H, P), N = values.shape, keys.shape[3]
    chunks = ceil_div(T, CHUNK_LENGTH)
    tile = tiling(values, N)
    span_length = _span_length(chunks, b * H * tile.slices * tile.n_blocks)
    spans = ceil_div(chunks, span_length)
    states = values.new_empty(b * chunks, H, P, N)
    summaries = [empty(values, spans, b, H), empty(values, spans, b, H, P, N)]
    weights = steps.from_start if reverse else steps.write

    def sweep(walk: range, known: list[Tensor], out: list[Tensor], keep: bool = False) -> None:
        ssd_sweep(
            values, keys, weights, steps.from_start, initial if keep else None, known, states, out,
            walk.start, walk.stop, span_length, reverse, keep,
        )  # fmt: skip

    if relay is not None or spans > 1:
        sweep(range(spans if relay is not None else spans - 1), [], summaries)
    whole = [empty(values, 1, b, H), empty(values, 1, b, H, P, N)]
    if relay is not None:
        sweep(range(spans, spans + 1), summaries, whole)  # an empty span after all the others
        initial = relay(whole[0][0], whole[1][0], reverse=reverse).contiguous()
    sweep(range(spans), summaries, whole if want_last else [], keep=True)
    return states, initial, whole[1][0] if want_last else None


def _span_length(chunks: int, programs: int) -> int:
    """In chunks. Spans cost a second read of the inputs, so fewer than three do not pay."""
    spans = min(FULL_GRID // programs, chunks // SHORTEST_SPAN, 32)
    return ceil_div(chunks, spans) if spans >= 3 else chunks


@launcher("states", "out")
def ssd_sweep(
    values: Tensor,
    keys: Tensor,
    weights: Tensor,
    from_start: Tensor,
    initial: Tensor | None,
    known: list[Tensor],
    states: Tensor,
    out: list[Tensor],
    first_span: int,
    end_span: int,
    span_length: int,
    reverse: bool,
    keep: bool,
) -> None:
    """Walk some spans, each from `initial` carried through the `known` summaries before it.

    `out` gets the (decay, state) after as many of the last spans as it has room for. Only with
    `keep` are `states` written. These choices are run-time values, so one binary serves them all.
    """
    (b, T, H, P), (G, N) = values.shape, keys.shape[2:]
    tile = tiling(values, N)
    unused = [weights, weights]  # any fp32 pointers: the kernel does not touch them
    first_out = max(first_span, end_span - (len(out[0]) if out else 0))
    programs = (end_span - first_span) * b * H * tile.slices * tile.n_blocks

    def launch(pace: Pace, programs: int) -> None:
        rows = CHUNK_LENGTH // pace.turns
        _sweep[(programs,)](
            tokens(values, rows, tile.p), tokens(keys, rows, tile.n),
            matrices(states, tile.p, tile.n),
            weights, from_start, weights if initial is None else initial,
            *(known or unused), *(out or unused),
            b, H, H // G, ceil_div(T, CHUNK_LENGTH), span_length, first_span, first_out,
            int(initial is not None), int(bool(known)), int(reverse), int(keep),
            P, N, tile.p, tile.n, pace.turns, pace.stages, maxnreg=pace.registers,
        )  # fmt: skip

    if not is_tuned(values):
        launch(Pace(1, pipeline_depth(values, 2)), programs)
        return
    uncompiled = _uncompiled_paces(values.device, P, N)
    while uncompiled:  # all at the first call, so that no later length or batch has to wait
        launch(uncompiled.pop(), programs=0)
    launch(PACES.get(ceil_div(programs, MULTIPROCESSORS), PACES[2]), programs)


@cache
def _uncompiled_paces(device: torch.device, P: int, N: int) -> list[Pace]:
    return list(PACES.values())


_SIZES = ["batch", "H", "group_size", "chunks", "span_length", "first_span", "first_out"]


@triton.jit(do_not_specialize=[*_SIZES, "has_initial", "fold", "reverse", "keep"])
def _sweep(
    Values: Tiles, Keys: Tiles, States: Tiles, Weights: Pointer, FromStart: Pointer,
    Initial: Pointer, KnownDecay: Pointer, KnownState: Pointer, OutDecay: Pointer,
    OutState: Pointer, batch: Int, H: Int, group_size: Int, chunks: Int, span_length: Int,
    first_span: Int, first_out: Int, has_initial: Int, fold: Int, reverse: Int, keep: Int,
    P: tl.constexpr, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    TURNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rest, n_block = unravel(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rest, p_block = unravel(rest, tl.cdiv(P, BLOCK_P))
    rest, h = unravel(rest, H)
    span, b = unravel(rest, batch)
    span += first_span
    p0, n0, g = p_block * BLOCK_P, n_block * BLOCK_N, h // group_size
    head, heads = (b * H + h).to(tl.int64), batch * H
    p, n = p0 + tl.arange(0, BLOCK_P)[:, None], n0 + tl.arange(0, BLOCK_N)[None, :]
    cells, inside = p * N + n, (p < P) & (n < N)

    state = tl.load(Initial + head * (P * N) + cells, only_if(has_initial != 0, inside), 0.0)
    total_decay = tl.full((BLOCK_P, 1), 1.0, tl.float32)
    for earlier in range(span * fold):
        span_decay = tl.load(KnownDecay + earlier * heads + head)
        local = tl.load(KnownState + (earlier * heads + head) * (P * N) + cells, inside, 0.0)
        state = state * span_decay + local
        total_decay *= span_decay

    begin, end = span * span_length, tl.minimum((span + 1) * span_length, chunks)
    origin, direction = reverse * (chunks - 1), 1 - 2 * reverse
    Weights += head * chunks * CHUNK + tl.arange(0, CHUNK // TURNS)
    ChunkDecay = FromStart + head * chunks * CHUNK + CHUNK - 1
    if keep == 0:  # a summary needs nothing from before a decay that is zero in fp32
        back = end - 1 - tl.arange(0, 128)
        decays = tl.load(ChunkDecay + (origin + direction * back) * CHUNK, back >= begin, 1.0)
        begin = tl.max(tl.where(tl.cumprod(decays, 0) == 0, back, begin))
    if span < first_out:  # nobody asks what the last chunk adds
        end -= 1

    for turn in tl.range(begin * TURNS, end * TURNS, num_stages=STAGES):
        chunk = origin + direction * (turn // TURNS)
        t = chunk * CHUNK + turn % TURNS * (CHUNK // TURNS)
        values, keys = load_tile(Values, b, h, t, p0).T, load_tile(Keys, b, g, t, n0)
        weighted = (values * tl.load(Weights + t)[None, :]).to(values.dtype)
        chunk_decay = for_each_row(ChunkDecay + chunk * CHUNK, BLOCK_P)
        if turn % TURNS == 0:
            if keep != 0 and turn + has_initial > 0:
                store_tile(States, b * chunks + chunk, h, p0, n0, state)
            state *= chunk_decay
            total_decay *= chunk_decay
        state = dot(weighted, keys, state)

    if span < first_out:
        store_tile(States, b * chunks + origin + direction * end, h, p0, n0, state)
    else:
        slot = (span - first_out) * heads + head
        tl.store(OutState + slot * (P * N) + cells, state, inside)
        tl.store(OutDecay + slot, tl.max(total_decay))
