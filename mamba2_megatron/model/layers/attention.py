"""Causal attention with grouped queries (GQA), rotary positions and an optional convolution."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.model import init
from mamba2_megatron.model.attend import attend, rotate
from mamba2_megatron.model.cost import (
    FP32,
    Collective,
    Kernels,
    LayerCost,
    LocalShape,
    Op,
    Transfer,
)
from mamba2_megatron.model.decoding import Cache, KVCache
from mamba2_megatron.model.kind import EVERYTHING, LayerKind, check_divides, check_taps
from mamba2_megatron.model.mixer import Mixer, unwrapped
from mamba2_megatron.model.past import CachedPast, Past
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear
from mamba2_megatron.parallel.ulysses import gather_sequence, key_copies, scatter_sequence

# Fitted on an H100: the share of its peak rate, in the FLOPs that `multiply_adds` counts.
EFFICIENCY, PACKED_EFFICIENCY = 0.40, 0.26


def _widths(config: ModelConfig) -> dict[str, int]:
    keys = config.kv_heads * config.attn_head_dim
    return {"q": config.query_heads * config.attn_head_dim, "k": keys, "v": keys}


class Attention(Mixer):
    takes_chunks = True
    observed = "q", "k"

    def __init__(self, config: ModelConfig, index: int, compute: ComputeConfig) -> None:
        super().__init__()
        self.index = index
        self.rotary_dim, self.rotary_base = config.rotary_dim, config.rotary_base
        self.scale = config.attention_multiplier
        widths = _widths(config)
        shared = ("k", "v") if config.kv_heads == 1 and compute.tp.size > 1 else ()
        in_proj = init.input_projection(widths, config.d_model, shared)
        conv = init.convolution(widths, config.attn_conv, shared) if config.attn_conv else []
        out_proj = init.output_projection(config.d_model, widths["q"], len(config.pattern))
        self.param_specs = [*in_proj, *conv, *out_proj]

        P = config.attn_head_dim
        self.qkv_shapes = [(part.local_shape(compute.tp.size)[0] // P, P) for part in in_proj]
        self.in_proj = ColumnParallelLinear(in_proj, compute)
        qkv = self.in_proj.out_features
        self.conv1d = nn.Conv1d(qkv, qkv, config.attn_conv, groups=qkv) if conv else None
        self.out_proj = RowParallelLinear(out_proj, compute)

    def forward(self, u: Tensor, context: SequenceContext) -> Tensor:
        decoding = context.decoding
        q, k, v = split_columns(self._convolve(self.in_proj(u), context), self.qkv_shapes)
        if context.observer:
            context.observer.record("q", q)
            context.observer.record("k", k)
        heads = q.shape[2]
        q, k, v = gather_sequence(q, k, v, context.cp)
        if self.rotary_dim:
            # Scores depend only on distances, so positions need not restart at each document.
            start = 0 if decoding is None else decoding.positions[0]
            q, k = rotate(q, k, start, self.rotary_dim, self.rotary_base)
        if decoding is None:
            y = attend(q, k, v, context, self.scale)
        else:
            y = decoding.caches[self.index].kv.attend_causally(q, k, v, decoding, self.scale)
        return self.out_proj(scatter_sequence(y, heads, context.cp).flatten(2))

    def fp8_casters(self) -> tuple[Caster | None, Caster | None]:
        return self.in_proj.input_caster, self.out_proj.output_gradient_caster

    def _convolve(self, qkv: Tensor, context: SequenceContext) -> Tensor:
        if self.conv1d is None:
            return qkv
        past: Past = context
        if decoding := context.decoding:
            past = CachedPast(decoding.caches[self.index].history, is_text=decoding.is_text)
        conv = unwrapped("conv1d", self.conv1d, nn.Conv1d)
        return past.convolve(qkv, conv.weight.squeeze(1), conv.bias, silu=False)


class AttentionCache(NamedTuple):
    kv: KVCache
    history: Tensor  # (b, W - 1, q k v), the convolution's last inputs

    def clear(self) -> None:
        self.history.zero_()


class AttentionKind(LayerKind):
    letter = "*"
    name = "attention"
    settings = (
        "attn_head_dim",
        "attn_heads",
        "attn_kv_heads",
        "attn_conv",
        "attention_multiplier",
        "rotary_fraction",
        "rotary_base",
    )
    supports = EVERYTHING
    trial_settings = "attn_head_dim=64", "attn_heads=4", "attn_kv_heads=2", "attn_conv=4"

    def build(self, index: int, compute: ComputeConfig) -> Attention:
        """Selective recomputation changes nothing: fused attention keeps little but q, k and v."""
        return Attention(self.config, index, compute)

    def multiply_adds(self, seq_len: int) -> int:
        """The projections, and the causal half of the two products."""
        widths = _widths(self.config)
        return self.config.d_model * (sum(widths.values()) + widths["q"]) + widths["q"] * seq_len

    def nondeterministic_multiply_adds(self, seq_len: int) -> int:
        """The fastest kernels add up the gradient of q in no fixed order."""
        return _widths(self.config)["q"] * seq_len

    def check(self) -> None:
        config, P = self.config, self.config.attn_head_dim
        if config.attn_heads is None:
            check_divides("attn_head_dim", P, config.d_model, "channels (model.d_model)")
        check_divides("attn_kv_heads", config.kv_heads, config.query_heads, "query heads")
        if P % 8 or P > 256:
            raise UserError(
                f"model.attn_head_dim is {P}. Fused attention needs a multiple of 8, up to 256."
            )
        if config.attn_conv == 1:
            raise UserError("model.attn_conv is 1. Give a width of 2 or more, or 0 for none.")
        is_whole = abs(config.rotary_fraction * P - config.rotary_dim) <= 1e-6
        if config.rotary_fraction > 1 or config.rotary_dim % 2 or not is_whole:
            raise UserError(
                f"model.rotary_fraction is {config.rotary_fraction}. It must select an even number "
                f"of a head's {P} dimensions, as 0, 0.5 and 1 do."
            )

    def check_for_gpu(self) -> None:
        check_taps("model.attn_conv", self.config.attn_conv)

    def divided_by_tp(self) -> dict[str, int]:
        """A single key head is replicated."""
        keys = self.config.kv_heads
        return {"query heads": self.config.query_heads} | (
            {"key heads (model.attn_kv_heads)": keys} if keys > 1 else {}
        )

    def architecture(self) -> str | None:
        return "Transformer"

    def halo(self) -> int:
        return max(self.config.attn_conv - 1, 0)

    def can_replay(self, precision: str, packed: bool) -> bool:
        return not (packed and precision == "fp32")  # which launches once for each document

    def new_cache(self, rows: int, capacity: int, like: Tensor) -> Cache:
        config = self.config
        return AttentionCache(
            KVCache(rows, config.kv_heads, capacity, config.attn_head_dim, like),
            like.new_zeros(rows, self.halo(), sum(_widths(config).values())),
        )

    def cost(self, shape: LocalShape) -> LayerCost:
        config, P = self.config, self.config.attn_head_dim
        qkv = shape.matrices[0][0]
        packed = shape.document_length is not None
        # Activations a token, after the trade among context-parallel ranks.
        queries, keys = (heads * shape.cp * P for heads in self._local_heads(shape))

        efficiency = PACKED_EFFICIENCY if packed and shape.itemsize != FP32 else EFFICIENCY
        padding = math.ceil(P / 64) * 64 / P
        flops = 6 * queries * padding * (shape.document_length or shape.seq_len) * shape.tokens
        # The backward pass finds the scores again.
        products = (Kernels(0, 0, flops * share, efficiency) for share in (2 / 7, 5 / 7))
        ops = [Op(*products), shape.elementwise(4 * queries, 11 * queries)]
        transfers = []
        if config.attn_conv:
            ops.append(shape.elementwise(2 * qkv, 3 * qkv))
        if config.rotary_dim:
            ops.append(shape.elementwise(2 * (queries + keys), 2 * (queries + keys)))
        if shape.cp > 1:  # the heads are copied into the order of the ranks, and back
            ops.append(shape.elementwise(6 * (queries + keys), 6 * (queries + keys)))
            transfers = [shape.halo(config.attn_conv, qkv)] if config.attn_conv else []
            for width in queries + 2 * keys, queries:
                transfers.append(Transfer("cp", Collective.ALL_TO_ALL, shape.column * width))
        more_launching = 0.7e-3 * packed
        launching = 0.9e-3 + more_launching, 1.3e-3 + more_launching
        return LayerCost(*self._memory(shape, queries, keys), ops, launching, transfers)

    def _local_heads(self, shape: LocalShape) -> tuple[int, int]:
        queries = self.config.query_heads // shape.tp
        keys = max(self.config.kv_heads // shape.tp, 1)
        keys *= key_copies(queries, keys, shape.cp)
        return math.ceil(queries / shape.cp), math.ceil(keys / shape.cp)

    def _memory(self, shape: LocalShape, queries: int, keys: int) -> tuple[int, int]:
        """The bytes saved, and those of scratch."""
        config = self.config
        (qkv, _), (_, attended) = shape.matrices
        q, k = shape.column * queries, shape.column * keys
        packed = shape.document_length is not None
        repeats_keys = k < q and shape.itemsize == FP32  # those kernels take no grouped queries

        saved = q + FP32 * shape.tokens * queries // config.attn_head_dim  # with its log-sum-exp
        if config.attn_conv:
            saved += shape.column * qkv
        if not (repeats_keys and config.rotary_dim):  # q, k and v share a buffer, which any holds
            saved += q + 2 * k
        if config.rotary_dim:
            angles = FP32 * shape.seq_len * config.rotary_dim
            saved += angles + (q if repeats_keys else q + k)
        if repeats_keys:
            saved += 2 * q
        if shape.fp8:
            saved += shape.linear_input(attended)
        elif shape.cp > 1 or (packed and shape.itemsize == FP32):  # out_proj then reads a copy
            saved += q
        # The output's gradient, those of q, k and v, and the fp32 sum in which q's is found.
        gradients = q + 2 * (q if repeats_keys else k)
        copies = 2 if packed else 1  # packed attention finds them elsewhere first
        return saved, q + copies * gradients + 2 * q
