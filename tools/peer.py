"""mamba_ssm's language model, for the benchmarks that compare with it."""

import torch
from torch import nn

from mamba2_megatron.config.model import ModelConfig


def peer_model(config: ModelConfig, dtype: torch.dtype) -> nn.Module:
    """A pure Mamba-2 model on the GPU, with mamba_ssm's own initial weights."""
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    layer = {
        "layer": "Mamba2",
        "d_state": config.d_state,
        "d_conv": config.d_conv,
        "expand": config.expand,
        "headdim": config.head_dim,
        "ngroups": config.n_groups,
    }
    settings = MambaConfig(
        d_model=config.d_model,
        n_layer=len(config.pattern),
        vocab_size=config.vocab_size,
        ssm_cfg=layer,
        tie_embeddings=config.tie_embeddings,
    )
    return MambaLMHeadModel(settings, device="cuda", dtype=dtype)
