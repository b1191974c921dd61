"""One micro-batch's forward and backward pass through one pipeline stage, or the whole model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mamba2_megatron.model.block import Hidden
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.loss import TokenLosses
from mamba2_megatron.training.micro_batch import MicroBatch
from mamba2_megatron.training.statistics import LayerStatistics


class _InFlight(NamedTuple):
    """From a forward pass to its backward pass. Edges, unlike tensors, keep no memory."""

    received: Tensor | None
    output: GradientEdge
    d_output: Tensor | None  # on the last stage, where the loss has found it already
    aux_loss: GradientEdge | None


class Stages:
    """`layers` are those of every stage, though this rank has the weights of only some."""

    def __init__(
        self,
        model: LanguageModel,
        layers: list[range],
        around_backward: Callable[[], AbstractContextManager[None]],
        statistics: LayerStatistics,
        z_loss: float,
    ) -> None:
        self._model = model
        self._layers = layers
        self._around_backward = around_backward
        self._statistics = statistics
        self._z_loss = z_loss
        self._in_flight: dict[tuple[MicroBatch, int], _InFlight] = {}

    def residual_shape(self, batch: MicroBatch) -> tuple[int, ...]:
        """Of what one stage sends to the next."""
        return *self._model.tp.local_tokens(batch.weights).shape, self._model.config.d_model

    @torch.enable_grad()
    def forward(self, batch: MicroBatch, stage: int, received: Tensor | None) -> Tensor | None:
        """Return the residual for the next stage, if there is one."""
        received = None if received is None else received.detach().requires_grad_()
        hidden = self._run_layers(batch, stage, received)
        aux_loss = self._model.aux_loss(hidden, batch.weights)
        self._statistics.add(aux_loss, hidden.statistics)
        if self._is_last(stage):
            output = self._model.head_input(hidden)
            d_output = self._losses(batch, output, self._model.head_weight.grad).d_hidden
        else:
            output, d_output = hidden.summed(), None
        aux_edge = None if aux_loss is None else get_gradient_edge(aux_loss)
        self._in_flight[batch, stage] = _InFlight(
            received, get_gradient_edge(output), d_output, aux_edge
        )
        return None if self._is_last(stage) else output.detach()

    def backward(self, batch: MicroBatch, stage: int, gradient: Tensor | None) -> Tensor | None:
        """From the gradient of the stage's output, return that of its input."""
        received, output, d_output, aux_loss = self._in_flight.pop((batch, stage))
        roots, gradients = [output], [gradient if d_output is None else d_output]
        if aux_loss is not None:
            roots.append(aux_loss)
            gradients.append(batch.weights.new_ones(()))
        with self._around_backward(), self._model.tp.backlog.open():
            torch.autograd.backward(roots, gradients)
        return None if received is None else received.grad

    def evaluate(self, batch: MicroBatch, stage: int, received: Tensor | None) -> Tensor:
        """`forward`, with no backward pass to follow."""
        hidden = self._run_layers(batch, stage, received)
        if not self._is_last(stage):
            return hidden.summed()
        return self._losses(batch, self._model.head_input(hidden), None).losses

    def _is_last(self, stage: int) -> bool:
        return stage == len(self._layers) - 1

    def _run_layers(self, batch: MicroBatch, stage: int, received: Tensor | None) -> Hidden:
        model = self._model
        return model.run_layers(
            model.embed(batch.inputs) if received is None else received,
            batch.context,
            self._layers[stage],
        )

    def _losses(self, batch: MicroBatch, head_input: Tensor, d_head: Tensor | None) -> TokenLosses:
        model = self._model
        z_loss = 0.0 if d_head is None else self._z_loss  # validation has none
        found = model.token_losses(head_input, batch.targets, batch.weights, d_head, z_loss)
        if found.z_losses is not None:
            self._statistics.add_z_loss(model.tp.local_tokens(found.z_losses).sum())
        torch.sum(found.losses, dim=1, out=batch.losses)
        return found
