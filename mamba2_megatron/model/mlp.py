"""The MLP layer: SwiGLU or squared ReLU."""

from torch import Tensor, nn

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.activation import squared_relu, swiglu
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.model import init
from mamba2_megatron.model.projection import Projection, caster_of
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.tensor import TensorParallel


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, tp: TensorParallel) -> None:
        super().__init__()
        self.tp, self.gated = tp, config.mlp == "swiglu"
        rows = dict.fromkeys(["up", "gate"] if self.gated else ["up"], config.d_mlp)
        self.param_specs = [
            *init.input_projection(rows, config.d_model),
            init.output_projection(config.d_model, config.d_mlp, len(config.pattern)),
        ]
        width = config.d_mlp // tp.size
        self.in_proj = Projection(config.d_model, len(rows) * width)
        self.out_proj = Projection(width, config.d_model)

    def forward(self, u: Tensor, *, span: Span) -> Tensor:
        hidden = self.in_proj(self.tp.enter(u))
        if self.gated:
            up, gate = split_columns(hidden, [(self.out_proj.in_features,)] * 2)
            y = swiglu(up, gate, caster=caster_of(self.out_proj))
        else:
            y = squared_relu(hidden)
        return self.tp.leave(self.out_proj(y))
