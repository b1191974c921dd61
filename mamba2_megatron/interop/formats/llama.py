"""transformers' Llama: pairs of attention and SwiGLU."""

from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats import rotary
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, MLP
from mamba2_megatron.interop.formats.pairs import Pairs, read_heads
from mamba2_megatron.interop.formats.settings import Settings


class Llama(Pairs):
    name = "Llama"
    class_name = "LlamaForCausalLM"
    model_type = "llama"

    kinds = ATTENTION, MLP
    keys: ClassVar = Pairs.keys | {"mlp_width": ("intermediate_size", 11008)}
    constants: ClassVar = Pairs.constants | {"mlp_bias": False}

    final_norm = "model.norm"
    modules: ClassVar = {
        ATTENTION: ("input_layernorm", "self_attn."),
        MLP: ("post_attention_layernorm", "mlp."),
    }

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        if ATTENTION not in config.pattern:
            return "a model with no attention"
        if config.d_model % config.query_heads:
            return f"model.attn_heads={config.query_heads}"
        return rotary.unsupported_base(config)

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=True)

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        return (
            super()._write(config)
            | {"head_dim": config.attn_head_dim}
            | rotary.write_rotary(config)
        )

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        heads = read_heads(settings, config)
        return replace(
            config,
            pattern=(ATTENTION + MLP) * settings.size("num_hidden_layers", 32),
            **heads,
            **rotary.read_rotary(settings, heads["attn_head_dim"]),
        )
