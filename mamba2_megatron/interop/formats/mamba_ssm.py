"""mamba_ssm's MambaLMHeadModel: mixers, each followed by SwiGLU or none of them."""

from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format, Settings, attention_indices, mixers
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

NORM_EPS = 1e-5  # its configuration has no place for another
MLP_MULTIPLE = 128  # it rounds the MLP's width up to this


class MambaSsm(Format):
    class_name, model_type = "MambaLMHeadModel", "mamba_ssm"
    native = False
    library_name = "mamba-ssm"
    embedding, layers, final_norm = "backbone.embedding", "backbone.layers", "backbone.norm_f"
    modules: ClassVar = Format.modules | {MLP: ("norm2", "mlp")}
    renamed: ClassVar = {MLP: {"in_proj.weight": "fc1.weight", "out_proj.weight": "fc2.weight"}}
    kinds = Mamba2Kind, AttentionKind, MlpKind
    any_value = MODEL_SETTINGS | MAMBA_SETTINGS | ATTENTION_SETTINGS
    any_value |= {"attn_conv", "rotary_fraction", "mlp_width"}
    only_value: ClassVar = Format.only_value | dict(norm_eps=NORM_EPS, mlp="swiglu")

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        if MLP in config.pattern and config.d_mlp % MLP_MULTIPLE:
            return f"model.mlp_width={config.d_mlp}, which is no multiple of {MLP_MULTIPLE}"
        return None

    def loading_code(self, config: ModelConfig) -> str:
        return (
            f"from mamba_ssm import {self.class_name}\n\n"
            f'model = {self.class_name}.from_pretrained("path/to/this/folder")'
        )

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=MLP in config.pattern)

    def depth(self, config: ModelConfig) -> int:
        return 2 if MLP in config.pattern else 1

    def write(self, config: ModelConfig) -> dict[str, Any]:
        kinds = config.pattern.replace(MLP, "")
        attention = {
            "num_heads": config.query_heads,
            "num_heads_kv": config.kv_heads,
            "head_dim": config.attn_head_dim,
            "d_conv": config.attn_conv,
            "rotary_emb_dim": config.rotary_dim,
            "rotary_emb_base": config.rotary_base,
            "causal": True,
            "qkv_proj_bias": False,
            "out_proj_bias": False,
        }
        return {
            "d_model": config.d_model,
            "d_intermediate": config.d_mlp if MLP in config.pattern else 0,
            "n_layer": len(kinds),
            "vocab_size": config.vocab_size,
            "pad_vocab_size_multiple": 1,
            "tie_embeddings": config.tie_embeddings,
            "ssm_cfg": {
                "layer": "Mamba2",
                "d_state": config.d_state,
                "headdim": config.head_dim,
                "ngroups": config.n_groups,
                "expand": config.expand,
                "d_conv": config.d_conv,
            },
            "attn_layer_idx": attention_indices(kinds),
            "attn_cfg": attention if ATTENTION in kinds else {},
            "rms_norm": True,
            "residual_in_fp32": True,
            "fused_add_norm": True,
        }

    def read(self, settings: Settings) -> ModelConfig:
        settings.require(rms_norm=True)
        width, mlp_width = settings.size("d_model", 2560), settings.get("d_intermediate", 0)
        kinds = mixers(settings.size("n_layer", 64), settings.get("attn_layer_idx", []))
        multiple = settings.size("pad_vocab_size_multiple", 8)
        return ModelConfig(
            pattern="".join(kind + (MLP if mlp_width else "") for kind in kinds),
            vocab_size=_round_up(settings.size("vocab_size", 50277), multiple),
            d_model=width,
            tie_embeddings=settings.get("tie_embeddings", True),
            norm_eps=NORM_EPS,
            mlp_width=_round_up(mlp_width, MLP_MULTIPLE) or None,
            **(_read_mamba(settings.section("ssm_cfg"), width) if MAMBA in kinds else {}),
            **(_read_attention(settings.section("attn_cfg"), width) if ATTENTION in kinds else {}),
        )


def _read_mamba(settings: Settings, width: int) -> dict[str, Any]:
    if settings.get("layer", "Mamba1") != "Mamba2":
        raise settings.refusal("layer", '"Mamba2", not Mamba-1')
    expand = settings.size("expand", 2)
    settings.require(bias=False, conv_bias=True, D_has_hdim=False, d_ssm=expand * width)
    settings.require(rmsnorm=True, norm_before_gate=False)
    settings.require_no_step_limit("dt_limit")
    return {
        "d_state": settings.size("d_state", 128),
        "head_dim": settings.size("headdim", 64),
        "n_groups": settings.size("ngroups", 1),
        "expand": expand,
        "d_conv": settings.size("d_conv", 4),
    }


def _read_attention(settings: Settings, width: int) -> dict[str, Any]:
    # The library's defaults for these three are the opposite of ours.
    for key, ours in {"causal": True, "qkv_proj_bias": False, "out_proj_bias": False}.items():
        if settings.get(key, not ours) != ours:
            raise settings.refusal(key, str(ours).lower())
    heads = settings.size("num_heads", 0)
    head_dim = settings.size("head_dim", width // heads)
    settings.require(mlp_dim=0, rotary_emb_interleaved=False, softmax_scale=head_dim**-0.5)
    return {
        "attn_heads": heads,
        "attn_kv_heads": settings.size("num_heads_kv", heads),
        "attn_head_dim": head_dim,
        "attn_conv": settings.get("d_conv", 0),
        "rotary_fraction": settings.get("rotary_emb_dim", 0) / head_dim,
        "rotary_base": settings.get("rotary_emb_base", 10000.0),
    }


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
