"""transformers' Mamba2: Mamba-2 layers only."""

from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format, Settings
from mamba2_megatron.interop.formats.kinds import (
    MAMBA,
    MAMBA_SETTINGS,
    MODEL_SETTINGS,
)
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind


class Mamba2(Format):
    class_name, model_type = "Mamba2ForCausalLM", "mamba2"
    embedding, layers, final_norm = "backbone.embeddings", "backbone.layers", "backbone.norm_f"
    aliases: ClassVar = {"backbone.embedding.": "backbone.embeddings."}
    kinds = (Mamba2Kind,)
    any_value = MODEL_SETTINGS | MAMBA_SETTINGS | {"norm_eps"}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        # No time_step_limit: 4.x and 5.x cannot read each other's infinity.
        return {
            "vocab_size": config.vocab_size,
            "hidden_size": config.d_model,
            "num_hidden_layers": len(config.pattern),
            "tie_word_embeddings": config.tie_embeddings,
            "layer_norm_epsilon": config.norm_eps,
            "state_size": config.d_state,
            "num_heads": config.ssd_heads,
            "head_dim": config.head_dim,
            "n_groups": config.n_groups,
            "expand": config.expand,
            "conv_kernel": config.d_conv,
            "hidden_act": "silu",
            "use_bias": False,
            "use_conv_bias": True,
            "residual_in_fp32": True,
        }

    def read(self, settings: Settings) -> ModelConfig:
        settings.require(hidden_act="silu", use_bias=False, use_conv_bias=True, rms_norm=True)
        settings.require_no_step_limit("time_step_limit")
        return ModelConfig(
            pattern=MAMBA * settings.size("num_hidden_layers", 64),
            vocab_size=settings.size("vocab_size", 32768),
            d_model=settings.size("hidden_size", 4096),
            tie_embeddings=settings.get("tie_word_embeddings", False),
            norm_eps=settings.get("layer_norm_epsilon", 1e-5),
            d_state=settings.size("state_size", 128),
            head_dim=settings.size("head_dim", 64),
            n_groups=settings.size("n_groups", 8),
            expand=settings.size("expand", 2),
            d_conv=settings.size("conv_kernel", 4),
        )
