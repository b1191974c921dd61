"""The rows that go through the model together."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.context import NO_CONTEXT_PARALLEL, ContextParallel
from mamba2_megatron.parallel.transfer import to_device


@dataclass(eq=False)
class MicroBatch:
    """This rank's segment of some sequences, on the device."""

    inputs: Tensor  # (b, T)
    targets: Tensor  # (b, T)
    weights: Tensor  # (b, T), of each token's loss
    context: SequenceContext
    losses: Tensor  # (b,) weighted and summed over the segment; written by the last stage

    @property
    def is_packed(self) -> bool:
        return self.context.documents is not None

    def layout(self) -> tuple[object, ...]:
        """Micro-batches that agree in this can share a CUDA graph."""
        return self.inputs.shape, self.is_packed

    def clone(self) -> Self:
        documents = self.context.documents
        return replace(
            self,
            inputs=self.inputs.clone(),
            targets=self.targets.clone(),
            weights=self.weights.clone(),
            context=replace(self.context, documents=documents and documents.clone()),
            losses=self.losses.clone(),
        )

    def copy_(self, other: Self) -> None:
        """Take the content of another of its layout, in the places where a graph reads it."""
        self.inputs.copy_(other.inputs)
        self.targets.copy_(other.targets)
        self.weights.copy_(other.weights)
        if self.context.documents and other.context.documents:
            self.context.documents.copy_(other.context.documents)


def split_batch(
    tokens: Tensor,
    documents: Tensor | None,
    weights: Tensor | float,
    size: int,
    device: torch.device,
    cp: ContextParallel = NO_CONTEXT_PARALLEL,
) -> tuple[list[MicroBatch], Tensor]:
    """Micro-batches of `size` rows, and the tensor (n,) that their losses will fill.

    Tokens are (n, T + 1), and documents and weights (n, T), of whole sequences on the CPU.
    """
    segment = cp.segment(tokens.shape[1] - 1)
    tokens = to_device(tokens[:, segment.start : segment.stop + 1], device)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    if isinstance(weights, Tensor):
        weights = to_device(weights[:, segment].float().contiguous(), device)
    else:
        weights = torch.full(targets.shape, weights, device=device)
    losses = torch.zeros(len(tokens), device=device)
    batches = []
    for start in range(0, len(tokens), size):
        rows = slice(start, start + size)
        context = SequenceContext.of(None if documents is None else documents[rows], device, cp)
        batches.append(
            MicroBatch(inputs[rows], targets[rows], weights[rows], context, losses[rows])
        )
    return batches, losses


def pad_to_most_rows(
    tokens: Tensor, documents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Every rank must join each gather of weights, so the short ones run rows of zeros."""
    most = torch.tensor(len(tokens), device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    pad = partial(nn.functional.pad, pad=(0, 0, 0, int(most) - len(tokens)))
    return pad(tokens), None if documents is None else pad(documents)
