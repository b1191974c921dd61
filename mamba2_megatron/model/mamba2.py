"""The Mamba-2 layer."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.norm import divide_by_rms, gate_and_sum_squares, gated_norm
from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.model import init
from mamba2_megatron.model.projection import Projection, caster_of
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.tensor import NO_TENSOR_PARALLEL, TensorParallel


class Mamba2(nn.Module):
    """(b, T, d_model) -> (b, T, d_model). Its state dict and argument names follow mamba_ssm's.

    Args:
        residual_branches: how many layers add to the residual. The output projection starts
            smaller by its square root.
        recompute: find SSD's states again for the backward pass, and keep none.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: int = 2,
        headdim: int = 64,
        *,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = init.A_RANGE,
        dt_min: float = init.DT_MIN,
        dt_max: float = init.DT_MAX,
        dt_init_floor: float = init.DT_FLOOR,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        residual_branches: int = 1,
        recompute: bool = False,
        tp: TensorParallel = NO_TENSOR_PARALLEL,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        d_inner, heads = expand * d_model, expand * d_model // headdim
        if d_inner % headdim or heads % ngroups:
            raise ValueError(
                f"expand x d_model ({d_inner}) must be a multiple of "
                f"headdim x ngroups ({headdim} x {ngroups})"
            )
        self.d_model, self.d_inner, self.d_state, self.headdim = d_model, d_inner, d_state, headdim
        self.dt_limit, self.norm_eps, self.layer_idx = dt_limit, norm_eps, layer_idx
        self.recompute, self.tp = recompute, tp
        # With one group, every rank computes B and C, and the norm spans all the ranks.
        self.shares_group = ngroups == 1 and tp.size > 1
        self.local_groups = max(ngroups // tp.size, 1)

        shared = ("B", "C") if self.shares_group else ()
        convolved = {"x": d_inner, "B": ngroups * d_state, "C": ngroups * d_state}
        in_proj = init.input_projection({"z": d_inner, **convolved, "dt": heads}, d_model, shared)
        self.param_specs = [
            *(replace(part, may_pad=True) for part in in_proj),
            *init.convolution(convolved, d_conv, shared, conv_init),
            *init.recurrence(heads, A_init_range, dt_min, dt_max, dt_init_floor),
            init.norm_scale("norm.weight", d_inner),
            init.output_projection(d_model, d_inner, residual_branches),
        ]

        inner, *xBC_widths, H = init.local_rows(self.param_specs, "in_proj.weight", tp)
        xBC = sum(xBC_widths)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = Projection(d_model, inner + xBC + H, **factory)
        self.conv1d = nn.Conv1d(xBC, xBC, d_conv, groups=xBC, **factory)
        self.dt_bias = nn.Parameter(torch.empty(H, **factory))
        self.A_log = nn.Parameter(torch.empty(H, **factory))
        self.D = nn.Parameter(torch.empty(H, **factory))
        self.norm = nn.RMSNorm(inner, norm_eps, **factory)
        self.out_proj = Projection(inner, d_model, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.assemble(self, self.param_specs, self.tp, lambda part: part.initial(None))

    def forward(
        self, u: Tensor, *, seq_idx: Tensor | None = None, span: Span | None = None
    ) -> Tensor:
        """`seq_idx` (b, T) numbers the documents packed in each row. A `span` replaces it."""
        span = span or Span(seq_idx=seq_idx)
        y, squares = self.mix(self.in_proj(self.tp.enter(u)), span)
        if squares is None:
            return self.tp.leave(self.out_proj(y))
        # The norm's scale is one number a token, so it can wait until after the projection.
        out, squares = self.tp.leave_with(self.out_proj(y), squares)
        return divide_by_rms(out, squares, self.d_inner, self.norm_eps)

    @property
    def mix_weights(self) -> "MixWeights":
        conv, norm = self.conv1d, self.norm
        return MixWeights(conv.weight, conv.bias, self.dt_bias, self.A_log, self.D, norm.weight)

    def mix(self, projected: Tensor, span: Span) -> tuple[Tensor, Tensor | None]:
        return mix(
            projected,
            self.mix_weights,
            span,
            groups=self.local_groups,
            dt_limit=self.dt_limit,
            norm_eps=self.norm_eps,
            shares_group=self.shares_group,
            recompute=self.recompute,
            caster=caster_of(self.out_proj),
        )


class MixWeights(NamedTuple):
    """This rank's H heads of P channels, and G groups of N state columns."""

    taps: Tensor  # (H P + 2 G N, 1, W), for x, B and C
    conv_bias: Tensor | None  # (H P + 2 G N,)
    dt_bias: Tensor  # (H,)
    A_log: Tensor  # (H,)
    D: Tensor  # (H,)
    norm: Tensor  # (H P,)


def mix(
    projected: Tensor,
    weights: MixWeights,
    span: Span,
    *,
    groups: int,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    norm_eps: float = 1e-5,
    shares_group: bool = False,
    recompute: bool = False,
    caster: Caster | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Everything between the two projections: (b, T, z x B C dt) -> (b, T, H P).

    A shared group leaves the norm's division undone, and returns its sum of squares too.
    """
    inner, convolved, H = len(weights.norm), len(weights.taps), len(weights.A_log)
    z, xBC, dt = split_columns(projected, [(inner,), (convolved,), (H,)])
    xBC = span.convolve(xBC, weights.taps.squeeze(1), weights.conv_bias, silu=True)
    by_group = groups, (convolved - inner) // (2 * groups)
    x, B, C = split_columns(xBC, [(H, inner // H), by_group, by_group])
    y = ssd(
        x,
        dt,
        weights.A_log,
        B,
        C,
        A_is_log=True,
        D=weights.D,
        dt_bias=weights.dt_bias,
        dt_softplus=True,
        dt_limit=dt_limit,
        seq_idx=span.seq_idx,
        relay=span.relay,
        recompute=recompute,
    ).flatten(-2)
    if shares_group:
        return gate_and_sum_squares(y, z, weights.norm, caster=caster)
    return gated_norm(y, z, weights.norm, groups=groups, eps=norm_eps, caster=caster), None
