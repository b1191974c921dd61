"""transformers' NemotronH: any pattern, with squared ReLU and no position encoding."""

from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format, Settings
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import (
    ATTENTION,
    ATTENTION_SETTINGS,
    MAMBA,
    MAMBA_SETTINGS,
    MLP,
    MODEL_SETTINGS,
)
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.model.layers.mamba2 import Mamba2Kind
from mamba2_megatron.model.layers.mlp import MlpKind

LETTERS = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": MLP,
}


class NemotronH(Format):
    class_name, model_type = "NemotronHForCausalLM", "nemotron_h"
    embedding, layers, final_norm = "backbone.embeddings", "backbone.layers", "backbone.norm_f"
    aliases: ClassVar = {"model.": "backbone.", "backbone.embedding.": "backbone.embeddings."}
    kinds = Mamba2Kind, AttentionKind, MlpKind
    any_value = MODEL_SETTINGS | MAMBA_SETTINGS | ATTENTION_SETTINGS | {"norm_eps", "mlp_width"}
    only_value: ClassVar = Format.only_value | dict(attn_conv=0, rotary_fraction=0.0, mlp="relu2")

    def caveats(self, fitted: Fitted) -> list[str]:
        found = super().caveats(fitted)
        if not self.least_transformers(fitted.config):
            found.insert(0, "It needs transformers 5: version 4 has no NemotronH.")
        return found

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, attention=True, untied=True)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "vocab_size": config.vocab_size,
            "hidden_size": config.d_model,
            "hybrid_override_pattern": config.pattern,
            "num_hidden_layers": len(config.pattern),
            "tie_word_embeddings": False,
            "layer_norm_epsilon": config.norm_eps,
            "ssm_state_size": config.d_state,
            "mamba_num_heads": config.ssd_heads,
            "mamba_head_dim": config.head_dim,
            "n_groups": config.n_groups,
            "expand": config.expand,
            "conv_kernel": config.d_conv,
            "time_step_min": 0.0,  # some versions clamp the step size there
            "mamba_hidden_act": "silu",
            "num_attention_heads": config.query_heads,
            "num_key_value_heads": config.kv_heads,
            "head_dim": config.attn_head_dim,
            "intermediate_size": config.d_mlp,
            "mlp_hidden_act": "relu2",
        }

    def read(self, settings: Settings) -> ModelConfig:
        for prefix in ("use", "mlp", "attention", "mamba_proj"):
            settings.require(**{f"{prefix}_bias": False})
        settings.require(use_conv_bias=True, mamba_conv_bias=True, sliding_window=None)
        settings.require(mamba_hidden_act="silu", mlp_hidden_act="relu2")
        settings.require(attention_dropout=0, hidden_dropout=0, num_nextn_predict_layers=0)
        for key in ("time_step_limit", "mamba_dt_limit"):
            settings.require_no_step_limit(key)
        width, head_dim = settings.size("hidden_size", 4096), settings.size("mamba_head_dim", 64)
        expand, rest = divmod(settings.size("mamba_num_heads", 128) * head_dim, width)
        if rest:
            raise settings.refusal("mamba_num_heads", "heads that fill a multiple of hidden_size")
        return ModelConfig(
            pattern=_pattern(settings),
            vocab_size=settings.size("vocab_size", 131072),
            d_model=width,
            tie_embeddings=False,  # the class ignores tie_word_embeddings
            norm_eps=settings.get("layer_norm_epsilon", 1e-5),
            d_state=settings.size("ssm_state_size", 128),
            head_dim=head_dim,
            n_groups=settings.size("mamba_n_groups", settings.size("n_groups", 8)),
            expand=expand,
            d_conv=settings.size("mamba_d_conv", settings.size("conv_kernel", 4)),
            attn_heads=settings.size("num_attention_heads", 32),
            attn_kv_heads=settings.size("num_key_value_heads", 8),
            attn_head_dim=settings.size("head_dim", settings.size("attention_head_dim", 128)),
            rotary_fraction=0.0,
            mlp="relu2",
            mlp_width=settings.size("intermediate_size", 21504),
        )


def _pattern(settings: Settings) -> str:
    if kinds := settings.get("layers_block_type", []):
        key, pattern = "layers_block_type", "".join(LETTERS.get(kind, "?") for kind in kinds)
    else:
        key, pattern = "hybrid_override_pattern", settings.get("hybrid_override_pattern", "")
    if not pattern or set(pattern) - set(LETTERS.values()):
        raise settings.refusal(key, "Mamba-2, attention and MLP layers, with no experts")
    return pattern
