"""Everything between a Mamba-2 layer's two projections, for whichever module holds the weights."""

import math
from typing import NamedTuple

from torch import Tensor

from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.decode import mamba_step, normalise, normed_projection
from mamba2_megatron.kernels.decode.state import MambaState, MambaWeights
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.mixer import can_fuse, fused_mix, gains_by_delay
from mamba2_megatron.kernels.norm import gate_and_sum_squares, gated_norm
from mamba2_megatron.kernels.widths import MambaWidths
from mamba2_megatron.model.past import Past
from mamba2_megatron.model.sequence import SequenceContext

NO_LIMIT = 0.0, math.inf


class MixWeights(NamedTuple):
    """This rank's H heads of P channels, and G groups of N state columns."""

    widths: MambaWidths
    taps: Tensor  # (H P + 2 G N, 1, W), for x, B and C
    conv_bias: Tensor | None  # (H P + 2 G N,)
    dt_bias: Tensor  # (H,)
    A_log: Tensor  # (H,)
    D: Tensor  # (H,)
    norm: Tensor  # (H P,)
    norm_eps: float = 1e-5
    dt_limit: tuple[float, float] = NO_LIMIT

    @property
    def suit_mix_token(self) -> bool:
        return self.conv_bias is not None and tuple(self.dt_limit) == NO_LIMIT


def mix(
    projected: Tensor,
    weights: MixWeights,
    past: Past,
    *,
    shares_group: bool = False,
    may_delay: bool = False,
    recompute: bool = False,
    caster: Caster | None = None,
    gradient_caster: Caster | None = None,
) -> tuple[Tensor, Tensor | None]:
    """(b, T, z x B C dt) -> (b, T, H P).

    A group that ranks share leaves the norm's division undone, and returns its sum of squares too.
    With `may_delay`, any other may leave it undone, and return the scale that is still to come.
    """
    widths = weights.widths
    # The fused op starts from nothing, and shows no state.
    if (
        isinstance(past, SequenceContext)
        and past.relay is None
        and can_fuse(projected, weights.taps, widths)
    ):
        return fused_mix(
            projected,
            weights.taps,
            weights.conv_bias,
            weights.dt_bias,
            weights.A_log,
            weights.D,
            weights.norm,
            widths=widths,
            norm_eps=None if shares_group else weights.norm_eps,
            dt_limit=weights.dt_limit,
            seq_idx=past.seq_idx,
            recompute=recompute,
            delay_division=may_delay and not shares_group and gains_by_delay(projected, widths),
            caster=caster,
            gradient_caster=gradient_caster,
        )

    H, P, G, N = widths
    z, xBC, dt = split_columns(projected, [(widths.inner,), (widths.conv_dim,), (H,)])
    xBC = past.convolve(xBC, weights.taps.squeeze(1), weights.conv_bias, silu=True)
    x, B, C = split_columns(xBC, [(H, P), (G, N), (G, N)])
    y = past.scan(
        x,
        dt,
        weights.A_log,
        B,
        C,
        A_is_log=True,
        D=weights.D,
        dt_bias=weights.dt_bias,
        dt_softplus=True,
        dt_limit=weights.dt_limit,
        recompute=recompute,
    ).flatten(-2)
    if shares_group:
        return gate_and_sum_squares(y, z, weights.norm, caster=caster)
    return gated_norm(y, z, weights.norm, groups=G, eps=weights.norm_eps, caster=caster), None


def mix_token(
    projected: Tensor,
    weights: MixWeights,
    carried: MambaState,
    step: Tensor | None,
    out_proj: Tensor | None = None,
) -> Tensor:
    """`mix` for one new token (b, z x B C dt), and then the matrix `out_proj`, if it is given."""
    assert weights.suit_mix_token and weights.conv_bias is not None
    own = MambaWeights(
        weights.taps[:, 0], weights.conv_bias, weights.dt_bias, weights.A_log, weights.D
    )
    gated = mamba_step(projected, own, carried, step)
    groups, eps = weights.widths.groups, weights.norm_eps
    if out_proj is None:
        return normalise(gated, None, weights.norm, projected.dtype, groups=groups, eps=eps)[0]
    return normed_projection(gated, None, weights.norm, out_proj, groups=groups, eps=eps)[0]
