"""A Mamba-2 layer with any of the changes in `model.ablation`."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.config.ablation import HEAD_PATTERNS
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.activation import swiglu
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.norm import gated_norm
from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.model import init
from mamba2_megatron.model.ablation.feature_maps import FeatureMap
from mamba2_megatron.model.projection import Projection
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.param_spec import Role

SMALLEST_DENOMINATOR = 1e-6


class AblatedMixer(nn.Module):
    """(b, T, d) -> (b, T, d). A weight that `Mamba2` has too has its name and initial values."""

    def __init__(self, config: ModelConfig, recompute: bool = False) -> None:
        super().__init__()
        self.config, self.recompute = config, recompute
        d, inner, H = config.d_model, config.d_inner, config.mamba_heads
        self.shapes = input_shapes(config)
        first, convolved, second = projected_rows(config)
        self.widths = [inner, sum(convolved.values()), H]
        self.features = FeatureMap(config.ablation, config.d_state, config.norm_eps)

        projections = init.input_projection(first, d)
        projections += init.stacked(
            "x_proj.weight", second, (first["x"],), init.by_fan_in(first["x"]), Role.LINEAR
        )
        self.param_specs = [
            *(replace(part, may_pad=True) for part in projections),
            *init.convolution(convolved, config.d_conv, shared=()),
            *(part.under("features") for part in self.features.param_specs),
            *init.recurrence(H),
            *([init.norm_scale("norm.weight", inner)] if config.ablation.norm else []),
            init.output_projection(d, inner, len(config.pattern)),
        ]

        channels = self.widths[1]
        self.in_proj = Projection(d, sum(first.values()))
        self.conv1d = nn.Conv1d(channels, channels, config.d_conv, groups=channels)
        self.x_proj = Projection(channels, sum(second.values())) if second else None
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(H)) for _ in range(3))
        self.norm = nn.RMSNorm(inner, config.norm_eps) if config.ablation.norm else None
        self.out_proj = Projection(inner, d)

    def forward(self, u: Tensor, *, span: Span) -> Tensor:
        mix = self.mix
        if self.recompute:
            mix = partial(checkpoint, mix, use_reentrant=False, preserve_rng_state=False)
        return self.out_proj(mix(self.in_proj(u), span))

    def mix(self, projected: Tensor, span: Span) -> Tensor:
        """Everything between the input and the output projection."""
        config, T = self.config, projected.shape[1]
        rank, ranks = (0, 1) if span.group is None else (span.group.rank(), span.group.size())
        config.ablation.check_length(ranks * T)

        z, x, B, C, dt = self._inputs(projected, span)
        B, C = self.features(B, C, start=rank * T)
        # ssd takes an x for each head, and as many copies of B as of C.
        groups = max(B.shape[2], C.shape[2])
        x, B, C = _repeated(x, config.mamba_heads), _repeated(B, groups), _repeated(C, groups)
        y = self._scan(x, dt, B, C, span).flatten(2)
        if self.norm is None:
            return swiglu(y, z)
        return gated_norm(y, z, self.norm.weight, groups=config.n_groups, eps=config.norm_eps)

    def _inputs(self, projected: Tensor, span: Span) -> tuple[Tensor, ...]:
        """z, x, B, C and dt. Only x has had its activation."""
        convolve = partial(span.convolve, weight=self.conv1d.weight[:, 0], bias=self.conv1d.bias)
        z_shape, convolved_shape, dt_shape = ((width,) for width in self.widths)
        x_shape, B_shape, C_shape = self.shapes.values()
        if self.x_proj is None:
            z, xBC, dt = split_columns(projected, [z_shape, convolved_shape, dt_shape])
            x, B, C = split_columns(convolve(xBC, silu=False), [x_shape, B_shape, C_shape])
            return z, F.silu(x), B, C, dt
        z, x = split_columns(projected, [z_shape, convolved_shape])
        x = convolve(x, silu=True)
        B, C, dt = split_columns(self.x_proj(x), [B_shape, C_shape, dt_shape])
        return z, x.unflatten(2, x_shape), B, C, dt

    def _scan(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, span: Span) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        scan = partial(
            ssd,
            dt=dt,
            A=-self.A_log.to(wide).exp(),
            B=B,
            C=C,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            seq_idx=span.seq_idx,
            relay=span.relay,
        )
        if not self.config.ablation.denominator:
            return scan(x, D=self.D)
        # A column of ones comes out as the sum of each token's attention weights.
        y, total = scan(F.pad(x, (0, 1), value=1)).to(wide).split([x.shape[3], 1], dim=3)
        total = total + torch.full_like(total, SMALLEST_DENOMINATOR).copysign(total.detach())
        return (y / total + self.D[:, None] * x).to(x.dtype)


def _repeated(t: Tensor, copies: int) -> Tensor:
    return t if t.shape[2] == copies else t.repeat_interleave(copies // t.shape[2], dim=2)


def input_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """How many copies a token has of x, B and C, and how wide each is."""
    own, K = HEAD_PATTERNS[config.ablation.heads], config.ablation.key_width(config.d_state)
    widths = {"x": config.head_dim, "B": K, "C": K}
    return {
        name: (config.mamba_heads if name in own else config.n_groups, width)
        for name, width in widths.items()
    }


def projected_rows(config: ModelConfig) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """The parts of the input projection, of the convolution, and of the projection from x."""
    x, B, C = (copies * width for copies, width in input_shapes(config).values())
    z, dt = config.d_inner, config.mamba_heads
    if config.ablation.sequential:
        return dict(z=z, x=x), dict(x=x), dict(B=B, C=C, dt=dt)
    return dict(z=z, x=x, B=B, C=C, dt=dt), dict(x=x, B=B, C=C), {}


def ablated_multiply_adds(config: ModelConfig) -> int:
    """For one token, in the projections and the recurrence."""
    first, _, second = projected_rows(config)
    projections = config.d_model * (sum(first.values()) + config.d_inner)
    projections += first["x"] * sum(second.values())
    return projections + 2 * config.d_inner * config.ablation.state_size(config.d_state)
