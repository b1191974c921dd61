"""The MLP layer: SwiGLU or squared ReLU."""

from torch import Tensor

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.activation import squared_relu, swiglu
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.model import init
from mamba2_megatron.model.cost import LayerCost, LocalShape
from mamba2_megatron.model.kind import EVERYTHING, LayerKind
from mamba2_megatron.model.mixer import Mixer
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear, input_caster_of

HIDDEN_PARTS = {"swiglu": ("up", "gate"), "relu2": ("up",)}


class Mlp(Mixer):
    takes_chunks = True

    def __init__(self, config: ModelConfig, compute: ComputeConfig) -> None:
        super().__init__()
        self.gated = config.mlp == "swiglu"
        rows = dict.fromkeys(HIDDEN_PARTS[config.mlp], config.d_mlp)
        in_proj = init.input_projection(rows, config.d_model)
        out_proj = init.output_projection(config.d_model, config.d_mlp, len(config.pattern))
        self.param_specs = [*in_proj, *out_proj]
        self.in_proj = ColumnParallelLinear(in_proj, compute)
        self.out_proj = RowParallelLinear(out_proj, compute)

    def forward(self, u: Tensor, context: SequenceContext) -> Tensor:
        return self.out_proj(self.activations(u))

    def activations(self, u: Tensor) -> Tensor:
        hidden = self.in_proj(u)
        if not self.gated:
            return squared_relu(hidden)
        up, gate = split_columns(hidden, [(hidden.shape[-1] // 2,)] * 2)
        return swiglu(up, gate, caster=input_caster_of(self.out_proj))

    def fp8_casters(self) -> tuple[Caster | None, Caster | None]:
        return self.in_proj.input_caster, self.out_proj.output_gradient_caster


class MlpKind(LayerKind):
    letter = "-"
    name = "MLP"
    settings = "mlp", "mlp_width"
    supports = EVERYTHING
    trial_settings = ("mlp_width=256",)

    def build(self, index: int, compute: ComputeConfig) -> Mlp:
        return Mlp(self.config, compute)

    def multiply_adds(self, seq_len: int) -> int:
        config = self.config
        return config.d_model * config.d_mlp * (len(HIDDEN_PARTS[config.mlp]) + 1)

    def check(self) -> None:
        if self.config.mlp not in HIDDEN_PARTS:
            raise UserError(f"model.mlp is {self.config.mlp!r}. Choose swiglu or relu2.")

    def divided_by_tp(self) -> dict[str, int]:
        return {"MLP channels": self.config.d_mlp}

    def new_cache(self, rows: int, capacity: int, like: Tensor) -> None:
        return None

    def cost(self, shape: LocalShape) -> LayerCost:
        (hidden, _), (_, activated) = shape.matrices
        return LayerCost(
            saved=shape.column * hidden + shape.linear_input(activated),
            scratch=shape.column * hidden,
            ops=[shape.elementwise(hidden + activated, 2 * hidden + activated)],
            launching=(0.55e-3, 0.8e-3),
        )

    def architecture(self) -> str | None:
        return "Transformer++" if self.config.mlp == "swiglu" else "Transformer"
