"""The causal convolution in Triton.

A program walks a run of tokens for a block of channels, and keeps the last three inputs in
registers, so each value is read once.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer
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
from mamba2_megatron.kernels.launch import (
    FULL_GRID,
    Launch,
    Launches,
    Scratch,
    ceil_div,
    launcher,
    power_of_two,
)
from mamba2_megatron.kernels.primitives import only_if, sigmoid
from mamba2_megatron.kernels.sums import sum_shares

BLOCK_CHANNELS, WARPS = 256, 2
# Four tokens a turn. Triton would not pipeline fewer, as such a loop hands inputs on untouched.
UNROLL, STAGES = tl.constexpr(4), tl.constexpr(4)


def _run_length(x: Tensor, longest: int) -> int:
    """Tokens for one program: many, to spread its start-up, unless that would idle the card."""
    b, T, D = x.shape
    runs = max(1, 3 * FULL_GRID // (b * ceil_div(D, BLOCK_CHANNELS)))  # all resident at once
    return max(16, min(longest, power_of_two(ceil_div(T, runs))))


def _by_rows(t: Tensor) -> tuple[Tensor, int, int]:
    """`t` (b, T, D) or a copy, its batch stride in rows, and its row stride."""
    batch_stride, row_stride, channel_stride = t.stride()
    if channel_stride != 1 or row_stride < t.shape[2] or batch_stride % row_stride:
        return t.new_empty(t.shape).copy_(t), t.shape[1], t.shape[2]
    return t, batch_stride // row_stride, row_stride


@launcher("y")
def conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    y: Tensor,
    silu: bool,
) -> Launches:
    (b, T, D), run, (x, x_rows, x_stride) = x.shape, _run_length(x, 32), _by_rows(x)
    yield Launch(
        _forward, b * ceil_div(T, run) * ceil_div(D, BLOCK_CHANNELS),
        x, weight, bias, history, seq_idx, y, T, run, x_rows,
        x_stride, y.stride(1), D, weight.shape[-1], silu, BLOCK_CHANNELS, num_warps=WARPS,
    )  # fmt: skip


@launcher("dx", "d_history", "d_weight", "d_bias")
def conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    dy: Tensor,
    dx: Tensor,
    d_history: Tensor | None,
    d_weight: Tensor,
    d_bias: Tensor | None,
    silu: bool,
) -> Launches:
    (b, T, D), run = x.shape, _run_length(x, 128)
    d_taps = yield Scratch(b * ceil_div(T, run), weight.numel() + D)  # each run's share
    (x, x_rows, x_stride), (dy, dy_rows, dy_stride) = _by_rows(x), _by_rows(dy)
    yield Launch(
        _backward, len(d_taps) * ceil_div(D, BLOCK_CHANNELS),
        x, weight, bias, history, seq_idx, dy, dx, d_history, d_taps, T, run, x_rows, dy_rows,
        x_stride, dy_stride, dx.stride(1), D, weight.shape[-1], silu, BLOCK_CHANNELS,
        num_warps=WARPS,
    )  # fmt: skip
    yield sum_shares(d_taps, d_weight, d_bias)


@triton.jit
def _locate(T: Int, run: Int, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Block, ...]:
    """This program's run among all, its batch row, its tokens and its channels."""
    index, block = tl.program_id(0) // tl.cdiv(D, BLOCK), tl.program_id(0) % tl.cdiv(D, BLOCK)
    b, start = index // tl.cdiv(T, run), index % tl.cdiv(T, run) * run
    channels = block * BLOCK + tl.arange(0, BLOCK)
    return index.to(tl.int64), b.to(tl.int64), start, tl.minimum(start + run, T), channels


@triton.jit
def _earlier(
    X: Pointer, History: Pointer, b: Int, t: Int, d: Block, STRIDE: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr,
) -> Block:  # fmt: skip
    """The input at a time that may be negative."""
    x = tl.load(X + t.to(tl.int64) * STRIDE, only_if(t >= 0, d < D), 0.0).to(tl.float32)
    if History is not None:
        known = only_if((t < 0) & (t > -W), d < D)
        x += tl.load(History + (b * (W - 1) + W - 1 + t) * D + d, known, 0.0).to(tl.float32)
    return x


@triton.jit
def _window_before(
    X: Pointer, History: Pointer, SeqIdx: Pointer, b: Int, start: Int, T: Int, d: Block,
    STRIDE: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
) -> Window:  # fmt: skip
    """As much of the last token's window as the run from `start` needs."""
    x0 = _earlier(X, History, b, start - 1, d, STRIDE, D, W)
    x1 = _earlier(X, History, b, start - 2, d, STRIDE, D, W)
    x2 = _earlier(X, History, b, start - 3, d, STRIDE, D, W)
    sees1 = continues(SeqIdx, b, start - 1, T)
    sees2 = sees1 & continues(SeqIdx, b, start - 2, T)
    return Window(x0, x1, x2, x2, sees1, sees2, sees2)


@triton.jit(do_not_specialize=["T", "run", "x_rows"], do_not_specialize_on_alignment=["SeqIdx"])
def _forward(
    X: Pointer, Weight: Pointer, Bias: Pointer, History: Pointer, SeqIdx: Pointer, Y: Pointer,
    T: Int, run: Int, x_rows: Int, X_STRIDE: tl.constexpr, Y_STRIDE: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _, b, start, end, d = _locate(T, run, D, BLOCK)
    X += b * x_rows * X_STRIDE + d
    taps = load_filter(Weight, Bias, d, d < D, W)
    window = _window_before(X, History, SeqIdx, b, start, T, d, X_STRIDE, D, W)

    for t in tl.range(start, end, num_stages=STAGES, loop_unroll_factor=UNROLL):
        x0 = tl.load(X + tl.cast(t, tl.int64) * X_STRIDE, d < D).to(tl.float32)
        window = slide(window, x0, continues(SeqIdx, b, t, T))
        y = convolve(taps, window)
        if SILU:
            y *= sigmoid(y)
        tl.store(Y + (b * T + t) * Y_STRIDE + d, y, d < D)


@triton.jit(
    do_not_specialize=["T", "run", "x_rows", "dy_rows"], do_not_specialize_on_alignment=["SeqIdx"]
)
def _backward(
    X: Pointer, Weight: Pointer, Bias: Pointer, History: Pointer, SeqIdx: Pointer, Dy: Pointer,
    Dx: Pointer, DHistory: Pointer, DTaps: Pointer, T: Int, run: Int, x_rows: Int, dy_rows: Int,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, DX_STRIDE: tl.constexpr, D: tl.constexpr,
    W: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, b, start, end, d = _locate(T, run, D, BLOCK)
    X += b * x_rows * X_STRIDE + d
    Dy += b * dy_rows * DY_STRIDE + d
    taps = load_filter(Weight, Bias, d, d < D, W)
    window = _window_before(X, History, SeqIdx, b, start, T, d, X_STRIDE, D, W)
    zero = tl.zeros((BLOCK,), tl.float32)
    pending = zero, zero, zero
    shares = zero, zero, zero, zero, zero

    # An input's gradient is whole three tokens later, so the walk runs on into the next run.
    for t in tl.range(start, end + UNROLL, num_stages=STAGES, loop_unroll_factor=UNROLL):
        exists = only_if(t < T, d < D)
        x0 = tl.load(X + tl.cast(t, tl.int64) * X_STRIDE, exists, 0.0).to(tl.float32)
        g = tl.load(Dy + tl.cast(t, tl.int64) * DY_STRIDE, exists, 0.0).to(tl.float32)
        window = slide(window, x0, continues(SeqIdx, b, t, T))
        if SILU:
            y = convolve(taps, window)
            g *= silu_slope(y, sigmoid(y))

        whole, pending = spread(pending, g, taps, window)
        own = (t - 3 >= start) & (t - 3 < end)
        tl.store(Dx + (b * T + t - 3) * DX_STRIDE + d, whole, only_if(own, d < D))
        if History is not None:
            known = only_if((t < 3) & (t - 3 > -W), d < D)
            tl.store(DHistory + (b * (W - 1) + W - 1 + t - 3) * D + d, whole, known)

        shares = add_shares(shares, tl.where(t < end, g, 0.0), window)

    store_shares(DTaps + index * (D * W + D), shares, d, d < D, D, W)
