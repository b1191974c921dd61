"""The convolution's arithmetic for one token, for any kernel that walks tokens in order.

A narrower convolution has zeros for its oldest taps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mamba2_megatron.kernels.annotations import Block, Int, Pointer
from mamba2_megatron.kernels.primitives import only_if


class Window(NamedTuple):
    """A token's input and the three before it, and whether each of those is in its document."""

    x0: Block
    x1: Block
    x2: Block
    x3: Block
    sees1: Int
    sees2: Int
    sees3: Int


@triton.jit
def load_filter(
    Weight: Pointer, Bias: Pointer, d: Block, exists: Block, W: tl.constexpr
) -> tuple[Block, ...]:
    """For channels `d`: the taps for the token itself and the three before it, and the bias."""
    own = Weight + d * W + W - 1
    w0 = tl.load(own, exists, 0.0).to(tl.float32)
    w1 = tl.load(own - 1, only_if(W > 1, exists), 0.0).to(tl.float32)
    w2 = tl.load(own - 2, only_if(W > 2, exists), 0.0).to(tl.float32)
    w3 = tl.load(own - 3, only_if(W > 3, exists), 0.0).to(tl.float32)
    bias = 0.0 if Bias is None else tl.load(Bias + d, exists, 0.0).to(tl.float32)
    return w0, w1, w2, w3, bias


@triton.jit
def continues(SeqIdx: Pointer, b: Int, t: Int, T: Int) -> Int:
    """Whether token t is in the document of the token before it."""
    if SeqIdx is None:
        same = tl.full((), True, tl.int1)
    else:
        here = tl.load(SeqIdx + b * T + t, (t >= 0) & (t < T), 0)
        same = here == tl.load(SeqIdx + b * T + t - 1, (t > 0) & (t < T), 0)
    return same


@triton.jit
def slide(last: Window, x: Block, same_document: Int) -> Window:
    """On to the next token, whose input is `x`. Inputs from another document become zero."""
    sees1, sees2, sees3 = same_document, same_document & last.sees1, same_document & last.sees2
    x1 = tl.where(sees1, last.x0, 0.0)
    x2 = tl.where(sees2, last.x1, 0.0)
    x3 = tl.where(sees3, last.x2, 0.0)
    return Window(x, x1, x2, x3, sees1, sees2, sees3)


@triton.jit
def convolve(taps: tl.tuple, window: Window) -> Block:
    w0, w1, w2, w3, bias = taps
    return bias + w0 * window.x0 + w1 * window.x1 + w2 * window.x2 + w3 * window.x3


@triton.jit
def silu_slope(y: Block, sigmoid_of_y: Block) -> Block:
    return sigmoid_of_y + (y - y * sigmoid_of_y) * sigmoid_of_y


@triton.jit
def spread(
    pending: tl.tuple, gradient: Block, taps: tl.tuple, window: Window
) -> tuple[Block, tl.tuple]:
    """Add a token's terms to the gradients of its inputs, of which the last three are `pending`.

    Returns that of the input three tokens back, which is now whole, and the new `pending`.
    """
    whole = pending[2] + taps[3] * tl.where(window.sees3, gradient, 0.0)
    dx3 = pending[1] + taps[2] * tl.where(window.sees2, gradient, 0.0)
    dx2 = pending[0] + taps[1] * tl.where(window.sees1, gradient, 0.0)
    return whole, (taps[0] * gradient, dx2, dx3)


@triton.jit
def add_shares(shares: tl.tuple, gradient: Block, window: Window) -> tuple[Block, ...]:
    """Add a token's terms to the gradients of what `load_filter` returns."""
    return (
        shares[0] + gradient * window.x0,
        shares[1] + gradient * window.x1,
        shares[2] + gradient * window.x2,
        shares[3] + gradient * window.x3,
        shares[4] + gradient,
    )


@triton.jit
def store_shares(
    Row: Pointer, shares: tl.tuple, d: Block, exists: Block, D: Int, W: tl.constexpr
) -> None:
    """A row holds the taps' gradient (D, W), and then the bias's."""
    for age in tl.static_range(W):
        tl.store(Row + d * W + W - 1 - age, shares[age], exists)
    tl.store(Row + D * W + d, shares[4], exists)
