"""What Llama, Granite and Bamba share: each of their layers is a mixer and then SwiGLU."""

from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats import rotary
from mamba2_megatron.interop.formats.base import INNER_WIDTH, Format
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.formats.kinds import ATTENTION, MAMBA
from mamba2_megatron.interop.formats.rows import Rows
from mamba2_megatron.interop.formats.serving import (
    Unserved,
    inner_width_unserved,
    vocabulary_unserved,
)
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.parallel.param_spec import ParamSpec


class Pairs(Format):
    embedding = "model.embed_tokens"
    layers = "model.layers"
    keys: ClassVar = {
        "vocab_size": ("vocab_size", 32000),
        "d_model": ("hidden_size", 4096),
        "tie_embeddings": ("tie_word_embeddings", False),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "attn_heads": ("num_attention_heads", 32),
    }
    translated = frozenset({"attn_kv_heads", "attn_head_dim", "rotary_fraction", "rotary_base"})
    only_value: ClassVar = {"mlp": "swiglu"}
    constants: ClassVar = {"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0.0}
    rotates_whole_heads: ClassVar[bool] = True  # so that less takes the detour in `rotary`

    def depth(self, config: ModelConfig) -> int:
        return 2

    def caveats(self, fitted: Fitted) -> list[str]:
        found = super().caveats(fitted)
        if self.rotates_whole_heads and rotary.is_partial(fitted.config):
            found.append(
                "Only part of each attention head is rotated. The rotary settings in config.json "
                "say so together, as a scaling that stops the other frequencies: change none alone."
            )
        return found

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "num_hidden_layers": len(config.pattern) // 2,
            "num_key_value_heads": config.kv_heads,
        }

    def _stack(
        self, stacks: dict[str, list[Rows]], name: str, part: ParamSpec, config: ModelConfig
    ) -> None:
        if self.rotates_whole_heads and part.part in ("q", "k") and rotary.is_partial(config):
            starts = range(0, part.shape[0], config.attn_head_dim)
            stacks[name] = [
                Rows.of(part, run) for at in starts for run in rotary.head_rows(config, at)
            ]
        else:
            super()._stack(stacks, name, part, config)


def read_heads(
    settings: Settings, config: ModelConfig, kv_heads: int | None = None
) -> dict[str, Any]:
    """`kv_heads` is the class's default, unless that is one for each query head."""
    return {
        "attn_kv_heads": settings.size("num_key_value_heads", kv_heads or config.query_heads),
        "attn_head_dim": settings.size("head_dim", config.d_model // config.query_heads),
    }


class HybridPairs(Pairs):
    """The mixer may be Mamba-2. llama.cpp runs both such classes as one architecture."""

    keys: ClassVar = Pairs.keys | {
        "d_state": ("mamba_d_state", 256),
        "n_groups": ("mamba_n_groups", 1),
        "expand": ("mamba_expand", 2),
        "d_conv": ("mamba_d_conv", 4),
    }
    translated = Pairs.translated | INNER_WIDTH | {"head_dim"}
    constants: ClassVar = Pairs.constants | {"mamba_conv_bias": True, "mamba_proj_bias": False}

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        heads = {"mamba_n_heads": config.ssd_heads, "mamba_d_head": config.head_dim}
        return super()._write(config) | heads

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        if not heads_fill_the_width(config):
            return Unserved("it needs attention heads that add up to the model's width")
        if MAMBA not in config.pattern:
            return None
        return inner_width_unserved(config) or vocabulary_unserved(config, 8)


def read_mamba_head_dim(settings: Settings, config: ModelConfig) -> int:
    settings.require_no_step_limit("time_step_limit")
    return config.d_inner // settings.size("mamba_n_heads", 128)


def heads_fill_the_width(config: ModelConfig) -> bool:
    width = config.query_heads * config.attn_head_dim
    return ATTENTION not in config.pattern or width == config.d_model
