"""`fused_mix`: a Mamba-2 layer's convolution, SSD and gated norm as one Triton op.

It computes what `causal_conv`, `ssd` and `gated_norm` do in a row, which are also its PyTorch form.
It has one autograd node in place of five, and where it can, SSD's scan does its neighbours' work.
"""

import torch
from torch import Tensor

from mamba2_megatron.kernels.backend import check_shapes, use_triton
from mamba2_megatron.kernels.conv import MOST_TAPS
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.widths import MambaWidths


def can_fuse(projected: Tensor, taps: Tensor, widths: MambaWidths) -> bool:
    """Any other sizes need padding or an error, which the separate ops see to."""
    aligned = widths.head_dim % 8 == 0 and widths.d_state % 8 == 0
    return projected.is_cuda and projected.numel() > 0 and aligned and taps.shape[-1] <= MOST_TAPS


def scan_convolves(like: Tensor, widths: MambaWidths) -> bool:
    """Whether SSD's scan does the convolution of x, for this dtype and device."""
    from mamba2_megatron.kernels.ssd.scan_conv import can_convolve

    return can_convolve(like, widths.head_dim, widths.d_state)


def gains_by_delay(like: Tensor, widths: MambaWidths) -> bool:
    """Whether `delay_division` lets the scan apply the gate too, which saves two passes."""
    return widths.groups == 1 and scan_convolves(like, widths)


def fused_mix(
    projected: Tensor,
    taps: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A_log: Tensor,
    D: Tensor,
    norm_weight: Tensor,
    *,
    widths: MambaWidths,
    norm_eps: float | None,
    dt_limit: tuple[float, float],
    seq_idx: Tensor | None = None,
    recompute: bool = False,
    delay_division: bool = False,
    caster: Caster | None = None,
    gradient_caster: Caster | None = None,
) -> tuple[Tensor, Tensor | None]:
    """(b, T, z x B C dt, then any padding) -> (b, T, H P), for sequences that start from nothing.

    `taps` is the convolution's weight, (H P + 2 G N, 1, W). Under FP8, `caster` is that of the
    result, and `gradient_caster` that of the gradient of `projected`. Only `caster` can then read
    the result, unless `recompute` says that the backward pass will cast it again.

    With one group, the norm's division can be left undone. The second result is then (b, T):

    - With no `norm_eps`, it is the sum of squares, as from `gate_and_sum_squares`.
    - With `delay_division`, it is the scale that the result still lacks. The caller must multiply
      by it, after nothing but a linear map of each token. The result's gradient stands for both.
    """
    from mamba2_megatron.kernels.mixer.autograd import Mix

    use_triton("fused_mix", "triton", projected)
    b, T, width = projected.shape
    per_head = (widths.heads,)
    check_shapes(
        "fused_mix",
        projected=(projected, (b, T, max(width, widths.projected_dim))),
        taps=(taps, (widths.conv_dim, 1, taps.shape[-1])),
        conv_bias=(conv_bias, (widths.conv_dim,)),
        dt_bias=(dt_bias, per_head),
        A_log=(A_log, per_head),
        D=(D, per_head),
        norm_weight=(norm_weight, (widths.inner,)),
        seq_idx=(seq_idx, (b, T)),
    )
    divides = norm_eps is not None and not delay_division
    if (not divides and widths.groups > 1) or (delay_division and norm_eps is None):
        raise ValueError("fused_mix: a delayed division needs one group, and its scale a norm_eps")
    settings = (
        *widths,
        None if norm_eps is None else float(norm_eps),
        float(dt_limit[0]),
        float(dt_limit[1]),
    )
    keep_states = torch.is_grad_enabled() and not recompute
    weights = taps, conv_bias, dt_bias, A_log, D.float(), norm_weight
    fp8_alone = caster is not None and divides and not recompute
    return Mix.apply(
        projected,
        *weights,
        seq_idx,
        settings,
        delay_division,
        keep_states,
        fp8_alone,
        caster,
        gradient_caster,
    )
