"""How a segment of a sequence gets its state from its neighbours, for context parallelism."""

from typing import Any, Protocol

import torch
from torch import Tensor


class StateRelay(Protocol):
    """A segment acts on the state as `leaving = decay * entering + local`.

    A relay receives `entering` from the segment before (zeros at the first), sends `leaving` to the
    segment after, and returns `entering`. Gradients obey the same rule from the last segment to the
    first, with `reverse` set. All are fp32: decay (b, H); the others (b, H, P, N).
    """

    def __call__(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor: ...


class RelayedState(torch.autograd.Function):
    """The entering state, as a node through which autograd reaches the neighbours."""

    @staticmethod
    def forward(ctx: Any, relay: StateRelay, decay: Tensor, local: Tensor) -> Tensor:
        entering = relay(decay, local, reverse=False)
        ctx.relay = relay
        ctx.save_for_backward(decay, entering)
        return entering

    @staticmethod
    def backward(ctx: Any, d_entering: Tensor) -> tuple[None, Tensor, Tensor]:
        decay, entering = ctx.saved_tensors
        d_leaving = ctx.relay(decay, d_entering.contiguous(), reverse=True)
        return None, (d_leaving * entering).sum((-2, -1)), d_leaving
