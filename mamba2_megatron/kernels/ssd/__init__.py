"""`ssd`: the Mamba-2 state-space layer."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.ssd import reference
from mamba2_megatron.kernels.ssd.relay import RelayedState, StateRelay

CHUNK_LENGTH = 128  # tokens for each state that the Triton stages store
WIDEST_SCAN = 128  # head and state sizes up to this take the one-pass kernel, in bf16 on Hopper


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
    recompute: bool = False,
    A_is_log: bool = False,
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
        recompute: keep only the inputs, and find the chunks' states again for the backward pass.
        A_is_log: the argument is log(-A), as the layer stores it. This saves four small kernels.

    Returns:
        y (b, T, H, P) in x's dtype, and with `return_final_states` also the fp32 last state.
    """
    _check_arguments(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx)
    if relay is not None and (initial_states is not None or return_final_states):
        raise ValueError("ssd: a relay owns the initial and final states; pass one or the other")
    triton = use_triton("ssd", backend, x)
    if A_is_log and not triton:
        A = -A.to(torch.promote_types(A.dtype, torch.float32)).exp()
    arguments = x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, dt_softplus, dt_limit, relay
    if triton:
        from mamba2_megatron.kernels.ssd.autograd import triton_ssd

        y, last = triton_ssd(*arguments, return_final_states, recompute, A_is_log)
    else:
        with torch.autocast(x.device.type, enabled=False):
            if recompute and relay is None:  # like Triton, it must not ask the relay twice
                y, last = checkpoint(_torch_ssd, *arguments, use_reentrant=False)
            else:
                y, last = _torch_ssd(*arguments)
    return (y, last) if return_final_states else y


def _check_arguments(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
) -> None:
    for name, tensor, axes in ("x", x, "(b, T, H, P)"), ("B", B, "(b, T, G, N)"):
        if tensor.ndim != 4 or tensor.numel() == 0:
            raise ValueError(f"ssd: {name} must be a non-empty {axes}, not {tuple(tensor.shape)}")
    (b, T, H, P), (G, N) = x.shape, B.shape[2:]
    if H % G:
        raise ValueError(f"ssd: the {G} groups of B and C must divide the {H} heads of x")
    check_shapes(
        "ssd",
        dt=(dt, (b, T, H)),
        A=(A, (H,)),
        B=(B, (b, T, G, N)),
        C=(C, (b, T, G, N)),
        D=(D, (H, P) if D is not None and D.ndim == 2 else (H,)),
        z=(z, (b, T, H, P)),
        dt_bias=(dt_bias, (H,)),
        initial_states=(initial_states, (b, H, P, N)),
        seq_idx=(seq_idx, (b, T)),
    )


def _torch_ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    seq_idx: Tensor | None,
    softplus: bool,
    limit: tuple[float, float],
    relay: StateRelay | None,
) -> tuple[Tensor, Tensor]:
    """The chunked reference, computed in fp32 or wider."""
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    x, dt, A, B, C = (t.to(wide) for t in (x, dt, A, B, C))
    dt = dt if dt_bias is None else dt + dt_bias.to(wide)
    dt = (F.softplus(dt) if softplus else dt).clamp(*limit)
    log_a = dt * A
    if seq_idx is not None:
        starts = seq_idx != F.pad(seq_idx[:, :-1], (1, 0))
        log_a = log_a.masked_fill(starts[..., None], -math.inf)
    state: Tensor | reference.EnteringState
    if relay is not None:
        state = partial(RelayedState.apply, relay)
    elif initial is not None:
        state = initial.to(wide)
    else:
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[3])
    y, last = reference.chunked(x * dt[..., None], log_a, B, C, state)
    if D is not None:
        y = y + D.reshape(len(D), -1).to(wide) * x
    if z is not None:
        y = y * F.silu(z.to(wide))
    return y.to(dtype), last
