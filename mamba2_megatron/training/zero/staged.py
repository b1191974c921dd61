"""The model under ZeRO 1 and 2, whose weights never move, so that its passes can be CUDA graphs.

DeepSpeed's hooks are Python, and must see each gradient soon after it is found, or ZeRO 2 would
hold them all. So the backward pass is cut into stages of about one bucket of gradients. DeepSpeed
sees one autograd node for each, and inside it the layers compute with aliases of its parameters.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from mamba2_megatron.training.micro_batch import MicroBatch
from mamba2_megatron.training.replay import Rounds
from mamba2_megatron.training.stages import Stages
from mamba2_megatron.training.zero.model import ZeroModel, views


def runs_within(sizes: Sequence[int], limit: int) -> list[range]:
    """Consecutive runs whose sizes add up to at most `limit`, unless one item is larger.

    An item of size 0 never makes a run by itself.
    """
    starts = [0]
    for index, size in enumerate(sizes):
        so_far = sum(sizes[starts[-1] : index])
        if size and so_far and so_far + size > limit:
            starts.append(index)
    return list(map(range, starts, [*starts[1:], len(sizes)]))


class StagedModel(ZeroModel):
    """Call `cut` once DeepSpeed has moved the parameters into its flat buffers."""

    def cut(self, bucket_size: int, rounds: Rounds) -> None:
        self._rounds = rounds
        self._d_residual: Tensor | None = None  # from one stage's backward pass to the next
        self._aliases = self._give_the_layers_aliases()

        # Each parameter belongs to the stage whose backward pass is the last to add to it.
        by_layer = [
            [self._matrices[name] for name in self._matrices if name.startswith(f"{block.prefix}.")]
            for block in self.model.blocks
        ]
        layers = runs_within([sum(map(Tensor.numel, own)) for own in by_layer], bucket_size)
        self._by_stage = [[matrix for index in run for matrix in by_layer[index]] for run in layers]
        self._by_stage[0] += self._matrices["embedding.weight"], *self.flats
        if self.model.lm_head is not None:
            self._by_stage[-1].append(self._matrices["lm_head.weight"])
        self._stages = Stages(self.model, layers, nullcontext, self._statistics, self._z_loss)

    def _give_the_layers_aliases(self) -> dict[nn.Parameter, list[Tensor]]:
        """Return the leaves whose gradients, end to end, are each parameter's."""
        self.matrices = nn.ParameterList(self._matrices.values())  # for DeepSpeed to find
        named = {matrix: {name: matrix} for name, matrix in self._matrices.items()}
        for flat, shapes in zip(self.flats, self._small_shapes, strict=True):
            named[flat] = views(self.exact[flat], shapes)  # type: ignore[assignment]
        for tensors in named.values():
            for name, tensor in tensors.items():
                self._replace(name, tensor.detach().requires_grad_())
        self.model.head_weight.grad_dtype = None  # the loss adds up its chunks in fp32
        return {p: [attrgetter(name)(self.model) for name in names] for p, names in named.items()}

    def forward(self, batch: MicroBatch) -> Tensor:
        """Both results hold the cross-entropy, and have the gradient of what is minimised."""
        if not torch.is_grad_enabled():
            return self._validate(batch)
        self._rounds.begin([batch])
        (fixed,), graph = self._rounds.batches, self._rounds.graph
        graph.call(partial(self._forward, fixed), None)

        loss = batch.losses.copy_(fixed.losses).sum()
        for stage, parameters in enumerate(self._by_stage):
            backward = partial(graph.call, partial(self._backward, fixed, stage), None)
            loss = _Stage.apply(loss, backward, *parameters)
        return loss.expand(2)

    def _forward(self, batch: MicroBatch, _: Tensor | None) -> None:
        head, residual = self.model.head_weight, None
        for stage in range(len(self._by_stage)):
            if stage == len(self._by_stage) - 1:
                head.grad = torch.zeros_like(head, dtype=torch.float32)
            residual = self._stages.forward(batch, stage, residual)

    def _backward(self, batch: MicroBatch, stage: int, _: Tensor | None) -> Tensor:
        """Return the gradients of the stage's parameters, end to end."""
        self._d_residual = self._stages.backward(batch, stage, self._d_residual)
        return torch.cat([self._take_gradient(parameter) for parameter in self._by_stage[stage]])

    def _take_gradient(self, parameter: nn.Parameter) -> Tensor:
        """Flat, and in the parameter's dtype."""
        found = []
        for alias in self._aliases[parameter]:
            found.append((torch.zeros_like(alias) if alias.grad is None else alias.grad).flatten())
            alias.grad = None
        return (found[0] if len(found) == 1 else torch.cat(found)).to(parameter.dtype)


class _Stage(torch.autograd.Function):
    """Passes the loss on, and gives DeepSpeed's parameters the gradients that `backward` finds."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, backward: Callable[[], Tensor], *parameters: Tensor
    ) -> Tensor:
        ctx.find_gradients = backward
        ctx.shapes = [parameter.shape for parameter in parameters]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        runs = ctx.find_gradients().mul_(d_loss).split(list(map(math.prod, ctx.shapes)))
        return d_loss, None, *map(Tensor.view, runs, ctx.shapes)
