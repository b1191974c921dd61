"""Context parallelism for attention, in the manner of DeepSpeed-Ulysses.

By all-to-all, a rank trades its segment of all the heads for the whole length of a few.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.parallel.context import ContextParallel


def gather_sequence(q: Tensor, k: Tensor, v: Tensor, cp: ContextParallel) -> tuple[Tensor, ...]:
    """(b, T, heads, P) -> (b, cp T, heads / cp, P), in one all-to-all.

    Key heads are repeated, and then heads of zeros are added, until the ranks divide them.
    """
    if cp.group is None:
        return q, k, v
    if (copies := key_copies(q.shape[2], k.shape[2], cp.size)) > 1:
        k, v = (t.repeat_interleave(copies, dim=2) for t in (k, v))
    if missing := -q.shape[2] % cp.size:
        q, k, v = (F.pad(t, (0, 0, 0, missing)) for t in (q, k, v))
    by_rank = [t.unflatten(2, (cp.size, -1)).movedim(2, 0) for t in (q, k, v)]
    segments = _AllToAll.apply(torch.cat(by_rank, dim=3), cp)  # (cp, b, T, heads / cp, P)
    return segments.movedim(0, 1).flatten(1, 2).split([t.shape[3] for t in by_rank], dim=2)


def scatter_sequence(y: Tensor, heads: int, cp: ContextParallel) -> Tensor:
    """The way back: (b, cp T, heads / cp, P) -> (b, T, heads, P)."""
    if cp.group is None:
        return y
    segments = y.unflatten(1, (cp.size, -1)).movedim(1, 0)
    y = _AllToAll.apply(segments, cp).movedim(0, 2).flatten(2, 3)
    return y if y.shape[2] == heads else y[:, :, :heads]


def key_copies(query_heads: int, key_heads: int, ranks: int) -> int:
    """How often to repeat each key head so that the ranks divide them, or one for every query."""
    sharing = query_heads // key_heads
    enough = (n for n in range(1, sharing) if sharing % n == 0 and key_heads * n % ranks == 0)
    return next(enough, sharing)


class _AllToAll(torch.autograd.Function):
    """Entry r of the first dimension goes to rank r. This is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cp: ContextParallel) -> Tensor:
        ctx.cp = cp
        received = x.new_empty(x.shape)
        cp.run_eagerly(partial(dist.all_to_all_single, group=cp.group), received, x.contiguous())
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.cp), None
