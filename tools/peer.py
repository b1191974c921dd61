"""mamba_ssm's language model, for the benchmarks that compare with it."""

import torch
from torch import nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats import format_for_export


def peer_model(config: ModelConfig, dtype: torch.dtype) -> nn.Module:
    """A pure Mamba-2 model on the GPU, with mamba_ssm's own initial weights."""
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    settings = MambaConfig(**format_for_export(config, "mamba_ssm").write(config))
    return MambaLMHeadModel(settings, device="cuda", dtype=dtype)
