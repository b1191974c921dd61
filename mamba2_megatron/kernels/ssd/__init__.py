"""`ssd`: the Mamba-2 state-space layer."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, use_triton
from mamba2_megatron.kernels.ssd import reference
from mamba2_megatron.kernels.ssd.relay import RelayedState, StateRelay


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    return_final_states: bool = False,
    backend: Backend | None = None,
    relay: StateRelay | None = None,
) -> Any:
    """Run `h = exp(dt A) h + dt x B^T`, `y = h C + D x` along the sequence.

    Args:
        x: (b, T, H, P).
        dt: (b, T, H) step sizes, before `dt_bias`, softplus and `dt_limit`, applied in that order.
        A: (H,), negative.
        B, C: (b, T, G, N). Consecutive heads share a group.
        D: (H,) or (H, P) skip connection.
        z: (b, T, H, P). The output is multiplied by SiLU(z).
        initial_states: (b, H, P, N), the state before the first token.
        seq_idx: (b, T) document numbers. The state restarts wherever the number changes. As in
            mamba_ssm, the state before the first token belongs to document 0.
        backend: "triton" or "torch". By default, Triton on a GPU.
        relay: supplies the initial state from other ranks, in place of `initial_states`.

    Returns:
        y (b, T, H, P) in x's dtype, and with `return_final_states` also the fp32 last state.
    """
    use_triton("ssd", backend, x)
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        step = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
        step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
        log_a = step * A
        if seq_idx is not None:
            starts = seq_idx != F.pad(seq_idx[:, :-1], (1, 0))
            log_a = log_a.masked_fill(starts[..., None], -math.inf)
        state: Tensor | reference.EnteringState
        if relay is not None:
            state = partial(RelayedState.apply, relay)
        elif initial_states is not None:
            state = initial_states.to(wide)
        else:
            state = step.new_zeros(x.shape[0], *x.shape[2:], B.shape[3])
        y, last = reference.chunked(x * step[..., None], log_a, B.to(wide), C.to(wide), state)
        if D is not None:
            y = y + D.reshape(len(D), -1).to(wide) * x
        if z is not None:
            y = y * F.silu(z.to(wide))
    return (y.to(x.dtype), last) if return_final_states else y.to(x.dtype)
