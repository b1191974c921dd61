"""Context parallelism: each rank holds one consecutive span of every sequence.

A Mamba-2 layer needs two small things from the span before it: the convolution's last inputs and
the SSD state. An attention layer trades its span of all heads for the whole length of a few.

Every rank runs the same transfers in the same order, forward, backward and when recomputing.
The first rank receives zeros rather than taking another path, so their graphs cannot differ.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.columns import slot_of
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.parallel.transfer import OnHost, exchange, to_device


@dataclass
class Documents:
    """The documents of a whole batch, with its rows laid end to end."""

    lengths: list[int]
    offsets: Tensor  # (documents + 1,) int32, on the device


@dataclass(frozen=True)
class Span:
    """Where this rank's tokens lie: among the ranks of `group`, and among the documents."""

    group: dist.ProcessGroup | None = None
    # (b, T) document numbers. The token just before this span belongs to document 0.
    seq_idx: Tensor | None = None
    carried: Tensor | None = None  # (b,) how many tokens of document 0 lie before this span
    documents: Documents | None = None
    # When decoding: the first token's position, and what attends q to k, v and the earlier keys.
    start: int | Tensor = 0
    cache: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    on_host: OnHost = operator.call

    @classmethod
    def of(
        cls, numbers: Tensor | None, device: torch.device, group: dist.ProcessGroup | None = None
    ) -> "Span":
        """From the document numbers of whole sequences. Pass them on the CPU to avoid a wait."""
        if numbers is None:
            return cls(group)
        numbers = numbers.cpu()
        starts = F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True)
        offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
        documents = Documents(offsets.diff().tolist(), to_device(offsets.int(), device))

        mine = local_columns(numbers.shape[1], group)
        numbers = starts.cumsum(1, dtype=torch.int32)
        numbers = numbers - numbers[:, max(mine.start - 1, 0), None]
        carried = (numbers[:, : mine.start] == 0).sum(1)
        seq_idx = numbers[:, mine].contiguous()
        return cls(group, to_device(seq_idx, device), to_device(carried, device), documents)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """`causal_conv`, continued from the span before."""
        history = None
        if self.group is not None:
            reach = weight.shape[1] - 1
            x, history = _Halo.apply(x, reach, self)
            if self.carried is not None:
                age = torch.arange(reach, 0, -1, device=x.device)
                history = torch.where((age <= self.carried[:, None])[..., None], history, 0)
        return causal_conv(x, weight, bias, history=history, seq_idx=self.seq_idx, silu=silu)

    def shift(self, x: Tensor, onward: int) -> Tensor:
        """Pass `x` to the span after (1) or before (-1). Return what arrives, or zeros."""
        group = self.group
        assert group is not None
        after, before = group.rank() + onward, group.rank() - onward
        received = x.new_zeros(x.shape)
        self.on_host(
            lambda out, into: exchange(group, send=(out, after), receive=(into, before)),
            x.contiguous(),
            received,
        )
        return received

    @property
    def relay(self) -> StateRelay | None:
        return None if self.group is None else _Relay(self.group, self.on_host)

    def to_whole_sequences(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """(b, T, heads, P) -> (b, cp T, heads / cp, P), in one all-to-all.

        Key heads are repeated, and then heads of zeros are added, until the ranks divide them.
        """
        if self.group is None:
            return q, k, v
        ranks = self.group.size()
        if (copies := key_copies(q.shape[2], k.shape[2], ranks)) > 1:
            k, v = (t.repeat_interleave(copies, dim=2) for t in (k, v))
        if missing := -q.shape[2] % ranks:
            q, k, v = (F.pad(t, (0, 0, 0, missing)) for t in (q, k, v))
        by_rank = [t.unflatten(2, (ranks, -1)).movedim(2, 0) for t in (q, k, v)]
        spans = _AllToAll.apply(torch.cat(by_rank, dim=3), self)  # (cp, b, T, heads / cp, P)
        return spans.movedim(0, 1).flatten(1, 2).split([t.shape[3] for t in by_rank], dim=2)

    def to_span(self, y: Tensor, heads: int) -> Tensor:
        """The way back: (b, cp T, heads / cp, P) -> (b, T, heads, P)."""
        if self.group is None:
            return y
        spans = y.unflatten(1, (self.group.size(), -1)).movedim(1, 0)
        y = _AllToAll.apply(spans, self).movedim(0, 2).flatten(2, 3)
        return y if y.shape[2] == heads else y[:, :, :heads]


def key_copies(query_heads: int, key_heads: int, ranks: int) -> int:
    """How often to repeat each key head so that the ranks divide them, or one for every query."""
    sharing = query_heads // key_heads
    enough = (n for n in range(1, sharing) if sharing % n == 0 and key_heads * n % ranks == 0)
    return next(enough, sharing)


def local_columns(length: int, group: dist.ProcessGroup | None) -> slice:
    """This rank's span of a sequence."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    return slice(length * rank // ranks, length * (rank + 1) // ranks)


@dataclass(frozen=True)
class _Relay:
    """The one serial step. Every rank has already scanned its own span, all at the same time."""

    group: dist.ProcessGroup
    on_host: OnHost

    def __call__(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor:
        group, rank, onward = self.group, self.group.rank(), -1 if reverse else 1
        entering = local.new_zeros(local.shape)
        self.on_host(lambda t: exchange(group, receive=(t, rank - onward)), entering)
        leaving = torch.addcmul(local, decay[..., None, None], entering).contiguous()
        self.on_host(lambda t: exchange(group, send=(t, rank + onward)), leaving)
        return entering


class _Halo(torch.autograd.Function):
    """Return `x`, and the last `reach` tokens of the span before.

    `x` passes through so that its gradient does too, and the few rows that come back from the
    next rank are added in place, not padded to the full length first.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, reach: int, span: Span) -> tuple[Tensor, Tensor]:
        ctx.reach, ctx.span = reach, span
        ctx.slots = [slot_of(x), None]  # the convolution still writes the gradient in place
        return x.detach(), span.shift(x[:, -reach:], 1)

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_history: Tensor) -> tuple[Tensor, None, None]:
        dx[:, -ctx.reach :] += ctx.span.shift(d_history, -1)
        return dx, None, None


class _AllToAll(torch.autograd.Function):
    """Entry r of the first dimension goes to rank r. This is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, span: Span) -> Tensor:
        ctx.span = span
        received = x.new_empty(x.shape)
        span.on_host(partial(dist.all_to_all_single, group=span.group), received, x.contiguous())
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.span), None
