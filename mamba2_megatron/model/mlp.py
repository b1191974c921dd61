"""The MLP layer: SwiGLU or squared ReLU."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model import init
from mamba2_megatron.model.projection import Projection
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.tensor import TensorParallel


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, tp: TensorParallel, recompute: bool = False) -> None:
        super().__init__()
        self.tp, self.recompute, self.gated = tp, recompute, config.mlp == "swiglu"
        rows = dict.fromkeys(["up", "gate"] if self.gated else ["up"], config.d_mlp)
        self.stored = [
            *init.input_projection(rows, config.d_model),
            init.output_projection(config.d_model, config.d_mlp, len(config.pattern)),
        ]
        width = config.d_mlp // tp.size
        self.in_proj = Projection(config.d_model, len(rows) * width)
        self.out_proj = Projection(width, config.d_model)

    def forward(self, u: Tensor, *, span: Span) -> Tensor:
        hidden = self.in_proj(self.tp.enter(u))
        if self.recompute:
            y = checkpoint(self.activate, hidden, use_reentrant=False, preserve_rng_state=False)
        else:
            y = self.activate(hidden)
        return self.tp.leave(self.out_proj(y))

    def activate(self, hidden: Tensor) -> Tensor:
        if not self.gated:
            return F.relu(hidden).square()
        up, gate = hidden.chunk(2, dim=-1)
        return up * F.silu(gate)
