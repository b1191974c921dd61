"""transformers' GraniteMoeHybrid: pairs of a mixer and SwiGLU, dense or in experts."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats import rotary
from mamba2_megatron.interop.formats.bamba import Bamba
from mamba2_megatron.interop.formats.base import SEPARATE_PROJECTIONS
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, EXPERTS, MAMBA, MLP
from mamba2_megatron.interop.formats.pairs import (
    HybridPairs,
    heads_fill_the_width,
    read_heads,
    read_mamba_head_dim,
)
from mamba2_megatron.interop.formats.rows import Rows
from mamba2_megatron.interop.formats.serving import Unserved
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.parallel.param_spec import ParamSpec

WRITTEN_TYPES = {MAMBA: "mamba", ATTENTION: "attention"}  # which every reader knows
LAYER_TYPES = {name: letter for letter, name in WRITTEN_TYPES.items()}
LAYER_TYPES |= {"linear_attention": MAMBA, "full_attention": ATTENTION}
SHARED_WIDTH = "shared_intermediate_size"  # a dense model's MLP is its shared expert
AUX_LOSS = "router_aux_loss_coef"


class GraniteMoeHybrid(HybridPairs):
    name = "GraniteMoeHybrid"
    class_name = "GraniteMoeHybridForCausalLM"
    model_type = "granitemoehybrid"

    kinds = MAMBA, ATTENTION, MLP, EXPERTS
    keys: ClassVar = HybridPairs.keys | {
        "embedding_multiplier": ("embedding_multiplier", 1.0),
        "residual_multiplier": ("residual_multiplier", 1.0),
        "logits_scaling": ("logits_scaling", 1.0),
    }
    expert_keys: ClassVar = {
        "experts": ("num_local_experts", 8),
        "top_k": ("num_experts_per_tok", 2),
        "expert_width": ("intermediate_size", 11008),
    }
    translated = HybridPairs.translated | {"attention_multiplier", "mlp_width", "moe.shared_width"}
    only_value: ClassVar = HybridPairs.only_value | {"moe.router": "softmax"}

    final_norm = "model.norm"
    modules: ClassVar = Bamba.modules | {
        MLP: ("post_attention_layernorm", "shared_mlp."),
        EXPERTS: ("post_attention_layernorm", ""),
    }
    renamed: ClassVar = SEPARATE_PROJECTIONS | {
        MLP: {"in_proj.weight": "input_linear.weight", "out_proj.weight": "output_linear.weight"},
        EXPERTS: {
            "router.weight": "block_sparse_moe.router.layer.weight",
            "experts.in_proj": "block_sparse_moe.input_linear.weight",
            "experts.out_proj": "block_sparse_moe.output_linear.weight",
            "shared.in_proj.weight": "shared_mlp.input_linear.weight",
            "shared.out_proj.weight": "shared_mlp.output_linear.weight",
        },
    }
    aliases: ClassVar = {  # the names in transformers 5's modules
        "router.weight": "router.layer.weight",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    }

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        if MLP in config.pattern and EXPERTS in config.pattern:
            return "both MLP and mixture-of-experts layers"
        if not heads_fill_the_width(config) or config.d_model % 8:
            return "attention heads that do not add up to model.d_model"
        has_rotary = ATTENTION in config.pattern and config.rotary_dim
        return (
            rotary.unsupported_base(config) if has_rotary else None
        ) or super().unsupported_shape(config)

    def fit(self, config: ModelConfig) -> Fitted:
        fitted = fit(config, pairs=True, attention=True)
        if ATTENTION in config.pattern:
            return fitted
        head_dim = math.gcd(config.d_model, 64)  # so that the filler's heads fill the width
        filled = replace(
            fitted.config, attn_head_dim=head_dim, attn_heads=None, rotary_fraction=0.0
        )
        return replace(fitted, config=filled)

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        if MAMBA not in config.pattern and config.rotary_dim < config.attn_head_dim:
            return Unserved("it rotates whole heads in a Granite with no Mamba-2", is_silent=True)
        return super().unserved_by_llama_cpp(config)

    def llama_cpp_evidence(self, config: ModelConfig) -> str:
        found = super().llama_cpp_evidence(config)
        if not (config.rotary_dim and MAMBA in config.pattern):
            return found
        return (
            f"{found} `save_pretrained` drops what its converter needs for the rotary positions, "
            "so give a fine-tuned copy this config.json first."
        )

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        written = super()._write(config) | {
            "layer_types": [WRITTEN_TYPES[letter] for letter in config.pattern[::2]],
            "attention_multiplier": config.attention_multiplier or config.attn_head_dim**-0.5,
            "position_embedding_type": "rope" if config.rotary_dim else "nope",
        }
        if config.rotary_dim and MAMBA in config.pattern:
            written |= rotary.write_hybrid_rotary(config)
            # llama.cpp's converter leaves out a hybrid's rotary positions unless Bamba is listed.
            written["architectures"] = [self.class_name, Bamba.class_name]
        elif config.rotary_dim:
            written |= rotary.write_rotary(config)
        if EXPERTS in config.pattern:
            aux_loss = config.moe.aux_loss_weight / _aux_loss_ratio(
                config.pattern, config.moe.top_k
            )
            return written | {SHARED_WIDTH: config.moe.shared_width, AUX_LOSS: aux_loss}
        dense = {"num_local_experts": 0, "num_experts_per_tok": 0}
        return written | dense | dict.fromkeys([SHARED_WIDTH, "intermediate_size"], config.d_mlp)

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        heads = read_heads(settings, config)
        head_dim = heads["attn_head_dim"]
        scale = settings.get("attention_multiplier", 1.0)
        config = replace(
            config,
            head_dim=read_mamba_head_dim(settings, config),
            attention_multiplier=None if scale == head_dim**-0.5 else scale,
            **heads,
            **_read_positions(settings, head_dim),
        )
        if settings.get("num_local_experts", 8) == 0:
            width = settings.size(SHARED_WIDTH, 1024)
            return replace(config, pattern=_read_pattern(settings, MLP), mlp_width=width)
        pattern = _read_pattern(settings, EXPERTS)
        moe = replace(self._read_experts(settings), shared_width=settings.get(SHARED_WIDTH, 1024))
        # Else transformers does not use the coefficient, which may be a 0 that starves experts.
        if settings.get("output_router_logits", False):
            aux_loss = settings.get(AUX_LOSS, 0.001) * _aux_loss_ratio(pattern, moe.top_k)
            moe = replace(moe, aux_loss_coeff=aux_loss)
        return replace(config, pattern=pattern, moe=moe)

    def _stack(
        self, stacks: dict[str, list[Rows]], name: str, part: ParamSpec, config: ModelConfig
    ) -> None:
        if part.part == "gate":  # which comes first here
            stacks[name].insert(0, Rows.of(part))
        elif part.name.endswith("experts.in_proj"):
            experts, _, width, d = part.shape
            stacks[name] = [Rows.of(part)._replace(shape=(experts, 2 * width, d))]
        else:
            super()._stack(stacks, name, part, config)


def _aux_loss_ratio(pattern: str, top_k: int) -> float:
    """Our coefficient over theirs, which is of a mean over layers, and of shares that sum to k."""
    return top_k / pattern.count(EXPERTS)


def _read_pattern(settings: Settings, feed_forward: str) -> str:
    layers = settings.size("num_hidden_layers", 32)
    key = "layers_block_type" if "layers_block_type" in settings.values else "layer_types"
    mixers = settings.letters(key, LAYER_TYPES) or MAMBA * layers
    if len(mixers) != layers:
        raise settings.refusal(key, f"one type for each of the {layers} num_hidden_layers")
    return feed_forward.join(mixers) + feed_forward


def _read_positions(settings: Settings, head_dim: int) -> dict[str, Any]:
    kind = settings.get("position_embedding_type", "nope")
    if kind not in ("rope", "nope"):
        raise settings.refusal("position_embedding_type", '"rope" and "nope"')
    return rotary.read_rotary(settings, head_dim) if kind == "rope" else {"rotary_fraction": 0.0}
