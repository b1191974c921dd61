"""From Megatron's order of tokens to rows that `mix` can scan.

Megatron's activations are (T, b, width). Under context parallelism it balances attention's work
by a zig-zag: a sequence is cut into 2 cp pieces, and rank r holds pieces r and 2 cp - 1 - r.

    rank     0  1  2
    early    0  1  2    the state climbs the ranks,
    late     5  4  3    and comes back down

A rank's two pieces become separate rows, so no token moves. Packed documents are each zig-zagged
by themselves, which would take a state for every document. Their tokens are regrouped instead,
into one consecutive segment a rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.context import ContextParallel
from mamba2_megatron.parallel.documents import PackedDocuments
from mamba2_megatron.parallel.transfer import exchange


@dataclass(frozen=True)
class Rows:
    context: SequenceContext
    pieces: int = 1  # how many rows each sequence makes on this rank
    regrouping: "_Regrouping | None" = None

    @classmethod
    def of(
        cls, length: int, group: dist.ProcessGroup | None, zigzag: bool, offsets: Tensor | None
    ) -> "Rows":
        """For `length` tokens on each rank. Documents start at `offsets` in the whole sequence."""
        if offsets is not None:
            regrouping = _Regrouping.of(length, group, offsets) if group and zigzag else None
            context = SequenceContext(_documents(length, group, offsets), ContextParallel(group))
            return cls(context, regrouping=regrouping)
        if group and zigzag:
            return cls(SequenceContext(cp=_ZigZag(group)), pieces=2)
        return cls(SequenceContext(cp=ContextParallel(group)))

    def enter(self, x: Tensor) -> Tensor:
        """(T, b, width) -> (pieces b, T / pieces, width)."""
        if self.regrouping:
            x = _Regroup.apply(x, self.regrouping, False)
        return self._transpose(x)

    def leave(self, y: Tensor) -> Tensor:
        """The way back."""
        y = self._transpose(y)
        return _Regroup.apply(y, self.regrouping, True) if self.regrouping else y

    def _transpose(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.pieces, -1)).transpose(1, 2).contiguous().flatten(0, 1)


@dataclass(frozen=True)
class _ZigZag(ContextParallel):
    """The first half of the rows are early pieces, and the second half are the late ones."""

    group: dist.ProcessGroup

    def shift(self, x: Tensor, onward: int) -> Tensor:
        first, second = x.chunk(2)[::onward]
        arrived = [super().shift(first, 1), super().shift(second, -1)]
        if self._at_the_turn:
            arrived[1] = first
        return torch.cat(arrived[::onward])

    def relay_state(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor:
        """Gradients take the same path, with the late pieces on the way up."""
        rank, entering = self.group.rank(), local.new_zeros(local.shape)
        halves = list(zip(entering.chunk(2), decay.chunk(2), local.chunk(2), strict=True))
        up, down = reversed(halves) if reverse else halves
        for (state, half_decay, half_local), onward in (up, 1), (down, -1):
            exchange(self.group, receive=(state, rank - onward))
            leaving = torch.addcmul(half_local, half_decay[..., None, None], state).contiguous()
            exchange(self.group, send=(leaving, rank + onward))
            if self._at_the_turn and onward == 1:
                down[0].copy_(leaving)
        return entering

    @property
    def _at_the_turn(self) -> bool:
        return self.group.rank() == self.group.size() - 1


def _documents(length: int, group: dist.ProcessGroup | None, offsets: Tensor) -> PackedDocuments:
    """Computed on the device, so that nothing waits and a CUDA graph can record it.

    Tokens past the last offset are padding, and count as one more document.
    """
    start = group.rank() * length if group else 0
    positions = torch.arange(start - 1, start + length, device=offsets.device).clamp(min=0)
    documents = torch.searchsorted(offsets, positions, right=True, out_int32=True) - 1
    before = documents[:1]
    return PackedDocuments((documents[1:] - before)[None], carried=start - offsets[before])


@dataclass(frozen=True)
class _Regrouping:
    """One all-to-all, from zig-zagged documents to consecutive segments."""

    group: dist.ProcessGroup
    sent: list[int]  # how many tokens go to each rank. A rank holds its own in ascending order.
    received: list[int]
    places: Tensor  # (T,) where each received token belongs in this rank's segment

    @classmethod
    def of(cls, length: int, group: dist.ProcessGroup, offsets: Tensor) -> "_Regrouping":
        rank, ranks = group.rank(), group.size()
        total, pieces = length * ranks, 2 * ranks
        edges = torch.cat([offsets, offsets.new_full((1,), total)]).long().clamp(max=total)
        if uneven := [size for size in edges.diff().tolist() if size % pieces]:
            raise UserError(
                f"with {ranks} context ranks, each packed document must be padded to a multiple "
                f"of {pieces} tokens, but cu_seqlens holds one of {uneven[0]}"
            )
        each = torch.arange(pieces, device=offsets.device)
        holder_of_piece = torch.minimum(each, pieces - 1 - each).repeat(len(offsets))
        piece_lengths = (edges.diff() // pieces).repeat_interleave(pieces)
        holders = holder_of_piece.repeat_interleave(piece_lengths, output_size=total)
        holders = holders.view(ranks, length)  # of each segment's tokens
        sent = (holders == rank).sum(1).tolist()
        received = holders[rank].bincount(minlength=ranks).tolist()
        return cls(group, sent, received, holders[rank].argsort(stable=True))


class _Regroup(torch.autograd.Function):
    """A permutation of the tokens of all ranks, so its transpose is its inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: _Regrouping, inverse: bool) -> Tensor:
        ctx.plan, ctx.inverse = plan, inverse
        moved = x.new_empty(x.shape)
        if inverse:
            dist.all_to_all_single(
                moved, x[plan.places].contiguous(), plan.sent, plan.received, plan.group
            )
            return moved
        dist.all_to_all_single(moved, x.contiguous(), plan.received, plan.sent, plan.group)
        return torch.empty_like(moved).index_copy_(0, plan.places, moved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Regroup.apply(gradient, ctx.plan, not ctx.inverse), None, None
