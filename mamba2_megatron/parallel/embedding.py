"""The vocab-parallel token embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.torch_internals import sum_by_row


class VocabParallelEmbedding(nn.Embedding):
    """Each tensor-parallel rank holds one run of the rows. Whoever holds it initialises it."""

    def __init__(self, vocab_size: int, width: int, compute: ComputeConfig = PLAIN) -> None:
        super().__init__(vocab_size // compute.tp.size, width)
        self.compute = compute

    def reset_parameters(self) -> None:
        pass

    def forward(self, tokens: Tensor) -> Tensor:
        tp = self.compute.tp
        if tp.group is None:
            return self._look_up(tokens)
        local = tokens - tp.rank * self.num_embeddings
        mine = (local >= 0) & (local < self.num_embeddings)
        return tp.reduce_output(self._look_up(local * mine) * mine[..., None])

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.compute.gradient_accumulation_fusion:
            return _AccumulatingLookUp.apply(tokens, self.weight)
        return F.embedding(tokens, self.weight)


class _AccumulatingLookUp(torch.autograd.Function):
    """Autograd would make a gradient of the whole table for each micro-batch, and an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None]:
        tokens, total = ctx.saved_tensors[0].flatten(), ctx.weight.grad
        # Sum by token into a table with a row for each position, of which equal tokens share one.
        ordered = tokens.sort().values
        rows = torch.searchsorted(ordered, tokens)
        dy = dy.flatten(0, -2).to(total.dtype)
        sums = sum_by_row(dy, rows, len(rows))
        # All but one of a token's rows are zero, so the order of the additions changes no bit.
        total.index_add_(0, ordered, sums)
        return None, None
