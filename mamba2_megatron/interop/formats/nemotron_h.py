"""transformers' NemotronH: any pattern, with squared ReLU, a sigmoid router and no positions."""

from dataclasses import replace
from typing import Any, ClassVar

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import INNER_WIDTH, SEPARATE_PROJECTIONS, Format
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, EXPERTS, MAMBA, MLP
from mamba2_megatron.interop.formats.rows import Rows
from mamba2_megatron.interop.formats.serving import Unserved, vocabulary_unserved
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.parallel.param_spec import ParamSpec

LAYER_TYPES = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}
ROUTER = {"norm_topk_prob": True, "n_shared_experts": 1}  # that ours fixes


class NemotronH(Format):
    name = "NemotronH"
    class_name = "NemotronHForCausalLM"
    model_type = "nemotron_h"

    kinds = MAMBA, ATTENTION, MLP, EXPERTS
    keys: ClassVar = {
        "vocab_size": ("vocab_size", 131072),
        "d_model": ("hidden_size", 4096),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "d_state": ("ssm_state_size", 128),
        "mamba_heads": ("mamba_num_heads", 128),
        "head_dim": ("mamba_head_dim", 64),
        "n_groups": ("n_groups", 8),
        "d_conv": ("conv_kernel", 4),
        "attn_heads": ("num_attention_heads", 32),
        "attn_kv_heads": ("num_key_value_heads", 8),
        "attn_head_dim": ("head_dim", 128),
        "mlp_width": ("intermediate_size", 21504),
    }
    expert_keys: ClassVar = {
        "experts": ("n_routed_experts", 8),
        "top_k": ("num_experts_per_tok", 2),
        "expert_width": ("moe_intermediate_size", 7688),
        "shared_width": ("moe_shared_expert_intermediate_size", 7688),
        "routed_scale": ("routed_scaling_factor", 1.0),
    }
    translated = INNER_WIDTH | {"tie_embeddings", "rotary_base", "moe.latent_width"}
    only_value: ClassVar = {"rotary_fraction": 0.0, "mlp": "relu2", "moe.router": "sigmoid"}
    constants: ClassVar = {
        "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2",
        "use_conv_bias": True,
        **dict.fromkeys(["use_bias", "mlp_bias", "attention_bias", "mamba_proj_bias"], False),
    }

    embedding = "backbone.embeddings"
    layers = "backbone.layers"
    final_norm = "backbone.norm_f"
    renamed: ClassVar = SEPARATE_PROJECTIONS | {
        EXPERTS: {
            "router.weight": "gate.weight",
            "router.expert_bias": "gate.e_score_correction_bias",
            "experts.in_proj": "experts.up_proj",
            "experts.out_proj": "experts.down_proj",
            "shared.in_proj.weight": "shared_experts.up_proj.weight",
            "shared.out_proj.weight": "shared_experts.down_proj.weight",
            "latent_in.weight": "fc1_latent_proj.weight",
            "latent_out.weight": "fc2_latent_proj.weight",
        }
    }
    aliases: ClassVar = {"model.": "backbone.", "backbone.embedding.": "backbone.embeddings."}
    dropped: ClassVar = {"mtp.": "multi-token prediction"}

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        """It takes any inner width."""
        return None

    def fit(self, config: ModelConfig) -> Fitted:
        return fit(config, attention=True, untied=True)

    def stored_as(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The files have a tensor for each expert, which transformers' modules stack."""
        [name] = super().stored_as(name, shape)
        module, _, matrix = name.rpartition(".")
        if not module.endswith(".experts") or not shape:
            return [name]
        return [f"{module}.{expert}.{matrix}.weight" for expert in range(shape[0])]

    def caveats(self, fitted: Fitted) -> list[str]:
        found = super().caveats(fitted)
        if not self.least_transformers(fitted.config):
            found.insert(0, "It needs transformers 5: version 4 has no NemotronH.")
        return found

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        if MLP in config.pattern and EXPERTS in config.pattern:
            return Unserved("it cannot mix MLP and mixture-of-experts layers")
        return vocabulary_unserved(config, 8)

    def llama_cpp_evidence(self, config: ModelConfig) -> str:
        found = super().llama_cpp_evidence(config)
        if EXPERTS in config.pattern:
            return found
        return f"{found} Convert it under transformers 4.57.6: under 5, the result does not load."

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        written = {
            "hybrid_override_pattern": config.pattern,
            "num_hidden_layers": len(config.pattern),
            "tie_word_embeddings": False,
            "expand": max(config.d_inner // config.d_model, 1),  # which it does not read
            "time_step_min": 0.0,  # some versions clamp the step size there
            "rms_norm_eps": config.norm_eps,  # for llama.cpp
        }
        if (
            EXPERTS not in config.pattern
        ):  # llama.cpp takes any mention of experts for a sparse model
            return written
        one_group = {"n_group": 1, "topk_group": 1}
        return written | ROUTER | one_group | {"moe_latent_size": config.moe.latent_width}

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        settings.require(mamba_conv_bias=True, sliding_window=None)
        settings.require(attention_dropout=0, hidden_dropout=0)
        for key in ("time_step_limit", "mamba_dt_limit"):
            settings.require_no_step_limit(key)
        config = replace(
            config,
            pattern=_read_pattern(settings),
            tie_embeddings=False,  # the class ignores tie_word_embeddings
            # Older names.
            n_groups=settings.size("mamba_n_groups", config.n_groups),
            d_conv=settings.size("mamba_d_conv", config.d_conv),
            attn_head_dim=settings.size("head_dim", settings.size("attention_head_dim", 128)),
        )
        if config.d_inner % config.d_model == 0:
            config = replace(config, expand=config.d_inner // config.d_model, mamba_heads=None)
        if EXPERTS not in config.pattern:
            return config
        settings.require(**ROUTER)
        if settings.size("topk_group", 1) != settings.size("n_group", 1):
            raise settings.refusal("n_group", "routing among all the experts: topk_group = n_group")
        latent_width = settings.get("moe_latent_size", 0) or None
        return replace(config, moe=replace(self._read_experts(settings), latent_width=latent_width))

    def _stack(
        self, stacks: dict[str, list[Rows]], name: str, part: ParamSpec, config: ModelConfig
    ) -> None:
        if ".experts." not in part.name:
            super()._stack(stacks, name, part, config)
            return
        for expert, own_name in enumerate(self.stored_as(name, part.shape)):
            rows = Rows.of(part, range(expert, expert + 1))
            stacks[own_name] = [rows._replace(shape=part.shape[1:])]


def _read_pattern(settings: Settings) -> str:
    key = "layer_types" if "layer_types" in settings.values else "layers_block_type"
    pattern = settings.letters(key, LAYER_TYPES) or settings.get("hybrid_override_pattern", "")
    if not pattern or set(pattern) - set(LAYER_TYPES.values()):
        raise settings.refusal("hybrid_override_pattern", "the letters M, *, - and E")
    return pattern
