"""transformers' Llama: pairs of attention, with rotary on the whole head, and SwiGLU."""

from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format, Settings
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import (
    ATTENTION,
    ATTENTION_SETTINGS,
    MLP,
    MODEL_SETTINGS,
)
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mlp import MlpKind


class Llama(Format):
    class_name, model_type = "LlamaForCausalLM", "llama"
    embedding, layers, final_norm = "model.embed_tokens", "model.layers", "model.norm"
    modules: ClassVar = {
        ATTENTION: ("input_layernorm", "self_attn"),
        MLP: ("post_attention_layernorm", "mlp"),
    }
    kinds = AttentionKind, MlpKind
    any_value = MODEL_SETTINGS | ATTENTION_SETTINGS | {"norm_eps", "mlp_width"}
    only_value: ClassVar = Format.only_value | dict(attn_conv=0, rotary_fraction=1.0, mlp="swiglu")

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        if ATTENTION not in config.pattern:
            return "a model with no attention"
        if config.d_model % config.query_heads:
            return f"model.attn_heads={config.query_heads}"
        return None

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=True)

    def depth(self, config: ModelConfig) -> int:
        return 2

    def write(self, config: ModelConfig) -> dict[str, Any]:
        return write_pairs(config)

    def read(self, settings: Settings) -> ModelConfig:
        for section in (settings, settings.section("rope_parameters")):
            section.require(partial_rotary_factor=1.0)
        heads = settings.size("num_attention_heads", 32)
        defaults = {"vocab_size": 32000, "intermediate_size": 11008, "rms_norm_eps": 1e-6}
        return ModelConfig(
            pattern=(ATTENTION + MLP) * settings.size("num_hidden_layers", 32),
            rotary_fraction=1.0,
            **read_pairs(settings, defaults | {"num_key_value_heads": heads}),
        )


# Bamba is Llama with Mamba-2 in some layers, and shares the rest of this file.


def write_pairs(config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": len(config.pattern) // 2,
        "tie_word_embeddings": config.tie_embeddings,
        "rms_norm_eps": config.norm_eps,
        "num_attention_heads": config.query_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.attn_head_dim,
        "attention_bias": False,
        "rope_theta": config.rotary_base,  # for 4.x
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rotary_base},
        "intermediate_size": config.d_mlp,
        "hidden_act": "silu",
        "mlp_bias": False,
    }


def read_pairs(settings: Settings, defaults: dict[str, Any]) -> dict[str, Any]:
    settings.require(hidden_act="silu", attention_bias=False, mlp_bias=False, attention_dropout=0)
    width, heads = settings.size("hidden_size", 4096), settings.size("num_attention_heads", 32)
    return {
        "vocab_size": settings.size("vocab_size", defaults["vocab_size"]),
        "d_model": width,
        "tie_embeddings": settings.get("tie_word_embeddings", False),
        "norm_eps": settings.get("rms_norm_eps", defaults["rms_norm_eps"]),
        "attn_heads": heads,
        "attn_kv_heads": settings.size("num_key_value_heads", defaults["num_key_value_heads"]),
        "attn_head_dim": settings.size("head_dim", width // heads),
        "rotary_base": settings.rotary()[1],
        "mlp_width": settings.size("intermediate_size", defaults["intermediate_size"]),
    }
