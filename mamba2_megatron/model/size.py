"""How large a model is, and how much arithmetic it does."""

import math

import torch

from mamba2_megatron.config.model import ATTENTION, MAMBA, MLP, ModelConfig
from mamba2_megatron.model.ablation.mixer import ablated_multiply_adds
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.param_spec import ParamSpec


def param_specs(config: ModelConfig) -> list[ParamSpec]:
    """The name and shape of every tensor in a checkpoint. Nothing is allocated."""
    with torch.device("meta"):
        return LanguageModel(config).param_specs


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(part.shape) for part in param_specs(config))


def layer_flops(config: ModelConfig, seq_len: int) -> list[int]:
    """Forward and backward FLOPs a token: of each layer, and last of the output projection.

    These are the multiply-adds that the model needs, whatever a kernel spends: the projections,
    the recurrence's update and read of its state, and the causal half of attention.
    """
    d, inner = config.d_model, config.d_inner
    projected = 2 * inner + 2 * config.n_groups * config.d_state + config.mamba_heads
    queries, keys = (n * config.attn_head_dim for n in (config.query_heads, config.kv_heads))
    multiply_adds = {
        MAMBA: d * (projected + inner) + 2 * inner * config.d_state,
        ATTENTION: 2 * d * (queries + keys) + queries * seq_len,
        MLP: d * config.d_mlp * (3 if config.mlp == "swiglu" else 2),
    }
    if config.is_ablated:
        multiply_adds[MAMBA] = ablated_multiply_adds(config)
    return [6 * multiply_adds[letter] for letter in config.pattern] + [6 * d * config.vocab_size]


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    return sum(layer_flops(config, seq_len))
