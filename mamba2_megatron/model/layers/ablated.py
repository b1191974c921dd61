"""A Mamba-2 layer with any of the changes in `model.ablation`."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.config.ablation import HEAD_PATTERNS, AblationConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.activation import swiglu
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.norm import gated_norm
from mamba2_megatron.model import init
from mamba2_megatron.model.feature_maps import FeatureMap
from mamba2_megatron.model.kind import Supports
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind, SsdKind
from mamba2_megatron.model.layers.mamba2_observed import OBSERVED, observe_ssd
from mamba2_megatron.model.mixer import Mixer, unwrapped
from mamba2_megatron.model.past import Past
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear

SMALLEST_DENOMINATOR = 1e-6


class AblatedMixer(Mixer):
    """(b, T, d) -> (b, T, d). A weight that `Mamba2` has too has its name and initial values."""

    observed = OBSERVED

    def __init__(self, config: ModelConfig, compute: ComputeConfig = PLAIN) -> None:
        super().__init__()
        self.config = config
        self.recompute = compute.recompute == "selective"
        d, inner, H = config.d_model, config.d_inner, config.ssd_heads
        self.shapes = input_shapes(config)
        first, convolved, second = projected_rows(config)
        channels = sum(convolved.values())
        self.widths = [inner, channels, H]
        self.features = FeatureMap(config.ablation, config.d_state, config.norm_eps)

        in_proj = init.input_projection(first, d, scalar_outputs=["dt"])
        in_proj = [replace(part, may_pad=True) for part in in_proj]
        x_proj = init.linear("x_proj.weight", second, first["x"], scalar_outputs=["dt"])
        x_proj = [replace(part, may_pad=True) for part in x_proj]
        out_proj = init.output_projection(d, inner, len(config.pattern))
        self.param_specs = [
            *in_proj,
            *x_proj,
            *init.convolution(convolved, config.d_conv, shared=()),
            *(part.under("features") for part in self.features.param_specs),
            *init.recurrence(H),
            *([init.norm_scale("norm.weight", inner)] if config.ablation.norm else []),
            *out_proj,
        ]

        self.in_proj = ColumnParallelLinear(in_proj, compute)
        self.conv1d = nn.Conv1d(channels, channels, config.d_conv, groups=channels)
        self.x_proj = ColumnParallelLinear(x_proj, compute) if x_proj else None
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(H)) for _ in range(3))
        self.norm = nn.RMSNorm(inner, config.norm_eps) if config.ablation.norm else None
        self.out_proj = RowParallelLinear(out_proj, compute)

    def forward(self, u: Tensor, context: SequenceContext) -> Tensor:
        mix = self.mix
        if self.recompute:
            mix = partial(checkpoint, mix, use_reentrant=False, preserve_rng_state=False)
        return self.out_proj(mix(self.in_proj(u), context))

    def mix(self, projected: Tensor, context: SequenceContext) -> Tensor:
        """Everything between `in_proj` and `out_proj`."""
        config = self.config
        T = projected.shape[1]
        config.ablation.check_length(context.cp.size * T)

        z, x, B, C, dt = self._inputs(projected, context)
        B, C = self.features(B, C, start=context.cp.rank * T)
        # ssd takes an x for each head, and as many copies of B as of C.
        groups = max(B.shape[2], C.shape[2])
        x, B, C = _repeated(x, config.ssd_heads), _repeated(B, groups), _repeated(C, groups)
        y = self._scan(x, dt, B, C, context).flatten(2)
        if self.norm is None:
            return swiglu(y, z)
        norm = unwrapped("norm", self.norm, nn.RMSNorm)
        return gated_norm(y, z, norm.weight, groups=config.n_groups, eps=config.norm_eps)

    def _inputs(self, projected: Tensor, context: SequenceContext) -> tuple[Tensor, ...]:
        """z, x, B, C and dt. Only x has had its activation."""
        conv = unwrapped("conv1d", self.conv1d, nn.Conv1d)
        convolve = partial(context.convolve, weight=conv.weight[:, 0], bias=conv.bias)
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

    def _scan(
        self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, context: SequenceContext
    ) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        past: Past = context
        if context.observer:
            past = observe_ssd(dt, self.dt_bias, x.shape[3], B.shape[3], context)
        A = -self.A_log.to(wide).exp()
        scan = partial(past.scan, dt=dt, A=A, B=B, C=C, dt_bias=self.dt_bias, dt_softplus=True)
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
        name: (config.ssd_heads if name in own else config.n_groups, width)
        for name, width in widths.items()
    }


def projected_rows(config: ModelConfig) -> tuple[dict[str, int], dict[str, int], dict[str, int]]:
    """The parts of the input projection, of the convolution, and of the projection from x."""
    x, B, C = (copies * width for copies, width in input_shapes(config).values())
    z, dt = config.d_inner, config.ssd_heads
    if config.ablation.sequential:
        return dict(z=z, x=x), dict(x=x), dict(B=B, C=C, dt=dt)
    return dict(z=z, x=x, B=B, C=C, dt=dt), dict(x=x, B=B, C=C), {}


class AblatedKind(SsdKind):
    supports = Supports(context_parallel=True, packed_documents=True, cuda_graphs=True, zero=True)

    @classmethod
    def applies(cls, config: ModelConfig) -> bool:
        return not Mamba2Kind.applies(config)

    def build(self, index: int, compute: ComputeConfig) -> AblatedMixer:
        return AblatedMixer(self.config, compute)

    def multiply_adds(self, seq_len: int) -> int:
        config = self.config
        first, _, second = projected_rows(config)
        projections = config.d_model * (sum(first.values()) + config.d_inner)
        projections += first["x"] * sum(second.values())
        return projections + 2 * config.d_inner * config.ablation.state_size(config.d_state)

    def check(self) -> None:
        super().check()
        self.config.ablation.check(self.config.d_state)

    def check_length(self, seq_len: int) -> None:
        self.config.ablation.check_length(seq_len)

    @property
    def description(self) -> str:
        return "model.ablation settings"

    def variations(self) -> list[str]:
        usual, ours = vars(AblationConfig()), vars(self.config.ablation)
        return [f"{key}={value}" for key, value in ours.items() if value != usual[key]]
