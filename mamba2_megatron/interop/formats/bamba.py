"""transformers' Bamba: pairs of a mixer, which is Mamba-2 or attention, and SwiGLU."""

import math
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format, Settings, attention_indices, mixers
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import (
    ATTENTION,
    MAMBA,
    MAMBA_SETTINGS,
    MLP,
)
from mamba2_megatron.interop.formats.llama import Llama, read_pairs, write_pairs
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind


class Bamba(Format):
    class_name, model_type = "BambaForCausalLM", "bamba"
    embedding, layers, final_norm = "model.embed_tokens", "model.layers", "model.final_layernorm"
    modules: ClassVar = {
        MAMBA: ("input_layernorm", "mamba"),
        ATTENTION: ("input_layernorm", "self_attn"),
        MLP: ("pre_ff_layernorm", "feed_forward"),
    }
    kinds = Mamba2Kind, AttentionKind, MlpKind
    any_value = Llama.any_value | MAMBA_SETTINGS | {"rotary_fraction"}
    only_value: ClassVar = Format.only_value | dict(attn_conv=0, mlp="swiglu")

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=True, attention=True)

    def depth(self, config: ModelConfig) -> int:
        return 2

    def write(self, config: ModelConfig) -> dict[str, Any]:
        fraction = config.rotary_dim / config.attn_head_dim
        if int(fraction * config.attn_head_dim) < config.rotary_dim:  # Bamba rounds down
            fraction = math.nextafter(fraction, 1)
        settings = write_pairs(config)
        settings["rope_parameters"]["partial_rotary_factor"] = fraction
        return settings | {
            "partial_rotary_factor": fraction,  # for 4.x
            "attn_layer_indices": attention_indices(config.pattern[::2]),
            "mamba_d_state": config.d_state,
            "mamba_n_heads": config.ssd_heads,
            "mamba_d_head": config.head_dim,
            "mamba_n_groups": config.n_groups,
            "mamba_expand": config.expand,
            "mamba_d_conv": config.d_conv,
            "mamba_conv_bias": True,
            "mamba_proj_bias": False,
        }

    def read(self, settings: Settings) -> ModelConfig:
        settings.require(mamba_conv_bias=True, mamba_proj_bias=False)
        settings.require_no_step_limit("time_step_limit")
        defaults = {"vocab_size": 128000, "intermediate_size": 14336, "rms_norm_eps": 1e-5}
        shared = read_pairs(settings, defaults | {"num_key_value_heads": 8})
        layers = settings.size("num_hidden_layers", 32)
        expand, head_dim = settings.size("mamba_expand", 2), shared["attn_head_dim"]
        fraction = settings.get("partial_rotary_factor", 0.5)
        fraction = settings.rotary()[0].get("partial_rotary_factor", fraction)
        return ModelConfig(
            pattern=MLP.join(mixers(layers, settings.get("attn_layer_indices", []))) + MLP,
            d_state=settings.size("mamba_d_state", 256),
            head_dim=expand * shared["d_model"] // settings.size("mamba_n_heads", 128),
            n_groups=settings.size("mamba_n_groups", 1),
            expand=expand,
            d_conv=settings.size("mamba_d_conv", 4),
            rotary_fraction=int(fraction * head_dim) / head_dim,
            **shared,
        )
