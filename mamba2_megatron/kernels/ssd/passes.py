"""The order of the Triton stages, forward and backward."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mamba2_megatron.kernels.launch import Launch, Launches, Scratch, ceil_div, launcher
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.chunk_grads.launch import chunk_grads
from mamba2_megatron.kernels.ssd.input_grads import input_grads
from mamba2_megatron.kernels.ssd.outputs import outputs
from mamba2_megatron.kernels.ssd.scan import scan
from mamba2_megatron.kernels.ssd.scan_conv import Convolution
from mamba2_megatron.kernels.ssd.score_grads import score_grads
from mamba2_megatron.kernels.ssd.segments import Segments, length_for_scan, length_for_sweep
from mamba2_megatron.kernels.ssd.steps import StepRule, Steps, step_grads
from mamba2_megatron.kernels.ssd.sweep import sweep
from mamba2_megatron.kernels.ssd.tiles import can_scan, tiling


def states_shape(x_shape: Sequence[int], N: int) -> tuple[int, ...]:
    """One state for each chunk: the one that a walk has as it meets that chunk."""
    b, T, H, P = x_shape
    return b * ceil_div(T, CHUNK_LENGTH), H, P, N


def all_segments(values: Tensor, N: int) -> Segments:
    (b, T, H, _), tile = values.shape, tiling(values, N)
    chunks = ceil_div(T, CHUNK_LENGTH)
    if can_scan(values, N):
        length = length_for_scan(chunks, b * H)
    else:
        length = length_for_sweep(chunks, b * H * tile.slices * tile.n_blocks)
    return Segments(0, ceil_div(chunks, length), length)


@launcher("summaries", "whole")
def ssd_summaries(
    values: Tensor,
    keys: Tensor,
    planes: Tensor,
    summaries: list[Tensor],
    whole: list[Tensor],
    reverse: bool,
) -> Launches:
    """For a relay: the summary of each segment, and that of the `whole` sequence."""
    steps, segments = Steps.within(planes, values), all_segments(values, keys.shape[3])
    walk = scan if can_scan(values, keys.shape[3]) else sweep
    each = summaries[0], summaries[1]
    yield walk(replace(segments, out=each), values, keys, steps, None, reverse=reverse)
    after_all = Segments(segments.count, 1, segments.length, known=each, out=(whole[0], whole[1]))
    yield walk(after_all, values, keys, steps, None, reverse=reverse)


def _segments(
    values: Tensor,
    keys: Tensor,
    steps: Steps,
    initial: Tensor | None,
    summaries: list[Tensor],
    last: Tensor | None,
    *,
    reverse: bool,
    conv: Convolution | None = None,
) -> Generator[Launch | Scratch, Any, Segments]:
    """Get ready to walk from `initial` to `last`. Finds the `summaries`, unless they are given."""
    (b, _, H, P), N = values.shape, keys.shape[3]
    segments = all_segments(values, N)
    known = (summaries[0], summaries[1]) if summaries else None
    if known is None and (count := segments.count - 1):
        known = (yield Scratch(count, b, H)), (yield Scratch(count, b, H, P, N))
        walk = partial(scan, conv=conv) if can_scan(values, N) else sweep
        first_pass = replace(segments, count=count, out=known)
        yield walk(first_pass, values, keys, steps, None, reverse=reverse)
    out = None if last is None else ((yield Scratch(1, b, H)), last)
    return replace(segments, initial=initial, known=known, out=out)


@launcher("states", "y", "last")
def ssd_forward(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    planes: Tensor,
    initial: Tensor | None,
    summaries: list[Tensor],
    states: Tensor | None,
    y: Tensor,
    last: Tensor | None,
    *,
    conv: Convolution | None = None,
) -> Launches:
    """`planes` come from `ssd_steps`, and `summaries`, if any, from `ssd_summaries`.

    With a `conv`, x is its result, and is filled on the way.
    """
    steps, N = Steps.within(planes, x), B.shape[3]
    segments = yield from _segments(x, B, steps, initial, summaries, last, reverse=False, conv=conv)
    if can_scan(x, N):
        yield scan(segments, x, B, steps, states, reverse=False, queries=C, D=D, out=y, conv=conv)
        return
    if states is None:
        states = yield Scratch(*states_shape(x.shape, N), dtype=x.dtype)
    yield sweep(segments, x, B, steps, states, reverse=False)
    yield outputs(x, B, C, states, steps, D, y, from_zero=initial is None)


@launcher("gradients", "d_initial")
def ssd_backward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    planes: Tensor,
    initial: Tensor | None,
    states: Tensor | None,
    dy: Tensor,
    d_last: Tensor | None,
    summaries: list[Tensor],
    gradients: list[Tensor],
    d_initial: Tensor | None,
    from_zero: bool,
    softplus: bool,
    A_is_log: bool,
    low: float,
    high: float,
    *,
    conv: Convolution | None = None,
) -> Launches:
    """`gradients` are those of the first seven arguments, with D's summed over each head.

    Without `states`, it finds them again from `initial`. The `summaries`, if any, are those of the
    reverse walk. `from_zero` says that the forward pass had no initial state. With a `conv`,
    the first gradient is that of its inputs, and must have their strides.
    """
    dx, d_dt, dA, dB, dC, dD, d_bias = gradients
    steps, N = Steps.within(planes, x), B.shape[3]
    fused = can_scan(x, N)
    if states is None:
        states = yield Scratch(*states_shape(x.shape, N), dtype=x.dtype)
        segments = yield from _segments(x, B, steps, initial, [], None, reverse=False)
        yield (scan if fused else sweep)(segments, x, B, steps, states, reverse=False)

    d_states = yield Scratch(*states.shape, dtype=x.dtype)
    segments = yield from _segments(
        dy, C, steps, d_last, summaries, d_initial, reverse=True, conv=conv
    )
    ends = {"from_zero": from_zero, "to_zero": d_last is None}
    if fused:
        yield scan(
            segments, dy, C, steps, d_states, reverse=True, queries=B, D=D, out=dx, conv=conv
        )
        inner_sums, edge_sums = yield from chunk_grads(
            x, dy, B, C, states, d_states, steps, dB, dC, **ends
        )
    else:
        yield sweep(segments, dy, C, steps, d_states, reverse=True)
        d_scores, inner_sums = yield from score_grads(x, dy, B, C, steps)
        edge_sums = yield from input_grads(
            x, dy, B, C, states, d_states, d_scores, steps, D, dx, dB, dC, **ends
        )
    parts = CHUNK_LENGTH if fused else tiling(x, N).p
    yield from step_grads(
        dt, dt_bias, A, steps, inner_sums, edge_sums, d_dt, d_bias, dA, dD, parts,
        StepRule(softplus, A_is_log, low, high),
    )  # fmt: skip
