"""Cutting a sequence into segments, when there are too few heads to fill the card.

A segment acts on the state as `leaving = decay * entering + local`. So a first pass finds every
such summary at once, and a second starts each segment from its true state. Context parallelism
sends the same summary, of all the segments together, through its relay.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import FULL_GRID, MULTIPROCESSORS, ceil_div
from mamba2_megatron.kernels.primitives import only_if
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import CHUNK, HALF, unravel

SHORTEST_SEGMENT = 8  # chunks, in a sweep
MOST_SEGMENTS = 32

# Kernels are not compiled again for these, so one binary serves every walk.
RUNTIME_VALUES = ["chunks", "segment_length", "first_segment", "first_out", "has_initial", "fold"]


def length_for_sweep(chunks: int, programs: int) -> int:
    """In chunks. Segments cost a second read of the inputs, so fewer than three do not pay."""
    segments = min(FULL_GRID // programs, chunks // SHORTEST_SEGMENT, MOST_SEGMENTS)
    return ceil_div(chunks, segments) if segments >= 3 else chunks


def length_for_scan(chunks: int, heads: int) -> int:
    """In chunks. A multiprocessor scans one head at a time, so segments also even out the waves."""

    def time(length: int) -> float:
        """In units of one chunk's scan. A summary takes 0.6 of that, and often skips half."""
        segments = ceil_div(chunks, length)
        start_up = 1 + segments / 8
        scans = ceil_div(segments * heads, MULTIPROCESSORS) * (length + start_up)
        summaries = 4 + 0.6 * length * max(1, (segments - 1) * heads / MULTIPROCESSORS / 2)
        return scans if segments == 1 else scans + summaries

    best = chunks
    for segments in range(2, min(chunks, MOST_SEGMENTS) + 1):
        if time(length := ceil_div(chunks, segments)) < 0.9 * time(best):
            best = length
    return best


@dataclass(frozen=True)
class Segments:
    """Which segments a launch walks, each from `initial` carried through the summaries before it.

    Summaries are decays (segments, b, H) and states (segments, b, H, P, N), in fp32.
    """

    first: int
    count: int
    length: int
    initial: Tensor | None = None
    known: tuple[Tensor, Tensor] | None = None
    # Gets the summaries after as many of the last segments as it has room for.
    out: tuple[Tensor, Tensor] | None = None

    def arguments(self, steps: Steps) -> tuple[Any, ...]:
        unused = steps.dt  # any fp32 pointer: the kernel does not touch it
        reported = 0 if self.out is None else min(self.count, self.out[0].shape[0])
        return (
            unused if self.initial is None else self.initial,
            *(self.known or (unused, unused)),
            *(self.out or (unused, unused)),
            steps.dt.shape[2] // CHUNK_LENGTH,
            self.length,
            self.first,
            self.first + self.count - reported,
            int(self.initial is not None),
            int(self.known is not None),
        )


class Segment(NamedTuple):
    """What one program walks: the chunks from `begin` to `end`, counted in the walk's direction."""

    number: Int
    b: Int
    h: Int
    head: Int  # among the `heads` of the whole batch, in 64 bits
    heads: Int
    begin: Int
    end: Int
    chunks: Int  # in the sequence


@triton.jit
def find_segment(
    program: Int, FromStart: Pointer, chunks: Int, length: Int, first_segment: Int, batch: Int,
    H: Int, reverse: Int, summary_alone: Int, lags: Block,
) -> Segment:  # fmt: skip
    """A summary needs nothing from before a decay of zero, which is sought `lags` chunks back."""
    rest, h = unravel(program, H)
    number, b = unravel(rest, batch)
    number += first_segment
    head = (b * H + h).to(tl.int64)
    begin, end = number * length, tl.minimum((number + 1) * length, chunks)
    if summary_alone:
        back = end - 1 - lags
        chunk = head * chunks + reverse * (chunks - 1) + (1 - 2 * reverse) * back
        decays = tl.load(FromStart + chunk * CHUNK + CHUNK - 1, back >= begin, 1.0)
        begin = tl.max(tl.where(tl.cumprod(decays, 0) == 0, back, begin), 0)
    return Segment(number, b, h, head, batch * H, begin, end, chunks)


@triton.jit
def first_token(segment: Segment, turn: Int, REVERSE: tl.constexpr) -> Int:
    """Of a turn of the scan, which takes half a chunk."""
    half = 2 * segment.begin + turn
    return (2 * segment.chunks - 1 - half if REVERSE else half) * HALF


@triton.jit
def entering_state(
    Initial: Pointer, KnownDecay: Pointer, KnownState: Pointer, segment: Segment, has_initial: Int,
    fold: Int, p: Block, n: Block, P: tl.constexpr, N: tl.constexpr,
) -> tuple[Block, Float]:  # fmt: skip
    """Rows `p` and columns `n` of the state, and its decay so far."""
    cells, inside = p * N + n, (p < P) & (n < N)
    state = tl.load(
        Initial + segment.head * (P * N) + cells, only_if(has_initial != 0, inside), 0.0
    )
    total_decay = 1.0
    for earlier in range(segment.number * fold):
        slot = earlier * segment.heads + segment.head
        decay = tl.load(KnownDecay + slot)
        state = state * decay + tl.load(KnownState + slot * (P * N) + cells, inside, 0.0)
        total_decay *= decay
    return state, total_decay


@triton.jit
def report_segment(
    OutDecay: Pointer, OutState: Pointer, segment: Segment, first_out: Int, state: Block,
    total_decay: Float, p: Block, n: Block, P: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    slot = (segment.number - first_out) * segment.heads + segment.head
    tl.store(OutState + slot * (P * N) + p * N + n, state, (p < P) & (n < N))
    tl.store(OutDecay + slot, total_decay)
