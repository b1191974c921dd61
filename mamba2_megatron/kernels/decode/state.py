"""What a Mamba-2 layer carries from token to token.

With a large batch, decoding spends most of its time moving the state. Rounding it to 16 bits would
halve that, but a slow decay such as 0.999 would then round to none. So the state stays in fp32,
and is written only at the end of each window of tokens. In between, an output is SSD's: what the
state at the window's start gives, plus the quadratic form over the window so far.
"""

from typing import NamedTuple

from torch import Tensor

WINDOW = 16


class MambaState(NamedTuple):
    """Steps count from 0. The D channels are x, B and C. A window may also be of one token."""

    state: Tensor  # (b, H, P, N) fp32, at the start of the window
    inputs: Tensor  # (b, W, D) to the convolution. A ring: step s writes row (s - 1) % W.
    window: Tensor  # (b, WINDOW, D) from the convolution. Step s writes row s % WINDOW.
    dt: Tensor  # (b, H, WINDOW) fp32 step sizes, likewise


class MambaWeights(NamedTuple):
    taps: Tensor  # (D, W)
    conv_bias: Tensor  # (D,)
    dt_bias: Tensor  # (H,)
    A_log: Tensor  # (H,)
    D: Tensor  # (H,)
