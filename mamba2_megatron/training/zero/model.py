"""The language model as ZeRO needs it: one dtype, and every gradient through autograd."""

import math
from collections.abc import Callable, Mapping

import deepspeed
import torch
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.model.block import Block
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.optim.groups import OptimizerGroup
from mamba2_megatron.parallel.param_spec import ParamSpec, Role, by_parameter, padded_shape
from mamba2_megatron.training.micro_batch import MicroBatch
from mamba2_megatron.training.statistics import LayerStatistics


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
        exact: the fp32 values of each flat parameter, at a fixed address.
    """

    def __init__(
        self,
        model: LanguageModel,
        groups: Mapping[str, OptimizerGroup],
        allocate: Callable[..., nn.Parameter],
        statistics: LayerStatistics,
        z_loss: float,
    ) -> None:
        super().__init__()
        self.model = model
        self._statistics = statistics
        self._z_loss = z_loss
        self._matrices: dict[str, nn.Parameter] = {}
        self.parts: dict[nn.Parameter, list[ParamSpec]] = {}
        self.exact: dict[nn.Parameter, Tensor] = {}
        small: dict[OptimizerGroup, dict[str, tuple[int, ...]]] = {}  # shapes by name
        stacked = by_parameter(model.param_specs)
        for name, parts in stacked.items():
            if parts[0].role == Role.STATE:
                raise UserError(
                    f"DeepSpeed cannot hold the state {name}. Use parallel.engine=torch."
                )
            shape = padded_shape(parts)
            group, *others = {groups[part.name] for part in parts}
            if others:
                raise UserError(
                    f"The optimizer treats the parts of {name} differently, and DeepSpeed holds "
                    "them as one. Use parallel.engine=torch."
                )
            if parts[0].dtype == "compute":
                matrix = self._matrices[name] = allocate(*shape)
                self.parts[matrix] = parts
                self._replace(name, matrix)
            else:
                small.setdefault(group, {})[name] = shape
                self._replace(name, None)

        self._small_shapes = list(small.values())
        self.flats = nn.ParameterList()
        for shapes in self._small_shapes:
            size = sum(map(math.prod, shapes.values()))
            flat = allocate(size)
            self.flats.append(flat)
            self.parts[flat] = [part for name in shapes for part in stacked[name]]
            self.exact[flat] = flat.new_zeros(size, dtype=torch.float32)

        # ZeRO 3 gathers a module's weights when it is called, and ours read their children's.
        deepspeed.utils.set_z3_leaf_modules(model, [Block])
        for parameter in (model.embedding.weight, model.head_weight, *self.flats):
            deepspeed.zero.register_external_parameter(self, parameter)

    def forward(self, batch: MicroBatch) -> Tensor:
        """Return (2,): what to minimise, and the cross-entropy.

        Each row's cross-entropy is left in `batch.losses`, which is all that validation needs.
        """
        model, statistics = self.model, self._statistics
        for flat, shapes in zip(self.flats, self._small_shapes, strict=True):
            values = self.exact[flat] + (flat - flat.detach())  # adds a gradient's path, and zero
            for name, view in views(values, shapes).items():
                self._replace(name, view)

        if not torch.is_grad_enabled():
            return self._validate(batch)
        hidden = model.run_layers(model.embed(batch.inputs), batch.context)
        loss, cross_entropy, z_loss, row_losses = model.cross_entropy(
            hidden, batch.targets, batch.weights, self._z_loss
        )
        batch.losses.copy_(row_losses)
        if z_loss is not None:
            statistics.add_z_loss(z_loss)
        aux_loss = model.aux_loss(hidden, batch.weights)
        statistics.add(aux_loss, hidden.statistics)
        return torch.stack([loss if aux_loss is None else loss + aux_loss, cross_entropy])

    def _validate(self, batch: MicroBatch) -> Tensor:
        model = self.model
        hidden = model.run_layers(model.embed(batch.inputs), batch.context)
        found = model.token_losses(model.head_input(hidden), batch.targets, batch.weights)
        torch.sum(found.losses, dim=1, out=batch.losses)
        return batch.losses.sum()

    def _replace(self, name: str, value: Tensor | None) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        delattr(module, attribute)
        setattr(module, attribute, value)
