"""How large a model is, and how much arithmetic it does."""

import math

import torch

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.parallel.pipeline import balance


def param_specs(config: ModelConfig) -> list[ParamSpec]:
    """The name and shape of every tensor in a checkpoint. Nothing is allocated."""
    with torch.device("meta"):
        return LanguageModel(config).param_specs


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(part.shape) for part in param_specs(config) if part.role != Role.STATE)


def layer_flops(config: ModelConfig, seq_len: int) -> list[int]:
    """Forward and backward FLOPs a token: of each layer, and last of the LM head."""
    by_letter = {letter: kind.multiply_adds(seq_len) for letter, kind in config.kinds.items()}
    multiply_adds = [
        *map(by_letter.__getitem__, config.pattern),
        config.d_model * config.vocab_size,
    ]
    return [6 * count for count in multiply_adds]


def stage_layers(config: ModelConfig, seq_len: int, stages: int) -> list[range]:
    """The layers of each pipeline stage. The last also has the LM head, and perhaps only that."""
    layers = range(len(config.pattern))
    return [layers[run.start : run.stop] for run in balance(layer_flops(config, seq_len), stages)]


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    return sum(layer_flops(config, seq_len))
