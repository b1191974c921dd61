"""`causal_conv`: a short causal convolution of each channel, with its activation."""

from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.conv import reference

MOST_TAPS = 4  # in Triton


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    history: Tensor | None = None,
    seq_idx: Tensor | None = None,
    silu: bool = True,
    backend: Backend | None = None,
) -> Tensor:
    """Return (b, T, D) in x's dtype.

    Args:
        x: (b, T, D).
        weight: (D, W). The last tap multiplies the current token.
        history: (b, W - 1, D), the inputs before the first token; zeros by default.
        seq_idx: (b, T) document numbers. No tap crosses a change of number. All of `history`
            belongs to document 0, so the caller zeroes any older part of it.
    """
    (b, T, D), W = x.shape, weight.shape[-1]
    check_shapes(
        "causal_conv",
        weight=(weight, (D, W)),
        bias=(bias, (D,)),
        history=(history, (b, W - 1, D)),
        seq_idx=(seq_idx, (b, T)),
    )
    if use_triton("causal_conv", backend, x):
        from mamba2_megatron.kernels.conv.autograd import CausalConv

        return CausalConv.apply(x, weight, bias, history, seq_idx, silu)
    return reference.causal_conv(x, weight, bias, history, seq_idx, silu)
