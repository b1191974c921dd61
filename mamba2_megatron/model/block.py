"""One layer of the pattern: a norm, then a mixer, around the fp32 residual."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.config.model import ATTENTION, MLP, ModelConfig
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.norm import add_norm
from mamba2_megatron.model import init
from mamba2_megatron.model.ablation.mixer import AblatedMixer
from mamba2_megatron.model.attention import Attention
from mamba2_megatron.model.mamba2 import Mamba2
from mamba2_megatron.model.mlp import Mlp
from mamba2_megatron.model.projection import caster_of
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.tensor import TensorParallel


class AddNorm(nn.Module):
    """Add the last layer's update to the residual, and normalise the sum, in one pass."""

    def __init__(self, config: ModelConfig, tp: TensorParallel) -> None:
        super().__init__()
        self.eps, self.sequence_parallel = config.norm_eps, tp.sequence
        self.weight = nn.Parameter(torch.empty(config.d_model))
        self.param_specs = replace(
            init.norm_scale("weight", config.d_model), split=None, partial_gradient=tp.sequence
        )

    def forward(
        self,
        residual: Tensor,
        update: Tensor | None,
        consumer: Tensor,
        caster: Caster | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised sum, in the dtype of a matmul with `consumer`, and the sum."""
        device = residual.device.type
        autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else consumer.dtype
        caster = None if self.sequence_parallel else caster  # it will cast all ranks' tokens
        return add_norm(residual, update, self.weight, dtype=dtype, eps=self.eps, caster=caster)


class Block(nn.Module):
    """Takes and returns the residual and an update that is yet to be added to it."""

    def __init__(self, config: ModelConfig, index: int, tp: TensorParallel, recompute: str) -> None:
        super().__init__()
        self.recompute = recompute == "full"
        self.norm = AddNorm(config, tp)
        self.mixer = _mixer(config, index, tp, recompute == "selective")
        self.param_specs = [
            self.norm.param_specs.under("norm"),
            *(part.under("mixer") for part in self.mixer.param_specs),
        ]

    def forward(self, residual: Tensor, update: Tensor | None, span: Span) -> tuple[Tensor, Tensor]:
        if not (self.recompute and torch.is_grad_enabled()):
            return self._forward(residual, update, span)
        if update is not None:
            residual = residual + update  # so that one tensor is kept, not two
        return checkpoint(
            self._forward, residual, None, span, use_reentrant=False, preserve_rng_state=False
        )

    def _forward(
        self, residual: Tensor, update: Tensor | None, span: Span
    ) -> tuple[Tensor, Tensor]:
        in_proj = self.mixer.in_proj
        u, residual = self.norm(residual, update, in_proj.weight, caster_of(in_proj))
        return residual, self.mixer(u, span=span)


def _mixer(
    config: ModelConfig, index: int, tp: TensorParallel, recompute: bool
) -> Mamba2 | Attention | Mlp | AblatedMixer:
    if config.pattern[index] == ATTENTION:
        return Attention(config, tp)  # fused attention already keeps little beside q, k and v
    if config.pattern[index] == MLP:
        return Mlp(config, tp)
    if config.is_ablated:
        return AblatedMixer(config, recompute)
    return Mamba2(
        config.d_model,
        d_state=config.d_state,
        d_conv=config.d_conv,
        expand=config.expand,
        headdim=config.head_dim,
        ngroups=config.n_groups,
        layer_idx=index,
        norm_eps=config.norm_eps,
        residual_branches=len(config.pattern),
        recompute=recompute,
        tp=tp,
    )
