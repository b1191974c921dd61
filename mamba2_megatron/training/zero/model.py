"""The language model as ZeRO needs it: one dtype, and every gradient through autograd."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.model.block import Block
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.loss import token_losses
from mamba2_megatron.optim.groups import OptimizerGroup
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.param_spec import ParamSpec, by_parameter, padded_shape


def views(values: Tensor, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Tensors that lie one after another in `values`, which may end in padding."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    runs = values.view(-1)[: sum(sizes)].split(sizes)
    return {name: run.view(shapes[name]) for name, run in zip(shapes, runs, strict=True)}


class ZeroModel(nn.Module):
    """A micro-batch's losses, from parameters that DeepSpeed owns.

    In bf16, ZeRO 1 and 2 round every parameter, which would move a dt_bias of -5 in steps of 0.03.
    So the fp32 weights are packed into flat parameters, which serve only to take gradients.
    The layers compute with `exact`, which the engine copies from DeepSpeed's fp32 masters.

    Args:
        model: on the meta device. Its parameters are replaced.
        groups: of each stored part, by its name. One parameter holds parts of one group.
        allocate: makes a parameter of a given shape, for DeepSpeed to own.

    Attributes:
        parts: the stored parts that lie in each parameter, in order.
        exact: the fp32 values of each flat parameter.
    """

    def __init__(
        self,
        model: LanguageModel,
        groups: Mapping[str, OptimizerGroup],
        allocate: Callable[..., nn.Parameter],
    ) -> None:
        super().__init__()
        self.model = model
        self.parts: dict[nn.Parameter, list[ParamSpec]] = {}
        self.exact: dict[nn.Parameter, Tensor] = {}
        small: dict[OptimizerGroup, dict[str, tuple[int, ...]]] = {}  # shapes by name
        stacked = by_parameter(model.param_specs)
        for name, parts in stacked.items():
            shape = padded_shape(parts)
            group, *others = {groups[part.name] for part in parts}
            if others:
                raise UserError(
                    f"The optimizer treats the parts of {name} differently, and DeepSpeed holds "
                    "them as one. Use parallel.engine=torch."
                )
            if parts[0].dtype == "compute":
                matrix = allocate(*shape)
                self.parts[matrix] = parts
                self._replace(name, matrix)
            else:
                small.setdefault(group, {})[name] = shape
                self._replace(name, None)

        self._small_shapes = list(small.values())
        self.flats = nn.ParameterList()
        for shapes in self._small_shapes:
            self.flats.append(allocate(sum(map(math.prod, shapes.values()))))
            self.parts[self.flats[-1]] = [part for name in shapes for part in stacked[name]]

        # ZeRO 3 gathers a module's weights when it is called, and ours read their children's.
        deepspeed.utils.set_z3_leaf_modules(model, [Block])
        for parameter in (model.embedding.weight, model.head_weight, *self.flats):
            deepspeed.zero.register_external_parameter(self, parameter)

    def forward(self, tokens: Tensor, documents: Tensor | None, scale: float) -> Tensor:
        """`scale` times each row's summed loss, (b,). Back-propagate their plain sum, once."""
        model = self.model
        for flat, shapes in zip(self.flats, self._small_shapes, strict=True):
            values = self.exact[flat] + (flat - flat.detach())  # adds a gradient's path, and zero
            for name, view in views(values, shapes).items():
                self._replace(name, view)

        span = Span.of(documents, tokens.device)
        residual, update = model.embed(tokens[:, :-1]), None
        for layer in model.layers:
            residual, update = layer(residual, update, span)
        hidden, _ = model.norm_f(residual, update, model.head_weight)

        # The loss adds to its weight's `.grad` as it goes, which DeepSpeed's hooks would miss.
        head = model.head_weight.detach()
        if torch.is_grad_enabled():
            head.grad_dtype = torch.float32
            head.grad = torch.zeros_like(head, dtype=torch.float32)
        losses = token_losses(hidden, head, tokens[:, 1:], scale, model.config.vocab_size, model.tp)
        return _WithGradient.apply(losses.sum(dim=1), model.head_weight, head.grad)

    def _replace(self, name: str, value: Tensor | None) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, value)


class _WithGradient(torch.autograd.Function):
    """`losses` as they are. Their backward pass gives `weight` a gradient that is known already."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, weight: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.save_for_backward(None if gradient is None else gradient.to(weight.dtype))
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, ones: Tensor) -> tuple[Tensor, Tensor, None]:
        return ones, ctx.saved_tensors[0], None
