"""The Mamba-2 layer."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.decode import normed_projection
from mamba2_megatron.kernels.decode.state import WINDOW, MambaState
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.norm import divide_by_rms
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH, WIDEST_SCAN
from mamba2_megatron.kernels.widths import MambaWidths
from mamba2_megatron.model import init
from mamba2_megatron.model.block import AddNorm, Hidden
from mamba2_megatron.model.cost import (
    FP32,
    Collective,
    Kernels,
    LayerCost,
    LocalShape,
    Op,
    Transfer,
)
from mamba2_megatron.model.decoding import Cache, Decoding
from mamba2_megatron.model.kind import EVERYTHING, LayerKind, check_divides, check_taps
from mamba2_megatron.model.layers.mamba2_observed import OBSERVED, observe_mix
from mamba2_megatron.model.mix import NO_LIMIT, MixWeights, mix, mix_token
from mamba2_megatron.model.mixer import Mixer, MixerOutput, unwrapped
from mamba2_megatron.model.past import CachedPast, Past
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.backlog import Backlog
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.documents import PackedDocuments
from mamba2_megatron.parallel.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    input_caster_of,
    output_gradient_caster_of,
)
from mamba2_megatron.parallel.param_spec import ROW_ALIGNMENT, ParamSpec
from mamba2_megatron.parallel.tensor import TensorParallel

logger = logging.getLogger(__name__)


class Mamba2(Mixer):
    """(b, T, d_model) -> (b, T, d_model). Its state dict and argument names follow mamba_ssm's.

    Args:
        nheads: sets the inner width, in place of `expand`.
        residual_branches: how many layers add to the residual. `out_proj` starts smaller by its
            square root.
        recompute: find SSD's states again for the backward pass, and keep none.
    """

    takes_chunks = True
    observed = OBSERVED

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
        nheads: int | None = None,
        A_init_range: tuple[float, float] = init.A_RANGE,
        dt_min: float = init.DT_MIN,
        dt_max: float = init.DT_MAX,
        dt_init_floor: float = init.DT_FLOOR,
        dt_limit: tuple[float, float] = NO_LIMIT,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        residual_branches: int = 1,
        recompute: bool = False,
        compute: ComputeConfig = PLAIN,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        d_inner = expand * d_model if nheads is None else nheads * headdim
        whole = MambaWidths(d_inner // headdim, headdim, ngroups, d_state)
        if d_inner % headdim or whole.heads % ngroups:
            raise ValueError(
                f"the inner width ({d_inner}) must be a multiple of "
                f"headdim x ngroups ({headdim} x {ngroups})"
            )
        self.d_model, self.d_inner, self.d_state, self.headdim = d_model, d_inner, d_state, headdim
        self.dt_limit = dt_limit
        self.norm_eps = norm_eps
        self.layer_idx = layer_idx
        self.recompute = recompute
        self.tp = compute.tp
        self.widths = whole.on_each_of(self.tp.size)
        self.shares_group = _shares_group(ngroups, self.tp.size)
        # The norm's scale is one number a token, so it can wait until after `out_proj`, but not in
        # FP8. Tokens of any size would share one scale, and the two halves of the norm's gradient,
        # which should cancel, would be rounded apart.
        self.divides_first = self.shares_group and compute.fp8
        # Only the trainer is sure to take a `MixerOutput`.
        self.may_delay = (
            compute.gradient_accumulation_fusion and not compute.fp8 and self.tp.size == 1
        )

        shared = ("B", "C") if self.shares_group else ()
        in_proj = init.input_projection(whole.projected, d_model, shared, scalar_outputs=["dt"])
        in_proj = [replace(part, may_pad=True) for part in in_proj]
        out_proj = init.output_projection(d_model, d_inner, residual_branches)
        self.param_specs = [
            *in_proj,
            *init.convolution(whole.convolved, d_conv, shared, conv_init),
            *init.recurrence(whole.heads, A_init_range, dt_min, dt_max, dt_init_floor),
            init.norm_scale("norm.weight", d_inner),
            *out_proj,
        ]

        H, channels = self.widths.heads, self.widths.conv_dim
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # The norms keep both linear layers' inputs, so FP8 copies of those need not be kept too.
        self.in_proj = ColumnParallelLinear(in_proj, compute, recast_input=recompute, **factory)
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels, **factory)
        self.dt_bias = nn.Parameter(torch.empty(H, **factory))
        self.A_log = nn.Parameter(torch.empty(H, **factory))
        self.D = nn.Parameter(torch.empty(H, **factory))
        self.norm = nn.RMSNorm(self.widths.inner, norm_eps, **factory)
        recast_input = recompute and not self.divides_first
        self.out_proj = RowParallelLinear(out_proj, compute, recast_input=recast_input, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.assemble(self, self.param_specs, self.tp, lambda part: part.initial(None))

    def forward(
        self, u: Tensor, context: SequenceContext | None = None, *, seq_idx: Tensor | None = None
    ) -> Tensor | MixerOutput:
        """`seq_idx` (b, T) numbers the documents packed in each row, if there is no `context`."""
        context = context or SequenceContext(None if seq_idx is None else PackedDocuments(seq_idx))
        past: Past = context
        if context.observer:
            past = observe_mix(self.in_proj(u), self.mix_weights, context)
        if decoding := context.decoding:
            carried = self._carried(decoding)
            past = CachedPast(carried.inputs[:, :-1], carried.state, decoding.is_text)
        y, per_token = mix(
            self.in_proj(u),
            self.mix_weights,
            past,
            shares_group=self.shares_group,
            may_delay=self.may_delay,
            recompute=self.recompute,
            caster=None if self.shares_group else input_caster_of(self.out_proj),
            gradient_caster=output_gradient_caster_of(self.in_proj),
        )
        if per_token is None:
            return self.out_proj(y)
        if not self.shares_group:
            return MixerOutput(self.out_proj(y), scale=per_token)
        divide = partial(divide_by_rms, width=self.d_inner, eps=self.norm_eps)
        if self.divides_first:
            return self.out_proj(divide(y, _sum_over_ranks(self.tp, per_token)))
        return self.out_proj.forward_and_sum(y, per_token, then=divide)

    def fused_decode(
        self, norm: AddNorm, hidden: Hidden, decoding: Decoding
    ) -> tuple[Tensor, Tensor]:
        """Each norm moves into the projection after it."""
        in_proj = unwrapped("in_proj", self.in_proj, ColumnParallelLinear).weight
        out_proj = unwrapped("out_proj", self.out_proj, RowParallelLinear).weight
        update = None if hidden.update is None else hidden.update[:, 0]
        projected, residual = normed_projection(
            hidden.residual[:, 0], update, norm.weight, in_proj, eps=norm.eps
        )
        carried = self._carried(decoding)
        update = mix_token(projected, self.mix_weights, carried, decoding.step, out_proj)
        return residual[:, None], update[:, None]

    def fp8_casters(self) -> tuple[Caster | None, Caster | None]:
        return self.in_proj.input_caster, self.out_proj.output_gradient_caster

    @property
    def mix_weights(self) -> MixWeights:
        conv = unwrapped("conv1d", self.conv1d, nn.Conv1d)
        norm = unwrapped("norm", self.norm, nn.RMSNorm)
        tensors = conv.weight, conv.bias, self.dt_bias, self.A_log, self.D, norm.weight
        return MixWeights(self.widths, *tensors, self.norm_eps, self.dt_limit)

    def _carried(self, decoding: Decoding) -> MambaState:
        assert self.layer_idx is not None
        return decoding.caches[self.layer_idx].carried


def _shares_group(groups: int, tp: int) -> bool:
    """With one group, every rank computes B and C, and the norm spans all the ranks."""
    return groups == 1 and tp > 1


def _sum_over_ranks(tp: TensorParallel, values: Tensor) -> Tensor:
    """An all-reduce each way. It is too short to hide a matmul, so it leaves the backlog alone."""
    tp = replace(tp, sequence=False, backlog=Backlog())
    return tp.gather_input(tp.reduce_output(values.clone()))


class Mamba2Cache(NamedTuple):
    carried: MambaState

    def clear(self) -> None:
        self.carried.state.zero_()
        self.carried.inputs.zero_()


class SsdKind(LayerKind):
    """What Mamba-2 has in common with its variants."""

    letter = "M"
    name = "Mamba-2"
    recomputes_selectively = True
    settings = "d_state", "head_dim", "n_groups", "expand", "mamba_heads", "d_conv", "ablation"

    @property
    def widths(self) -> MambaWidths:
        config = self.config
        return MambaWidths(config.ssd_heads, config.head_dim, config.n_groups, config.d_state)

    def check(self) -> None:
        config = self.config
        channels = "channels (model.expand x model.d_model)"
        check_divides("head_dim", config.head_dim, config.d_inner, channels)
        check_divides("n_groups", config.n_groups, config.ssd_heads, "Mamba-2 heads")
        if config.d_conv < 2:
            raise UserError(f"model.d_conv is {config.d_conv}. It must be 2 or more.")

    def check_for_gpu(self) -> None:
        check_taps("model.d_conv", self.config.d_conv)

    def self_check(self, tp: int, dtype: torch.dtype, device: torch.device, packed: bool) -> None:
        from mamba2_megatron.kernels.selfcheck import check_kernels

        check_kernels(
            self.widths.on_each_of(tp),
            d_model=self.config.d_model,
            conv_width=self.config.d_conv,
            row_alignment=ROW_ALIGNMENT,
            dtype=dtype,
            device=device,
            packed=packed,
        )
        logger.info("The kernels agree with their references.")

    def halo(self) -> int:
        return self.config.d_conv - 1


class Mamba2Kind(SsdKind):
    supports = EVERYTHING
    trial_settings = "d_state=128", "head_dim=64"

    @classmethod
    def applies(cls, config: ModelConfig) -> bool:
        return config.ablation == AblationConfig()

    def build(self, index: int, compute: ComputeConfig) -> Mamba2:
        config = self.config
        return Mamba2(
            config.d_model,
            d_state=config.d_state,
            d_conv=config.d_conv,
            expand=config.expand,
            headdim=config.head_dim,
            ngroups=config.n_groups,
            nheads=config.mamba_heads,
            layer_idx=index,
            norm_eps=config.norm_eps,
            residual_branches=len(config.pattern),
            recompute=compute.recompute == "selective",
            compute=compute,
        )

    def multiply_adds(self, seq_len: int) -> int:
        """The projections, and the recurrence's update and read of its state."""
        widths = self.widths
        projections = self.config.d_model * (widths.projected_dim + widths.inner)
        return projections + 2 * widths.inner * widths.d_state

    def trial_weight(self, spec: ParamSpec, initial: Tensor) -> Tensor:
        """Slow decays and long steps, so that the carried state matters."""
        if spec.name == "D":
            return initial * torch.linspace(0.5, 1.5, len(initial))
        if spec.part in ("B", "C"):
            return 2 * initial
        return initial + {"A_log": -4, "dt_bias": 3}.get(spec.name, 0)

    def divided_by_tp(self) -> dict[str, int]:
        heads, _, groups, _ = self.widths
        return {"Mamba-2 heads": heads} | (
            {"groups (model.n_groups)": groups} if groups > 1 else {}
        )

    def new_cache(self, rows: int, capacity: int, like: Tensor) -> Cache:
        widths = self.widths
        wide = torch.promote_types(like.dtype, torch.float32)
        carried = MambaState(
            state=like.new_zeros(rows, *widths.state_shape, dtype=wide),
            inputs=like.new_zeros(rows, self.config.d_conv, widths.conv_dim),
            window=like.new_zeros(rows, WINDOW, widths.conv_dim),
            dt=like.new_zeros(rows, widths.heads, WINDOW, dtype=wide),
        )
        return Mamba2Cache(carried)

    def cost(self, shape: LocalShape) -> LayerCost:
        """The passes through memory and the launch times are fitted on an H100 and its host."""
        widths = self.widths.on_each_of(shape.tp)
        selective = shape.recompute == "selective"
        shares_group = _shares_group(self.config.n_groups, shape.tp)
        one_node = shape.cp == 1  # `mix` then calls `fused_mix`
        projected = shape.column * shape.matrices[0][0]
        convolved = shape.column * widths.conv_dim
        x = shape.column * widths.inner
        one_state = shape.micro_batch * widths.inner * widths.d_state  # elements
        states = shape.itemsize * one_state * math.ceil(shape.segment / CHUNK_LENGTH)
        plane = FP32 * shape.tokens * widths.heads  # one number for each token and head
        P = widths.head_dim
        scans = shape.itemsize == 2 and max(P, widths.d_state) <= WIDEST_SCAN
        convolves = one_node and scans and P == 64  # x, in the scan
        divides_first = shares_group and shape.fp8
        gates = convolves and self.config.n_groups == 1 and (shares_group or not shape.fp8)  # too

        saved = projected + convolved + x
        scratch = projected + convolved + states + 6 * plane  # gradients, in SSD's backward pass
        # Partial sums and segments' summaries, from about enough programs to fill the card.
        scratch += min(x // 2 if scans else (2 if shape.cp == 1 else 3) * x, 2**24)
        if one_node:
            scratch += 2 * x  # it holds the norm's output and its gradient until it ends
            scratch -= convolves * x  # whose gradient is never stored
            scratch += shape.fp8 * projected // shape.itemsize  # that gradient's draft in FP8
        if selective:
            scratch += states + 5 * plane
            saved += FP32 * one_state * (shape.cp > 1)  # the state that came from the rank before
        else:
            saved += states + 5 * plane
        if divides_first or not selective:
            saved += shape.fp8 * shape.linear_input(widths.inner)

        # A tile of up to 64 channels costs three eighths of its time, however narrow it is.
        # The scan takes a wider head whole.
        tiles = max(1, P / 64) if scans else math.ceil(P / 64)
        narrowness = (24 * tiles + 40 * P / 64) / P

        def ssd(passes_over_x: float, passes_over_states: float, launches: int) -> Kernels:
            return Kernels((passes_over_x * x + passes_over_states * states) * narrowness, launches)

        apart = widths.conv_dim - convolves * widths.inner  # channels that are convolved apart
        ops = [
            shape.elementwise(2 * apart, 3 * apart),
            Op(ssd(2.6 + 1.4 * convolves, 1.8, 4), ssd(5.5 + 1.5 * convolves, 4.3, 7))
            if scans
            else Op(ssd(4.0, 2.2, 5), ssd(7.3, 4.7, 10)),
            shape.elementwise(
                (1.8 if gates else 3) * widths.inner, 5 * widths.inner
            ),  # the gated norm
        ]
        transfers = []
        if shape.cp > 1:  # one more sweep each way, ahead of the relay
            ops.append(shape.elementwise(widths.inner, widths.inner))
            relay = Transfer("cp", Collective.RELAY, FP32 * one_state)
            transfers = [shape.halo(self.config.d_conv, widths.conv_dim), relay]
        if divides_first:
            ops.append(shape.elementwise(2 * widths.inner, 3 * widths.inner))
            transfers.append(Transfer("tp", Collective.ALL_REDUCE, FP32 * shape.tokens))
        elif shares_group:
            # The squares are appended to the output, which is saved and then divided.
            output, share = shape.column * shape.d_model, shape.itemsize * shape.residual
            ops.append(Op(Kernels(2 * output + 2 * share, 12), Kernels(3 * share, 10)))
            saved += share
        more_launching = 0.35e-3 * (not one_node) + 0.55e-3 * shares_group + 0.8e-3 * (shape.cp > 1)
        return LayerCost(
            saved,
            scratch,
            ops,
            launching=(0.55e-3 + more_launching, 0.9e-3 + more_launching),
            transfers=transfers,
            recomputed=[ssd(1.6, 1.1, 3)],
            launching_recomputed=0.2e-3,
            recasts_inputs=selective,
            sums_scalars=shares_group and not divides_first,
        )
