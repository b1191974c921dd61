"""The causal convolution in Triton.

A program walks a run of tokens for a block of channels, and keeps the last three inputs in
registers, so each value is read once. A narrower convolution has zeros for its oldest taps.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.launch import FULL_GRID, ceil_div, launcher

TAPS = 4
TUNE = dict(block=256, warps=2, stages=6, run=64, bblock=256, bwarps=2, bstages=6, brun=128)


def run_length(x: Tensor, longest: int) -> int:
    """Tokens for one program: long to spread its start-up, but short enough to fill the card."""
    return max(16, min(longest, x.numel() // (256 * 8 * FULL_GRID)))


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
) -> None:
    (b, T, D), run, (x, x_rows, x_stride) = x.shape, run_length(x, TUNE["run"]), _by_rows(x)
    _forward[(b * ceil_div(T, run) * ceil_div(D, TUNE["block"]),)](
        x, weight, bias, history, seq_idx, y, T, run, x_rows,
        x_stride, D, weight.shape[1], silu, TUNE["block"], TUNE["stages"], num_warps=TUNE["warps"],
    )  # fmt: skip


@launcher("dx", "d_history", "d_taps")
def conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    dy: Tensor,
    dx: Tensor,
    d_history: Tensor | None,
    d_taps: Tensor,
    run: int,
    silu: bool,
) -> None:
    """`d_taps` (runs, 5, D) gets each run's share of the gradients of the four taps and the bias."""
    _, T, D = x.shape
    (x, x_rows, x_stride), (dy, dy_rows, dy_stride) = _by_rows(x), _by_rows(dy)
    _backward[(len(d_taps) * ceil_div(D, TUNE["bblock"]),)](
        x, weight, bias, history, seq_idx, dy, dx, d_history, d_taps, T, run, x_rows, dy_rows,
        x_stride, dy_stride, D, weight.shape[1], silu, TUNE["bblock"], TUNE["bstages"], num_warps=TUNE["bwarps"],
    )  # fmt: skip


@triton.jit
def _locate(T, run, D: tl.constexpr, BLOCK: tl.constexpr):
    """This program's run among all, its batch row, its tokens and its channels."""
    index, block = tl.program_id(0) // tl.cdiv(D, BLOCK), tl.program_id(0) % tl.cdiv(D, BLOCK)
    b, start = index // tl.cdiv(T, run), index % tl.cdiv(T, run) * run
    channels = block * BLOCK + tl.arange(0, BLOCK)
    return index.to(tl.int64), b.to(tl.int64), start, tl.minimum(start + run, T), channels


@triton.jit
def _filter(Weight, Bias, d, D: tl.constexpr, W: tl.constexpr):
    """The taps for the token itself and the three before it, and the bias."""
    own = Weight + d * W + W - 1
    w0 = tl.load(own, d < D, 0.0).to(tl.float32)
    w1 = tl.load(own - 1, (d < D) & (W > 1), 0.0).to(tl.float32)
    w2 = tl.load(own - 2, (d < D) & (W > 2), 0.0).to(tl.float32)
    w3 = tl.load(own - 3, (d < D) & (W > 3), 0.0).to(tl.float32)
    bias = 0.0 if Bias is None else tl.load(Bias + d, d < D, 0.0).to(tl.float32)
    return w0, w1, w2, w3, bias


@triton.jit
def _earlier(X, History, b, t, d, STRIDE: tl.constexpr, D: tl.constexpr, W: tl.constexpr):
    """The input at a time that may be negative."""
    x = tl.load(X + t.to(tl.int64) * STRIDE, (d < D) & (t >= 0), 0.0).to(tl.float32)
    if History is not None:
        known = (d < D) & (t < 0) & (t > -W)
        x += tl.load(History + (b * (W - 1) + W - 1 + t) * D + d, known, 0.0).to(tl.float32)
    return x


@triton.jit
def _continues(SeqIdx, b, t, T):
    """Whether token t is in the document of the token before it."""
    if SeqIdx is None:
        continues = tl.full((), True, tl.int1)
    else:
        here = tl.load(SeqIdx + b * T + t, (t >= 0) & (t < T), 0)
        continues = here == tl.load(SeqIdx + b * T + t - 1, (t > 0) & (t < T), 0)
    return continues


@triton.jit(do_not_specialize=["T", "run", "x_rows"], do_not_specialize_on_alignment=["SeqIdx"])
def _forward(
    X, Weight, Bias, History, SeqIdx, Y, T, run, x_rows,
    X_STRIDE: tl.constexpr, D: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    _, b, start, end, d = _locate(T, run, D, BLOCK)
    X += b * x_rows * X_STRIDE + d
    w0, w1, w2, w3, bias = _filter(Weight, Bias, d, D, W)
    x1 = _earlier(X, History, b, start - 1, d, X_STRIDE, D, W)
    x2 = _earlier(X, History, b, start - 2, d, X_STRIDE, D, W)
    x3 = _earlier(X, History, b, start - 3, d, X_STRIDE, D, W)
    sees1 = _continues(SeqIdx, b, start - 1, T)  # whether the last token saw 1 back, and 2
    sees2 = sees1 & _continues(SeqIdx, b, start - 2, T)

    for t in tl.range(start, end, num_stages=STAGES):
        x0 = tl.load(X + tl.cast(t, tl.int64) * X_STRIDE, d < D).to(tl.float32)
        if SeqIdx is not None:
            same = _continues(SeqIdx, b, t, T)
            sees1, sees2, sees3 = same, same & sees1, same & sees2
            x1, x2, x3 = tl.where(sees1, x1, 0.0), tl.where(sees2, x2, 0.0), tl.where(sees3, x3, 0.0)
        y = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(Y + (b * T + t) * D + d, y, d < D)
        x1, x2, x3 = x0, x1, x2


@triton.jit(
    do_not_specialize=["T", "run", "x_rows", "dy_rows"], do_not_specialize_on_alignment=["SeqIdx"]
)
def _backward(
    X, Weight, Bias, History, SeqIdx, Dy, Dx, DHistory, DTaps, T, run, x_rows, dy_rows,
    X_STRIDE: tl.constexpr, DY_STRIDE: tl.constexpr, D: tl.constexpr, W: tl.constexpr,
    SILU: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    index, b, start, end, d = _locate(T, run, D, BLOCK)
    X += b * x_rows * X_STRIDE + d
    Dy += b * dy_rows * DY_STRIDE + d
    w0, w1, w2, w3, bias = _filter(Weight, Bias, d, D, W)
    x1 = _earlier(X, History, b, start - 1, d, X_STRIDE, D, W)
    x2 = _earlier(X, History, b, start - 2, d, X_STRIDE, D, W)
    x3 = _earlier(X, History, b, start - 3, d, X_STRIDE, D, W)
    sees1 = _continues(SeqIdx, b, start - 1, T)
    sees2 = sees1 & _continues(SeqIdx, b, start - 2, T)
    zero = tl.zeros((BLOCK,), tl.float32)
    dx1, dx2, dx3 = zero, zero, zero  # of the last three inputs, so far
    dw0, dw1, dw2, dw3, d_bias = zero, zero, zero, zero, zero

    # An input's gradient is whole three tokens later, so the walk runs on into the next run.
    for t in tl.range(start, end + 3, num_stages=STAGES):
        exists = (d < D) & (t < T)
        x0 = tl.load(X + tl.cast(t, tl.int64) * X_STRIDE, exists, 0.0).to(tl.float32)
        g = tl.load(Dy + tl.cast(t, tl.int64) * DY_STRIDE, exists, 0.0).to(tl.float32)
        same = _continues(SeqIdx, b, t, T)
        sees1, sees2, sees3 = same, same & sees1, same & sees2
        x1, x2, x3 = tl.where(sees1, x1, 0.0), tl.where(sees2, x2, 0.0), tl.where(sees3, x3, 0.0)
        if SILU:
            y = bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            s = tl.sigmoid(y)
            g *= s * (1 + y * (1 - s))

        whole = dx3 + w3 * tl.where(sees3, g, 0.0)
        dx3 = dx2 + w2 * tl.where(sees2, g, 0.0)
        dx2 = dx1 + w1 * tl.where(sees1, g, 0.0)
        dx1 = w0 * g
        tl.store(Dx + (b * T + t - 3) * D + d, whole, (d < D) & (t - 3 >= start))
        if History is not None:
            known = (d < D) & (t < 3) & (t - 3 > -W)
            tl.store(DHistory + (b * (W - 1) + W - 1 + t - 3) * D + d, whole, known)

        g = tl.where(t < end, g, 0.0)
        dw0, dw1, dw2, dw3 = dw0 + g * x0, dw1 + g * x1, dw2 + g * x2, dw3 + g * x3
        d_bias += g
        x1, x2, x3 = x0, x1, x2

    shares = (dw3, dw2, dw1, dw0, d_bias)
    for k in tl.static_range(5):
        tl.store(DTaps + (index * 5 + k) * D + d, shares[k], d < D)
