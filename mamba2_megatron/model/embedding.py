"""A token embedding that can add its gradient straight into an fp32 accumulator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Embedding(nn.Embedding):
    """Whoever holds it initialises it. `accumulate_in_place` is as for a `Projection`.

    Autograd would make a gradient of the whole table for each micro-batch, and then an fp32 copy.
    """

    accumulate_in_place = False

    def reset_parameters(self) -> None:
        pass

    def look_up(self, tokens: Tensor) -> Tensor:
        if self.accumulate_in_place:
            return _AccumulatingLookUp.apply(tokens, self.weight)
        return F.embedding(tokens, self.weight)


class _AccumulatingLookUp(torch.autograd.Function):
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
        sums = torch.ops.aten.embedding_dense_backward(dy, rows, len(rows), -1, False)
        # All but one of a token's rows are zero, so the order of the additions changes no bit.
        total.index_add_(0, ordered, sums)
        return None, None
