"""Context parallelism: each rank holds one consecutive segment of every sequence.

A recurrent layer needs two small things from the segment before: the convolution's last inputs
and the state. For attention, see `ulysses`.

Every rank runs the same transfers in the same order, forward, backward and when recomputing.
The first rank receives zeros rather than taking another path, so their graphs cannot differ.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.kernels.columns import pass_slot_on
from mamba2_megatron.parallel.transfer import RunEagerly, exchange


@dataclass(frozen=True)
class ContextParallel:
    group: dist.ProcessGroup | None = None
    run_eagerly: RunEagerly = operator.call

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def segment(self, length: int) -> slice:
        """This rank's tokens of a sequence."""
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def halo(self, x: Tensor, reach: int) -> tuple[Tensor, Tensor]:
        """Return `x` (b, T, D), to use in its place, and the `reach` tokens before it."""
        same, before = _Halo.apply(x, reach, self)
        pass_slot_on(x, same)  # so that a convolution still writes the gradient in place
        return same, before

    def shift(self, x: Tensor, onward: int) -> Tensor:
        """Pass `x` to the segment after (1) or before (-1). Return what arrives, or zeros."""
        group = self.group
        assert group is not None
        after, before = group.rank() + onward, group.rank() - onward
        received = x.new_zeros(x.shape)
        self.run_eagerly(
            lambda out, into: exchange(group, send=(out, after), receive=(into, before)),
            x.contiguous(),
            received,
        )
        return received

    def relay_state(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor:
        """A `StateRelay`, and the one serial step: all ranks have scanned their segments by now."""
        group = self.group
        assert group is not None
        rank = group.rank()
        onward = -1 if reverse else 1
        entering = local.new_zeros(local.shape)
        self.run_eagerly(lambda t: exchange(group, receive=(t, rank - onward)), entering)
        leaving = torch.addcmul(local, decay[..., None, None], entering).contiguous()
        self.run_eagerly(lambda t: exchange(group, send=(t, rank + onward)), leaving)
        return entering


NO_CONTEXT_PARALLEL = ContextParallel()


class _Halo(torch.autograd.Function):
    """`x` passes through so that its gradient does too. The few rows that come back from the next
    rank are then added in place, and not padded to the full length first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, reach: int, cp: ContextParallel) -> tuple[Tensor, Tensor]:
        ctx.reach = reach
        ctx.cp = cp
        return x.detach(), cp.shift(x[:, -reach:], 1)

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_history: Tensor) -> tuple[Tensor, None, None]:
        dx[:, -ctx.reach :] += ctx.cp.shift(d_history, -1)
        return dx, None, None
