"""The convolution of x as one more job of `scan.py`, which saves its passes through memory.

Forward, the job convolves each turn's tile before the others see it. In reverse it takes each
turn's dx, which then never leaves the multiprocessor. Each of its four warps walks a run of 16
tokens with the arithmetic of `conv/window.py`, so a block here is (4 runs, 64 channels).
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Shared
from mamba2_megatron.kernels.conv.window import (
    Window,
    add_shares,
    continues,
    convolve,
    load_filter,
    silu_slope,
    slide,
    spread,
    store_shares,
)
from mamba2_megatron.kernels.primitives import sigmoid
from mamba2_megatron.kernels.ssd import WIDEST_SCAN
from mamba2_megatron.kernels.ssd.products import quick_sigmoid, tokens, widen
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    mark_empty,
    mark_full,
    tile,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.scan_gate import Arguments as GateArguments
from mamba2_megatron.kernels.ssd.scan_gate import Gate, gate_turn, load_weight
from mamba2_megatron.kernels.ssd.segments import Segment, first_token
from mamba2_megatron.kernels.ssd.tiles import is_tuned

CHANNELS, RUNS, RUN = tl.constexpr(64), tl.constexpr(4), tl.constexpr(16)
TILE = tl.constexpr(gl.BlockedLayout([16, 2], [1, 32], [4, 1], [1, 0]))
ROW = tl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))


def can_convolve(like: Tensor, P: int, N: int) -> bool:
    """Whether the scan can do this job. A wider head leaves it no registers."""
    return is_tuned(like) and CHANNELS.value == P and N <= WIDEST_SCAN


class Convolution(NamedTuple):
    """With SiLU, and from nothing before the first token."""

    inputs: Tensor  # (b, T, H, P), some columns of a contiguous tensor
    taps: Tensor  # (H P, 1, W)
    bias: Tensor | None
    seq_idx: Tensor | None
    gate: Gate | None = None  # forward, one more thing for the job to do
    shares: Tensor | None = None  # in reverse, of `shares_shape`


def shares_shape(conv: Convolution, segments: int) -> tuple[int, int]:
    """Each run's share of the gradients of the taps and the bias."""
    return segments * len(conv.inputs) * RUNS.value, conv.taps.numel() + len(conv.taps)


def arguments(conv: Convolution | None, x: Tensor, out: Tensor, reverse: bool) -> tuple[Any, ...]:
    """For the kernel: tiles of x, or in reverse of the inputs, then both `Arguments`."""
    if conv is None:
        return (None,) * 14
    inputs, taps, bias, seq_idx, gate, shares = conv
    z, gate_weight, squares = gate or (None, None, None)
    row_stride = inputs.stride(1 if x.shape[1] > 1 else 0)  # a view gives an axis of one any stride
    return (
        tokens(inputs if reverse else x, CHANNELS.value), inputs, taps, bias, seq_idx,
        out if reverse else None, shares, None if z is None else tokens(z, CHANNELS.value),
        gate_weight, out if gate else None, squares, x.shape[1], row_stride, taps.shape[2],
    )  # fmt: skip


class Arguments(NamedTuple):
    """A `Convolution` inside the kernel."""

    Inputs: Pointer
    Taps: Pointer
    Bias: Pointer
    SeqIdx: Pointer
    Out: Pointer  # in reverse, the gradient of the inputs
    Shares: Pointer
    T: Int
    H: Int
    STRIDE: tl.constexpr  # of the rows of both
    W: tl.constexpr


@gluon.jit
def convolve_turns(
    conv: Arguments, arrived: Ring, inputs: Shared, convolved: Ring, gate: GateArguments,
    found: Ring, outputs: Shared, segment: Segment, count: Int, with_out: Int,
) -> None:  # fmt: skip
    """Replace each tile of `inputs` by its convolution."""
    channels = _indices(segment)[0]
    taps = load_filter(conv.Taps, conv.Bias, channels, channels >= 0, conv.W)
    upcoming = _fetch_context(conv, segment, first_token(segment, 0, False))
    if gate.Out is not None:
        gate_weight = load_weight(gate, segment)
    for turn in range(count):
        t = first_token(segment, turn, False)
        window, continuing = _read_context(conv, upcoming)
        wait_until_full(arrived, turn)
        rows = _rows(tile(inputs, turn))
        upcoming = _fetch_context(conv, segment, t + RUNS * RUN)
        results = ()  # type: tuple[Block, ...]
        for i in gl.static_range(RUN):
            window = slide(window, widen(rows[i]), continuing >> i & 1 != 0)
            y = convolve(taps, window)
            results += ((y * sigmoid(y)).to(gl.bfloat16),)
        tile(inputs, turn).store(_from_rows(results))
        mark_full(convolved, turn)
        if gate.Out is not None and turn * with_out > 0:
            gate_turn(gate, gate_weight, found, outputs, segment, turn - 1)
    if gate.Out is not None and with_out != 0:
        gate_turn(gate, gate_weight, found, outputs, segment, count - 1)


@gluon.jit
def convolve_back(
    conv: Arguments, arrived: Ring, inputs: Shared, found: Ring, dx: Shared, segment: Segment,
    count: Int,
) -> None:  # fmt: skip
    """From each turn's `dx` to the gradient of its `inputs`.

    An input's gradient has terms from the next three tokens, so each run hands three rows to the
    run before it. A segment gets none from the segment after it. So it leaves its first turn to
    that segment, which goes on for one turn more.
    """
    channels, runs = _indices(segment)
    taps = load_filter(conv.Taps, conv.Bias, channels, channels >= 0, conv.W)
    zero = gl.zeros([RUNS, CHANNELS], gl.float32, ROW)
    shares = zero, zero, zero, zero, zero
    from_last_turn = zero, zero, zero
    upcoming = _fetch_context(conv, segment, first_token(segment, 0, True))
    for turn in range(count):
        t = first_token(segment, turn, True)
        window, continuing = _read_context(conv, upcoming)
        wait_until_full(arrived, turn)
        rows = _rows(tile(inputs, turn))
        mark_empty(arrived, turn)
        wait_until_full(found, turn)
        gradients = _rows(tile(dx, turn))
        mark_empty(found, turn)
        upcoming = _fetch_context(conv, segment, t - RUNS * RUN)

        is_own = (turn > 0) | (segment.number == 0)
        Out, left = _destination(conv, segment, t, is_own)
        pending = zero, zero, zero
        handed = ()  # type: tuple[Block, ...]
        for i in gl.static_range(RUN):
            window = slide(window, widen(rows[i]), continuing >> i & 1 != 0)
            y = convolve(taps, window)
            gradient = widen(gradients[i]) * silu_slope(y, quick_sigmoid(y))
            shares = add_shares(shares, gradient, window)
            whole, pending = spread(pending, gradient, taps, window)
            if i < 3:
                handed += (whole,)
            else:
                gl.store(Out + (i - 3) * conv.STRIDE, whole, i - 3 < left)

        received = _from_next_run(handed)
        for i in gl.static_range(3):
            whole = pending[2 - i] + gl.where(runs == RUNS - 1, from_last_turn[i], received[i])
            gl.store(Out + (RUN - 3 + i) * conv.STRIDE, whole, RUN - 3 + i < left)
        from_last_turn = received
        if not is_own:
            shares = zero, zero, zero, zero, zero

    width = conv.H * CHANNELS
    run = (segment.number * (segment.heads // conv.H) + segment.b).to(gl.int64) * RUNS + runs
    Shares = conv.Shares + run * (width * (conv.W + 1))
    store_shares(Shares, shares, channels, channels >= 0, width, conv.W)


@gluon.jit
def _from_next_run(rows: tl.tuple) -> tl.tuple:
    """Three rows of each run, moved to the run before it. The first run's go to the last."""
    joined = gl.join(gl.join(rows[0], rows[1]), gl.join(rows[2], rows[2]))
    # A gather goes through shared memory with its first axis adjacent, so that must be the lanes'.
    joined = joined.reshape([RUNS, 32, 8]).permute((1, 2, 0))
    LAYOUT: tl.constexpr = joined.type.layout
    runs = gl.arange(0, RUNS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    moved = gl.gather(joined, (runs + 1) % RUNS + gl.zeros([32, 8, RUNS], gl.int32, LAYOUT), 2)
    first_two, third = gl.split(moved.permute((2, 0, 1)).reshape([RUNS, CHANNELS, 2, 2]))
    first, second = gl.split(first_two)
    third = gl.split(third)[0]
    return _as_row(first), _as_row(second), _as_row(third)


@gluon.jit
def _as_row(block: Block) -> Block:
    return gl.convert_layout(block, ROW, assert_trivial=True)


@gluon.jit
def _indices(segment: Segment) -> tuple[Block, Block]:
    """The head's channels (1, 64), and the runs (4, 1)."""
    channels = segment.h * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, ROW))
    return channels[None, :], gl.arange(0, RUNS, gl.SliceLayout(1, ROW))[:, None]


@gluon.jit
def _destination(conv: Arguments, segment: Segment, t: Int, wanted: Int) -> tuple[Block, Block]:
    """Where each run's first row goes, and how many rows may be stored from there on."""
    channels, runs = _indices(segment)
    t += runs * RUN
    at = (segment.b.to(gl.int64) * conv.T + t) * conv.STRIDE + channels
    return conv.Out + at, gl.where(wanted, conv.T - t, 0)


@gluon.jit
def _fetch_context(conv: Arguments, segment: Segment, t: Int) -> tl.tuple:
    """The three inputs before each run, then any document numbers. They take a turn to arrive."""
    channels, runs = _indices(segment)
    first = t + runs * RUN
    Inputs = conv.Inputs + (segment.b.to(gl.int64) * conv.T + first) * conv.STRIDE + channels
    context = ()  # type: tuple[Block, ...]
    for age in gl.static_range(1, 4):
        exists = (first >= age) & (first - age < conv.T)
        context += (gl.load(Inputs - age * conv.STRIDE, exists, 0.0),)
    if conv.SeqIdx is not None:
        LANES: tl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
        lanes = gl.arange(0, 32, gl.SliceLayout(0, LANES))[None, :]
        token = gl.convert_layout(first, LANES, assert_trivial=True) - 2 + lanes
        context += (continues(conv.SeqIdx, segment.b.to(gl.int64), token, conv.T),)
    return context


@gluon.jit
def _read_context(conv: Arguments, context: tl.tuple) -> tuple[Window, Block]:
    """The window before each run. Bit i of the number says if its token i continues a document."""
    if conv.SeqIdx is None:
        continuing = gl.full([RUNS, 1], -1, gl.int32, ROW)
    else:
        lanes = gl.arange(0, 32, gl.SliceLayout(0, context[3].type.layout))[None, :]
        bits = gl.reduce_or(context[3].to(gl.int32) << lanes, 1)
        continuing = gl.convert_layout(bits, gl.SliceLayout(1, ROW), assert_trivial=True)[:, None]
    x0, x1, x2 = widen(context[0]), widen(context[1]), widen(context[2])
    sees1, sees2 = continuing & 2 != 0, continuing & 3 == 3
    return Window(x0, x1, x2, x2, sees1, sees2, sees2), continuing >> 2


@gluon.jit
def _rows(whole: Shared) -> tl.tuple:
    """Row i of every run, for each i. A thread loads what it needs, so the rest is renaming."""
    runs = whole.load(TILE).reshape([RUNS, RUN, CHANNELS]).permute((0, 2, 1))
    parts = (runs.reshape([RUNS, CHANNELS, 2, 2, 2, 2]),)  # type: tuple[Any, ...]
    for _ in gl.static_range(4):
        evens, odds = (), ()  # type: tuple[Any, ...], tuple[Any, ...]
        for i in gl.static_range(len(parts)):
            even, odd = gl.split(parts[i])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    rows = ()  # type: tuple[Block, ...]
    for i in gl.static_range(RUN):
        rows += (_as_row(parts[i]),)
    return rows


@gluon.jit
def _from_rows(parts: tl.tuple) -> Block:
    for _ in gl.static_range(4):
        joined = ()  # type: tuple[Any, ...]
        for i in gl.static_range(len(parts) // 2):
            joined += (gl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    runs = parts[0].reshape([RUNS, CHANNELS, RUN]).permute((0, 2, 1))
    return gl.convert_layout(runs.reshape([RUNS * RUN, CHANNELS]), TILE, assert_trivial=True)
