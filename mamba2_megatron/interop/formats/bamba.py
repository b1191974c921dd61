"""transformers' Bamba: pairs of a mixer, which is Mamba-2 or attention, and SwiGLU."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats import rotary
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, MAMBA, MLP, attention_indices, mixers
from mamba2_megatron.interop.formats.pairs import HybridPairs, read_heads, read_mamba_head_dim
from mamba2_megatron.interop.formats.serving import Unserved
from mamba2_megatron.interop.formats.settings import Settings


class Bamba(HybridPairs):
    name = "Bamba"
    class_name = "BambaForCausalLM"
    model_type = "bamba"

    kinds = MAMBA, ATTENTION, MLP
    keys: ClassVar = HybridPairs.keys | {
        "vocab_size": ("vocab_size", 128000),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "mlp_width": ("intermediate_size", 14336),
    }
    constants: ClassVar = HybridPairs.constants | {"mlp_bias": False}
    rotates_whole_heads = False

    final_norm = "model.final_layernorm"
    modules: ClassVar = {
        MAMBA: ("input_layernorm", "mamba."),
        ATTENTION: ("input_layernorm", "self_attn."),
        MLP: ("pre_ff_layernorm", "feed_forward."),
    }

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=True, attention=True)

    def unserved_by_vllm(self, config: ModelConfig) -> Unserved | None:
        return Unserved("it dropped Bamba after version 0.23")

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        if config.rotary_dim < config.attn_head_dim:
            return Unserved("it rotates whole attention heads in Bamba", is_silent=True)
        return super().unserved_by_llama_cpp(config)

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        fraction = config.rotary_dim / config.attn_head_dim
        if int(fraction * config.attn_head_dim) < config.rotary_dim:  # Bamba rounds down
            fraction = math.nextafter(fraction, 1)
        share = {"partial_rotary_factor": fraction}
        return {
            **super()._write(config),
            **rotary.write_section(config.rotary_base, {"rope_type": "default"} | share),
            **share,  # for 4.x
            "head_dim": config.attn_head_dim,
            "attn_layer_indices": attention_indices(config.pattern[::2]),
        }

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        section, base = rotary.read_section(settings)
        rotary.require_unscaled(section)
        fraction = section.get("partial_rotary_factor", settings.get("partial_rotary_factor", 0.5))
        heads = read_heads(settings, config, kv_heads=8)
        layers = settings.size("num_hidden_layers", 32)
        return replace(
            config,
            pattern=MLP.join(mixers(layers, settings.get("attn_layer_indices", []))) + MLP,
            head_dim=read_mamba_head_dim(settings, config),
            rotary_fraction=int(fraction * heads["attn_head_dim"]) / heads["attn_head_dim"],
            rotary_base=base,
            **heads,
        )
