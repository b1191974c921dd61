"""The rows that go through the model together."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mamba2_megatron.parallel.context import Span


@dataclass
class MicroBatch:
    """This rank's span of some sequences."""

    inputs: Tensor
    targets: Tensor
    span: Span
    scale: float  # of each token's loss
    losses: Tensor  # (b,) scaled and summed over the span; written by the last stage

    def kind(self) -> tuple[object, ...]:
        return self.inputs.shape, self.scale, self.span.seq_idx is None

    def clone(self) -> "MicroBatch":
        inputs, targets, *packing = (t.clone() for t in self._given())
        seq_idx, carried = packing or (None, None)
        span = replace(
            self.span, seq_idx=seq_idx, carried=carried, documents=copy(self.span.documents)
        )
        return replace(self, inputs=inputs, targets=targets, span=span, losses=self.losses.clone())

    def become(self, other: "MicroBatch") -> None:
        """Take the tokens of another of its kind, in the places where a recording reads them."""
        for target, source in zip(self._given(), other._given(), strict=True):
            target.copy_(source)
        if (ours := self.span.documents) and (theirs := other.span.documents):
            ours.lengths, ours.offsets = theirs.lengths, theirs.offsets

    def _given(self) -> list[Tensor]:
        tensors = self.inputs, self.targets, self.span.seq_idx, self.span.carried
        return [t for t in tensors if t is not None]


def pad_to_most_rows(
    tokens: Tensor, documents: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Every rank must join each gather of weights, so the short ones run rows of zeros."""
    most = torch.tensor(len(tokens), device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    pad = partial(nn.functional.pad, pad=(0, 0, 0, int(most) - len(tokens)))
    return pad(tokens), None if documents is None else pad(documents)
