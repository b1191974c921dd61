"""The forward pass's tensor-parallel collectives, a chunk of tokens at a time, beside matmuls.

From one layer's `out_proj` to the next one's `in_proj`, every operation is per token. So four
chunks go through them like this, where each norm runs just before its chunk's all-gather:

    matmuls   out 0   out 1   out 2   out 3   in 0    in 1    in 2    in 3
    links             RS 0    RS 1    AG 0    AG 1    AG 2    AG 3
                                      RS 2    RS 3

A matmul beside a collective has fewer multiprocessors. So if one is wide enough to hide two, then
"out 0" and "out 1" become one matmul that runs alone, as do "in 2" and "in 3".

A linear layer that is given, or must return, a plain tensor runs its half of all this by itself.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.parallel.sm_margin import leave_sms_free
from mamba2_megatron.parallel.tensor import TensorParallel, Wait
from mamba2_megatron.parallel.transfer import all_gather, reduce_scatter


def _slices(lengths: list[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise([0, *accumulate(lengths)])]


def _span(slices: list[slice]) -> slice:
    return slice(slices[0].start, slices[-1].stop)


def _chunks_alone(chunks: int, is_wide: bool) -> int:
    """How many chunks the matmul at an end of the pipeline takes, with no collective beside it."""
    return 2 if is_wide and chunks >= 4 else 1


class Reduction:
    """Fills `partial` (b T, d) by `multiply(rows)`, and sums it over the ranks into `total`."""

    def __init__(
        self,
        tp: TensorParallel,
        partial: Tensor,
        multiply: Callable[[slice], object],
        is_wide: bool,
    ) -> None:
        self._tp = tp
        self._multiply = multiply
        self._rows = _slices(tp.chunk_lengths(len(partial)))
        self.total = partial
        if tp.sequence:
            self.total = partial.new_empty(len(partial) // tp.size, partial.shape[1])
        self.pieces = self.total.split(tp.piece_lengths(len(self.total)))
        self._unsent = [partial[rows] for rows in self._rows]
        self._alone = _chunks_alone(len(self.pieces), is_wide)
        self._multiplied = 0
        self._waits: list[Wait] = []
        self._arrived = 0

    def multiply(self, chunks: int) -> None:
        """Up to that many. Each matmul runs beside the sending of the chunks before."""
        while self._multiplied < min(chunks, len(self.pieces)):
            self.send()
            first = self._multiplied
            self._multiplied = first + 1 if first else self._alone
            with leave_sms_free(self._tp.sm_margin if first else 0):
                self._multiply(_span(self._rows[first : self._multiplied]))

    def send(self) -> None:
        """All that has been multiplied."""
        for piece in self.pieces[len(self._waits) : self._multiplied]:
            chunk, overlaps = self._unsent.pop(0), len(self.pieces) > 1
            if self._tp.sequence:
                self._waits.append(self._tp.start(reduce_scatter, piece, chunk, overlaps=overlaps))
            else:
                self._waits.append(self._tp.start(dist.all_reduce, chunk, overlaps=overlaps))
        if not self._unsent:
            self._multiply = lambda _: None  # which frees its operands

    def wait(self, chunks: int) -> None:
        """Until that many `pieces` hold their sums."""
        if len(self._waits) < chunks:
            self.multiply(chunks)
            self.send()
        for wait in self._waits[self._arrived : chunks]:
            wait()
            self._arrived += 1


class ChunkedOutput:
    """What a `RowParallelLinear` returns to a `Block`: its output, of which some is still to come.

    Args:
        pieces: those of the `reduction`, as autograd knows them: (1, tokens, d) each.
        then: a per-token function, for each piece once it has arrived.
        rows: b, of the whole output's shape.
    """

    def __init__(
        self,
        reduction: Reduction,
        pieces: Sequence[Tensor],
        then: Callable[[Tensor], Tensor],
        rows: int,
    ) -> None:
        self.reduction = reduction
        self.pieces = pieces
        self._then = then
        self.rows = rows
        # The last matmul is kept back, to run beside the next layer's first all-gather.
        reduction.multiply(len(pieces) - 1)

    def take(self, chunk: int) -> Tensor:
        self.reduction.wait(chunk + 1)
        return self._then(self.pieces[chunk])

    def whole(self) -> Tensor:
        self.reduction.wait(len(self.pieces))
        return join(list(map(self.take, range(len(self.pieces)))), self.rows)


def join(pieces: Sequence[Tensor], rows: int) -> Tensor:
    """(1, tokens, d) each -> (rows, -1, d)."""
    return torch.cat(list(pieces), dim=1).view(rows, -1, pieces[0].shape[-1])


class ChunkedInput:
    """What a `Block` gives to a `ColumnParallelLinear`: its input, of which some is still to come.

    Args:
        rows: b, of the whole input's shape.
        lengths: of this rank's piece of each chunk.
        piece: computes one of them, (1, tokens, d), from its number.
    """

    def __init__(
        self, tp: TensorParallel, rows: int, lengths: list[int], piece: Callable[[int], Tensor]
    ) -> None:
        self._tp = tp
        self._piece = piece
        self.rows = rows
        self._lengths = lengths
        self.chunks = _slices([tp.size * n for n in lengths])
        self.pieces: list[Tensor] = []
        self._waits: list[Wait] = []

    @classmethod
    def of(cls, tp: TensorParallel, share: Tensor) -> "ChunkedInput":
        """Autograd does not follow its `pieces`."""
        tokens = share.detach().flatten(0, 1)[None]
        lengths = tp.piece_lengths(tokens.shape[1])
        return cls(tp, len(share), lengths, tokens.split(lengths, dim=1).__getitem__)

    def repeater(self) -> Callable[[], "ChunkedInput"]:
        """What makes another like it, once it has been read. That keeps only this rank's pieces."""
        arguments = self._tp, self.rows, self._lengths, self.pieces.__getitem__
        return lambda: ChunkedInput(*arguments)

    def follow(self, previous: Reduction) -> None:
        """Fit the first all-gathers between the last steps of the output that this is made from.

        A link serves collectives in order, and those are the ones that a matmul needs sooner.
        """
        self.send(1)
        previous.multiply(len(self.chunks))
        self.send(2)
        previous.send()

    def send(self, chunks: int) -> None:
        """Up to that many."""
        for rows in self.chunks[len(self.pieces) : chunks]:
            self.pieces.append(piece := self._piece(len(self.pieces)))
            if rows.start == 0:
                self._whole = piece.new_empty(self.chunks[-1].stop, piece.shape[-1])
            tensors = self._whole[rows], piece.detach().contiguous()
            self._waits.append(self._tp.start(all_gather, *tensors, overlaps=len(self.chunks) > 1))

    def gather(self, multiply: Callable[[Tensor, slice], object], is_wide: bool) -> Tensor:
        """Call `multiply(tokens, rows)` on each chunk as the next arrives. Return all (b T, d)."""
        count = len(self.chunks)
        bounds = [*range(count - _chunks_alone(count, is_wide) + 1), count]
        for first, stop, next_stop in zip(bounds, bounds[1:], [*bounds[2:], count], strict=False):
            self.send(next_stop)
            for wait in self._waits[first:stop]:
                wait()
            rows = _span(self.chunks[first:stop])
            with leave_sms_free(self._tp.sm_margin if stop < count else 0):
                multiply(self._whole[rows], rows)
        return self._whole
