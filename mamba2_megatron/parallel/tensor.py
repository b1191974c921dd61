"""The collectives of tensor and sequence parallelism, which the parallel linear layers call.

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
from mamba2_megatron.parallel.transfer import RunEagerly, all_gather, reduce_scatter

Collective = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TensorParallel:
    group: dist.ProcessGroup | None = None
    sequence: bool = False
    run_eagerly: RunEagerly = operator.call

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def communicate(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        self.run_eagerly(functools.partial(collective, group=self.group), *tensors)

    def gather_input(self, x: Tensor) -> Tensor:
        """Give every rank all the tokens, ahead of a column-parallel matmul."""
        if self.group is None:
            return x
        if self.sequence:
            return _Mirrored.apply(x, self._all_gather, self._reduce_scatter)
        return _Mirrored.apply(x, torch.Tensor.detach, self._all_reduce)

    def reduce_output(self, partial: Tensor) -> Tensor:
        """Sum the outputs of a row-parallel matmul. May overwrite `partial`."""
        if self.group is None:
            return partial
        if self.sequence:
            return _Mirrored.apply(partial, self._reduce_scatter, self._all_gather)
        return _Mirrored.apply(partial, self._all_reduce, torch.Tensor.detach)

    def reduce_output_with(self, partial: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        """`reduce_output`, which also sums one number a token, in fp32 and in the same collective.

        A collective has one dtype. So each rank writes its number as three terms of that dtype,
        in extra columns where all other ranks write zeros. They arrive unrounded.
        """
        high = scalars.to(partial.dtype)
        rest = (scalars - high).detach()
        middle = rest.to(partial.dtype)
        terms = torch.stack([high, middle, (rest - middle).to(partial.dtype)], dim=-1)
        columns = scalar_columns(self.size)
        extra = F.pad(terms, (3 * self.rank, columns - 3 * self.rank - 3))
        summed = self.reduce_output(torch.cat([partial, extra], dim=-1))
        total, all_terms = split_columns(summed, [partial.shape[-1:], (columns,)])
        return total, all_terms.sum(-1, dtype=scalars.dtype)

    def local_tokens(self, values: Tensor) -> Tensor:
        """Of one value for each token (b, T), those of the residual's tokens on this rank."""
        if not self.sequence:
            return values
        return values.reshape(self.size, len(values), -1)[self.rank]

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


def scalar_columns(ranks: int) -> int:
    """How many columns `reduce_output_with` adds. Rows stay aligned to 16 bytes."""
    return -(-3 * ranks // 8) * 8


class _Mirrored(torch.autograd.Function):
    """One collective on the way forward, and its transpose on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        ctx.collective = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient), None, None
