"""Tensor and sequence parallelism: one collective as a block is entered, and one as it is left.

Inside a block each rank holds whole heads, and computes on plain tensors. Between blocks each
holds the whole residual (b, T, d) or, with sequence parallelism, its share of the b T tokens.
That share is one contiguous run, so no collective needs a transpose. It is shaped (b, T / tp, d),
and only ever meets per-token operations.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.parallel.transfer import OnHost, all_gather, reduce_scatter

Collective = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TensorParallel:
    group: dist.ProcessGroup | None = None
    sequence: bool = False
    on_host: OnHost = operator.call

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def communicate(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        self.on_host(functools.partial(collective, group=self.group), *tensors)

    def enter(self, x: Tensor) -> Tensor:
        """Give every rank all the tokens, ahead of a column-parallel projection."""
        if self.group is None:
            return x
        if self.sequence:
            return _Mirrored.apply(x, self._all_gather, self._reduce_scatter)
        return _Mirrored.apply(x, torch.Tensor.detach, self._all_reduce)

    def leave(self, partial: Tensor) -> Tensor:
        """Sum the outputs of a row-parallel projection. May overwrite `partial`."""
        if self.group is None:
            return partial
        if self.sequence:
            return _Mirrored.apply(partial, self._reduce_scatter, self._all_gather)
        return _Mirrored.apply(partial, self._all_reduce, torch.Tensor.detach)

    def leave_with(self, partial: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        """`leave`, which also sums one fp32 number a token, in fp32 and in the same collective.

        A collective has one dtype. So each rank writes its number as three terms of that dtype,
        in extra columns where all other ranks write zeros. They arrive unrounded.
        """
        high = scalars.to(partial.dtype)
        rest = (scalars - high).detach()
        middle = rest.to(partial.dtype)
        terms = torch.stack([high, middle, (rest - middle).to(partial.dtype)], dim=-1)
        columns = -(-3 * self.size // 8) * 8  # rows stay aligned to 16 bytes
        extra = F.pad(terms, (3 * self.rank, columns - 3 * self.rank - 3))
        summed = self.leave(torch.cat([partial, extra], dim=-1))
        total, all_terms = split_columns(summed, [partial.shape[-1:], (columns,)])
        return total, all_terms.sum(-1, dtype=scalars.dtype)

    def embed(self, tokens: Tensor, look_up: Callable[[Tensor], Tensor], vocab_size: int) -> Tensor:
        """Look up `tokens` in a table of which this rank holds one run of rows."""
        if self.group is None:
            return look_up(tokens)
        rows = vocab_size // self.size
        local = tokens - self.rank * rows
        mine = (local >= 0) & (local < rows)
        return self.leave(look_up(local * mine) * mine[..., None])

    def _all_reduce(self, x: Tensor) -> Tensor:
        # In place: both callers pass the fresh result of a matmul, which nothing else reads.
        x = x.detach().contiguous()
        self.communicate(dist.all_reduce, x)
        return x

    def _all_gather(self, x: Tensor) -> Tensor:
        b, T, d = x.shape
        whole = x.new_empty(b, T * self.size, d)
        self.communicate(all_gather, whole.view(-1), x.contiguous().view(-1))
        return whole

    def _reduce_scatter(self, x: Tensor) -> Tensor:
        b, T, d = x.shape
        share = x.new_empty(b, T // self.size, d)
        self.communicate(reduce_scatter, share.view(-1), x.contiguous().view(-1))
        return share


NO_TENSOR_PARALLEL = TensorParallel()


class _Mirrored(torch.autograd.Function):
    """One collective on the way forward, and its transpose on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.collective = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient), None, None
