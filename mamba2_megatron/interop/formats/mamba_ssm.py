"""mamba_ssm's MambaLMHeadModel: mixers, each followed by SwiGLU or none of them."""

from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import INNER_WIDTH, Format, with_defaults_written_out
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, MAMBA, MLP, attention_indices, mixers
from mamba2_megatron.interop.formats.settings import Settings

MLP_MULTIPLE = 128  # it rounds the MLP's width up to this
SSM_KEYS = {
    "d_state": ("d_state", 128),
    "head_dim": ("headdim", 64),
    "n_groups": ("ngroups", 1),
    "expand": ("expand", 2),
    "d_conv": ("d_conv", 4),
}
# The library's defaults for these are the opposite.
ATTENTION_CONSTANTS = {"causal": True, "qkv_proj_bias": False, "out_proj_bias": False}


class MambaSsm(Format):
    name = model_type = "mamba_ssm"
    class_name = "MambaLMHeadModel"
    native = False
    library_name = "mamba-ssm"

    kinds = MAMBA, ATTENTION, MLP
    keys: ClassVar = {
        "vocab_size": ("vocab_size", 50277),
        "d_model": ("d_model", 2560),
        "tie_embeddings": ("tie_embeddings", True),
    }
    translated = INNER_WIDTH | {*SSM_KEYS, "mlp_width", "rotary_fraction", "rotary_base"}
    translated |= {"attn_heads", "attn_kv_heads", "attn_head_dim", "attn_conv"}
    only_value: ClassVar = {"norm_eps": 1e-5, "mlp": "swiglu"}
    constants: ClassVar = {"rms_norm": True}

    embedding = "backbone.embedding"
    layers = "backbone.layers"
    final_norm = "backbone.norm_f"
    modules: ClassVar = Format.modules | {MLP: ("norm2", "mlp.")}
    renamed: ClassVar = {MLP: {"in_proj.weight": "fc1.weight", "out_proj.weight": "fc2.weight"}}

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        if MLP in config.pattern and config.d_mlp % MLP_MULTIPLE:
            return f"model.mlp_width={config.d_mlp}, which is no multiple of {MLP_MULTIPLE}"
        return super().unsupported_shape(config)

    def loading_code(self, config: ModelConfig) -> str:
        return (
            f"from mamba_ssm import {self.class_name}\n\n"
            f'model = {self.class_name}.from_pretrained("path/to/this/folder")'
        )

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, pairs=MLP in config.pattern)

    def depth(self, config: ModelConfig) -> int:
        return 2 if MLP in config.pattern else 1

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        kinds = config.pattern.replace(MLP, "")
        attention = {
            "num_heads": config.query_heads,
            "num_heads_kv": config.kv_heads,
            "head_dim": config.attn_head_dim,
            "d_conv": config.attn_conv,
            "rotary_emb_dim": config.rotary_dim,
            "rotary_emb_base": config.rotary_base,
        }
        explicit = with_defaults_written_out(config)
        ssm = {key: getattr(explicit, ours) for ours, (key, _) in SSM_KEYS.items()}
        return {
            "d_intermediate": config.d_mlp if MLP in config.pattern else 0,
            "n_layer": len(kinds),
            "pad_vocab_size_multiple": 1,
            "ssm_cfg": {"layer": "Mamba2"} | ssm,
            "attn_layer_idx": attention_indices(kinds),
            "attn_cfg": attention | ATTENTION_CONSTANTS if ATTENTION in kinds else {},
            "residual_in_fp32": True,
            "fused_add_norm": True,
        }

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        width, mlp_width = config.d_model, settings.get("d_intermediate", 0)
        kinds = mixers(settings.size("n_layer", 64), settings.get("attn_layer_idx", []))
        multiple = settings.size("pad_vocab_size_multiple", 8)
        return replace(
            config,
            pattern="".join(kind + (MLP if mlp_width else "") for kind in kinds),
            vocab_size=_round_up(config.vocab_size, multiple),
            mlp_width=_round_up(mlp_width, MLP_MULTIPLE) or None,
            **(_read_mamba(settings.section("ssm_cfg"), width) if MAMBA in kinds else {}),
            **(_read_attention(settings.section("attn_cfg"), width) if ATTENTION in kinds else {}),
        )


def _read_mamba(settings: Settings, width: int) -> dict[str, Any]:
    if settings.get("layer", "Mamba1") != "Mamba2":
        raise settings.refusal("layer", '"Mamba2", not Mamba-1')
    found = settings.read(SSM_KEYS)
    settings.require(bias=False, conv_bias=True, D_has_hdim=False, d_ssm=found["expand"] * width)
    settings.require(rmsnorm=True, norm_before_gate=False)
    settings.require_no_step_limit("dt_limit")
    return found


def _read_attention(settings: Settings, width: int) -> dict[str, Any]:
    for key, ours in ATTENTION_CONSTANTS.items():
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
