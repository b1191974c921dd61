"""transformers' Mamba2: Mamba-2 layers only."""

from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import INNER_WIDTH, Format
from mamba2_megatron.interop.formats.kinds import MAMBA
from mamba2_megatron.interop.formats.serving import (
    Unserved,
    inner_width_unserved,
    vocabulary_unserved,
)
from mamba2_megatron.interop.formats.settings import Settings


class Mamba2(Format):
    name = "Mamba2"
    class_name = "Mamba2ForCausalLM"
    model_type = "mamba2"

    kinds = (MAMBA,)
    keys: ClassVar = {
        "vocab_size": ("vocab_size", 32768),
        "d_model": ("hidden_size", 4096),
        "tie_embeddings": ("tie_word_embeddings", False),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "d_state": ("state_size", 128),
        "head_dim": ("head_dim", 64),
        "n_groups": ("n_groups", 8),
        "expand": ("expand", 2),
        "d_conv": ("conv_kernel", 4),
    }
    translated = INNER_WIDTH
    constants: ClassVar = {"hidden_act": "silu", "use_bias": False, "use_conv_bias": True}

    embedding = "backbone.embeddings"
    layers = "backbone.layers"
    final_norm = "backbone.norm_f"
    aliases: ClassVar = {"backbone.embedding.": "backbone.embeddings."}

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        return inner_width_unserved(config) or vocabulary_unserved(config, 16)

    def llama_cpp_evidence(self, config: ModelConfig) -> str:
        return (
            "Build b8646 gave the right logits for a tiny model of this class. Avoid b9222, which "
            "fails to load any Mamba2."
        )

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        # No time_step_limit: 4.x and 5.x cannot read each other's infinity.
        return {
            "num_hidden_layers": len(config.pattern),
            "num_heads": config.ssd_heads,
            "residual_in_fp32": True,
        }

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        settings.require(rms_norm=True)
        settings.require_no_step_limit("time_step_limit")
        return replace(config, pattern=MAMBA * settings.size("num_hidden_layers", 64))
