"""The stock stack for machines with no Transformer Engine, whose layers Megatron's spec requires.

Parameters keep that library's names and order, so a checkpoint moves between the two. It has
no FP8 scales, so Megatron-LM loads it there with `--dist-ckpt-strictness log_unexpected`.
"""

from dataclasses import fields, replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as stock
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.megatron.parameters import home_device


def _norm_parameters(config: TransformerConfig) -> tuple[nn.Parameter, nn.Parameter | None]:
    def filled(value: float) -> Any:
        values = torch.full((config.hidden_size,), value, dtype=config.params_dtype)
        parameter: Any = nn.Parameter(values.to(home_device()))
        parameter.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient
        return parameter

    weight = filled(0 if config.layernorm_zero_centered_gamma else 1)
    weight.is_rmsnorm_weight = config.normalization == "RMSNorm"
    return weight, None if weight.is_rmsnorm_weight else filled(0)


def _normalise(x: Tensor, weight: Tensor, bias: Tensor | None, config: TransformerConfig) -> Tensor:
    x = x.to(weight.dtype)
    if config.layernorm_zero_centered_gamma:
        weight = weight + 1
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, config.layernorm_epsilon)
    return F.layer_norm(x, weight.shape, weight, bias, config.layernorm_epsilon)


class Norm(nn.Module):
    """Megatron's own wrapper of torch's norms refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.weight, self.bias = _norm_parameters(config)

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(x, self.weight, self.bias, self.config)


class NormedColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(self.config)
        # The norm's come first: the distributed optimizer stores its state in this order.
        for name in "weight", "bias":
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        return super().forward(_normalise(x, weight, bias, self.config))


class Stack(stock.module):
    """Older releases hard-code Transformer Engine's final norm."""

    def __init__(
        self, config: TransformerConfig, *, post_layer_norm: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(config, post_layer_norm=False, **kwargs)
        self.post_layer_norm = post_layer_norm
        if self.post_process and post_layer_norm:
            self.final_norm = Norm(config)


class Unavailable:
    def __init__(self, *args: Any, kind: str, **kwargs: Any) -> NoReturn:
        raise UserError(
            f"the layer pattern asks for a {kind}, which needs Transformer Engine: "
            "pip install --no-build-isolation 'transformer_engine[pytorch]'"
        )


def _with(spec: ModuleSpec, **parts: Any) -> ModuleSpec:
    return replace(spec, submodules=replace(spec.submodules, **parts))


def _plain_stack_spec() -> ModuleSpec:
    layers, column, row = stock.submodules, NormedColumnParallelLinear, RowParallelLinear
    mixer = _with(layers.mamba_layer.submodules.mixer, in_proj=column, out_proj=row)
    attention = _with(
        layers.attention_layer.submodules.self_attention,
        linear_qkv=column,
        core_attention=DotProductAttention,
        linear_proj=row,
    )
    mlp, mlp_parts = (
        layers.mlp_layer.submodules.mlp,
        MLPSubmodules(linear_fc1=column, linear_fc2=row),
    )
    # Newer releases build the MLP from a partial.
    mlp = (partial if isinstance(mlp, partial) else replace)(mlp, submodules=mlp_parts)
    kinds = [field.name for field in fields(layers) if field.name.endswith("_layer")]
    chosen = {kind: ModuleSpec(Unavailable, {"kind": kind}) for kind in kinds} | {
        "mamba_layer": _with(layers.mamba_layer, mixer=mixer),
        "attention_layer": _with(layers.attention_layer, self_attention=attention),
        "mlp_layer": _with(layers.mlp_layer, mlp=mlp),
    }
    return ModuleSpec(Stack, submodules=type(layers)(**chosen))


plain_stack_spec = _plain_stack_spec()
