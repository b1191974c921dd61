"""What a Mamba-2 layer shows an `Observer`: its step sizes, and its state at each row's end."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.model.mix import NO_LIMIT, MixWeights
from mamba2_megatron.model.past import Past
from mamba2_megatron.model.sequence import SequenceContext

OBSERVED = "dt", "state"


def observe_mix(projected: Tensor, weights: MixWeights, context: SequenceContext) -> Past:
    """`observe_ssd`, from the input of `mix`."""
    widths = weights.widths
    dt = projected.narrow(-1, widths.inner + widths.conv_dim, widths.heads)
    sizes = widths.head_dim, widths.d_state
    return observe_ssd(dt, weights.dt_bias, *sizes, context, weights.dt_limit)


def observe_ssd(
    dt: Tensor,
    dt_bias: Tensor,
    head_dim: int,
    d_state: int,
    context: SequenceContext,
    dt_limit: tuple[float, float] = NO_LIMIT,
) -> Past:
    """Record the step sizes. The result's `scan` records the state."""
    assert context.observer
    context.observer.record("dt", F.softplus(dt.float() + dt_bias).clamp(*dt_limit))
    return _ObservedPast(context, head_dim, d_state)


@dataclass(frozen=True)
class _ObservedPast:
    """It sees the state as a relay, which works on a whole sequence and on a rank's segment."""

    context: SequenceContext
    head_dim: int
    d_state: int

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        return self.context.convolve(x, weight, bias, silu=silu)

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        return ssd(*inputs, seq_idx=self.context.seq_idx, relay=self._record_state, **options)

    def _record_state(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor:
        context, relay = self.context, self.context.relay
        assert context.observer
        entering = relay(decay, local, reverse=reverse) if relay else torch.zeros_like(local)
        if context.cp.rank == context.cp.size - 1:
            last = torch.addcmul(local, decay[..., None, None], entering)
            # The kernels may have padded it.
            context.observer.record("state", last[..., : self.head_dim, : self.d_state])
        return entering
