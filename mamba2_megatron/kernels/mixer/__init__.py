"""`fused_mix`: a Mamba-2 layer's convolution, SSD and gated norm as one Triton op.

It launches the same kernels as `causal_conv`, `ssd` and `gated_norm` in a row, which are also its
PyTorch form. It saves Python's time: there is one autograd node in place of five, and no views.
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
    norm_eps: float,
    dt_limit: tuple[float, float],
    seq_idx: Tensor | None = None,
    recompute: bool = False,
    caster: Caster | None = None,
    gradient_caster: Caster | None = None,
) -> Tensor:
    """(b, T, z x B C dt, then any padding) -> (b, T, H P), for sequences that start from nothing.

    `taps` is the convolution's weight, (H P + 2 G N, 1, W). Under FP8, `caster` is that of the
    result, and `gradient_caster` that of the gradient of `projected`. Only `caster` can then read
    the result, unless `recompute` says that the backward pass will cast it again.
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
    settings = *widths, float(norm_eps), float(dt_limit[0]), float(dt_limit[1])
    keep_states = torch.is_grad_enabled() and not recompute
    weights = taps, conv_bias, dt_bias, A_log, D.float(), norm_weight
    fp8_alone = caster is not None and not recompute
    return Mix.apply(
        projected, *weights, seq_idx, settings, keep_states, fp8_alone, caster, gradient_caster
    )
