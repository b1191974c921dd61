"""The collectives of tensor and sequence parallelism, which the parallel linear layers call.

Inside a block each rank holds whole heads, and computes on plain tensors. Between blocks each
holds the whole residual (b, T, d) or, with sequence parallelism, its share of the b T tokens.
The tokens travel in consecutive chunks, and a rank's share is one contiguous piece of each, so no
collective needs a transpose. It is shaped (b, T / tp, d), and only ever meets per-token operations.

In the backward pass, collectives run beside the weight gradients in the `backlog`. For the forward
pass, see `chunks`.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.parallel.backlog import Backlog
from mamba2_megatron.parallel.sm_margin import leave_sms_free
from mamba2_megatron.parallel.transfer import (
    AsyncCollective,
    RunEagerly,
    all_gather,
    reduce_scatter,
)

Wait = Callable[[], None]
Transpose = Callable[..., Sequence[Tensor]]  # from a collective's outputs' gradients to its inputs'


@dataclass(frozen=True)
class TensorParallel:
    group: dist.ProcessGroup | None = None
    sequence: bool = False
    run_eagerly: RunEagerly = operator.call
    chunks: int = 1
    sm_margin: int = 0  # multiprocessors that a matmul leaves to a collective beside it
    backlog: Backlog = field(default_factory=Backlog, compare=False)

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def shares(self) -> int:
        """Among how many ranks the residual's tokens are divided."""
        return self.size if self.sequence else 1

    def communicate(self, collective: Callable[..., object], *tensors: Tensor) -> None:
        self.run_eagerly(functools.partial(collective, group=self.group), *tensors)

    def start(self, collective: Callable[..., object], *tensors: Tensor, overlaps: bool) -> Wait:
        """One that `overlaps` nothing stays on this stream, which is quicker."""
        flat = [t.view(-1) for t in tensors]
        if not overlaps:
            self.communicate(collective, *flat)
            return lambda: None
        collective = functools.partial(collective, group=self.group)
        return AsyncCollective(self.run_eagerly, collective, *flat).wait

    def piece_lengths(self, share: int) -> list[int]:
        """How many tokens of a share of that length are in each chunk."""
        count = max(1, min(self.chunks, share))
        return [b - a for a, b in pairwise(share * c // count for c in range(count + 1))]

    def chunk_lengths(self, tokens: int) -> list[int]:
        return [self.shares * n for n in self.piece_lengths(tokens // self.shares)]

    def gather_input(self, x: Tensor) -> Tensor:
        """Give every rank all the tokens, ahead of a column-parallel matmul."""
        if self.group is None:
            return x
        whole = self._all_gather([x.detach()], len(x)) if self.sequence else x.detach()
        return self.as_gathered(whole, [x])

    def reduce_output(self, partial: Tensor) -> Tensor:
        """Sum the outputs of a row-parallel matmul. May overwrite `partial`."""
        if self.group is None:
            return partial
        return self.as_reduced([self._reduce(partial.detach())], [partial])[0]

    def reduce_output_with(self, partial: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        """`reduce_output`, which also sums one number a token, in fp32 and in that collective."""
        columns = self.scalars_to_columns(scalars, partial.dtype)
        summed = self.reduce_output(torch.cat([partial, columns], dim=-1))
        return self.split_scalars(summed, scalars.dtype)

    def scalars_to_columns(self, scalars: Tensor, dtype: torch.dtype) -> Tensor:
        """A collective has one dtype. So each rank writes its number as three terms of that dtype,
        in extra columns where all other ranks write zeros. They arrive unrounded."""
        high = scalars.to(dtype)
        rest = (scalars - high).detach()
        middle = rest.to(dtype)
        terms = torch.stack([high, middle, (rest - middle).to(dtype)], dim=-1)
        return F.pad(terms, (3 * self.rank, scalar_columns(self.size) - 3 * self.rank - 3))

    def split_scalars(self, summed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The output before those columns, and the sum of the numbers in them."""
        columns = scalar_columns(self.size)
        total, terms = split_columns(summed, [(summed.shape[-1] - columns,), (columns,)])
        return total, terms.sum(-1, dtype=dtype)

    def local_tokens(self, values: Tensor) -> Tensor:
        """Of one value for each token (b, T), those of the residual's tokens on this rank."""
        if not self.sequence:
            return values
        chunks = values.flatten().split(self.chunk_lengths(values.numel()))
        pieces = [chunk.view(self.size, -1)[self.rank] for chunk in chunks]
        return torch.cat(pieces).view(len(values), -1)

    # The collectives run outside autograd. These two then tell it of them.

    def as_gathered(self, whole: Tensor, share: Sequence[Tensor]) -> Tensor:
        """`share` is one tensor, or one for each chunk."""
        shapes = [t.shape for t in share]

        def transpose(gradient: Tensor) -> list[Tensor]:
            rows = self._reduce(gradient).flatten(0, 1).split([s[0] * s[1] for s in shapes])
            return [piece.view(shape) for piece, shape in zip(rows, shapes, strict=True)]

        return _Collective.apply([whole], transpose, *share)[0]

    def as_reduced(self, share: list[Tensor], columns: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`share` is as above. It sums the tensors (b, T, ...) in `columns`, side by side."""
        rows, widths = len(columns[0]), [t.shape[-1] for t in columns]

        def transpose(*gradients: Tensor) -> Sequence[Tensor]:
            whole = self._all_gather(gradients, rows) if self.sequence else gradients[0]
            return whole.split(widths, dim=-1)

        return _Collective.apply(share, transpose, *columns)

    def _all_gather(self, share: Sequence[Tensor], rows: int) -> Tensor:
        pieces = [t.contiguous().flatten(0, 1) for t in share]
        tokens = self.size * sum(map(len, pieces))
        if len(pieces) == 1:
            pieces = list(pieces[0].split(self.piece_lengths(tokens // self.size)))
        whole = pieces[0].new_empty(tokens, pieces[0].shape[1])
        self._run(all_gather, zip(whole.split(self.chunk_lengths(tokens)), pieces, strict=True))
        return whole.unflatten(0, (rows, -1))

    def _reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        if not self.sequence:
            self.backlog.launch(leaving=1)  # one is long enough, and the others run faster alone
            # In place: both callers pass the fresh result of a matmul, which nothing else reads.
            self._run(dist.all_reduce, [(x,)])
            return x
        b, T, d = x.shape
        share = x.new_empty(b * T // self.size, d)
        pieces = share.split(self.piece_lengths(len(share)))
        chunks = x.flatten(0, 1).split(self.chunk_lengths(b * T))
        # One matmul is for this collective, and one is left for the all-gather that comes next.
        self.backlog.launch(leaving=2)
        leaving = 1 if len(self.backlog) > 1 else 0
        self._run(reduce_scatter, zip(pieces, chunks, strict=True), leaving)
        return share.unflatten(0, (b, -1))

    def _run(
        self,
        collective: Callable[..., object],
        arguments: Iterable[Sequence[Tensor]],
        leaving: int = 0,
    ) -> None:
        """One collective for each tuple of `arguments`, beside the backlog."""
        overlaps = len(self.backlog) > 0
        waits = [self.start(collective, *tensors, overlaps=overlaps) for tensors in arguments]
        if overlaps:
            with leave_sms_free(self.sm_margin):
                self.backlog.launch(leaving=leaving)
        for wait in waits:
            wait()


NO_TENSOR_PARALLEL = TensorParallel()


def scalar_columns(ranks: int) -> int:
    """How many columns `scalars_to_columns` makes. Rows stay aligned to 16 bytes."""
    return -(-3 * ranks // 8) * 8


def nodes_past_collective(t: Tensor) -> list[Node]:
    """Where the backward pass of `t` first computes: past its collective, if one made it."""
    node: Any = t.grad_fn
    if hasattr(node, "transposed_collective"):
        return [following for following, _ in node.next_functions if following is not None]
    return [] if node is None else [node]


class _Collective(torch.autograd.Function):
    """Its `outputs` have been sent for already, and need not have arrived."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], transpose: Transpose, *_inputs: Tensor) -> Any:
        ctx.transposed_collective = transpose
        # Through `.data`, or autograd would take their arrival for a change in place.
        return tuple(t.data for t in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.transposed_collective(*gradients)
