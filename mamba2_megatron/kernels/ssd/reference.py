"""The paper's three forms of one function, in plain PyTorch.

    h_t = a_t h_(t-1) + u_t B_t^T        y_t = h_t C_t

with the input u = dt x and the decay a = exp(dt A). Every form takes

    u (b, T, H, P)    log_a (b, T, H)    B, C (b, T, G, N)    state (b, H, P, N)

and returns y (b, T, H, P) and the last state. A `log_a` of -inf forgets all that came before.
In the einsums i and j are times, c is a chunk, and the H heads are g groups of r.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# From a segment's whole decay (b, H) and the state it builds from zero, to the state entering it.
EnteringState = Callable[[Tensor, Tensor], Tensor]


def recurrent(
    u: Tensor, log_a: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One token at a time, in constant memory."""
    B, C = (t.repeat_interleave(u.shape[2] // t.shape[2], dim=2) for t in (B, C))
    outputs = []
    for u_t, a_t, B_t, C_t in zip(*(t.unbind(1) for t in (u, log_a.exp(), B, C)), strict=True):
        state = a_t[..., None, None] * state + u_t[..., :, None] * B_t[..., None, :]
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C_t))
    return torch.stack(outputs, dim=1), state


def quadratic(
    u: Tensor, log_a: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention with no softmax, under a mask of decays."""
    y, built = _from_zero_state(u, log_a, B, C)
    return y + _read_state(state, log_a, C), built + log_a.sum(1).exp()[..., None, None] * state


def chunked(
    u: Tensor, log_a: Tensor, B: Tensor, C: Tensor, state: Tensor | EnteringState, chunk: int = 64
) -> tuple[Tensor, Tensor]:
    """SSD: quadratic inside each chunk, recurrent from chunk to chunk. Linear in length."""
    b, T = u.shape[:2]

    def as_batch_of_chunks(t: Tensor) -> Tensor:  # (b, T, ...) -> (b c, chunk, ...)
        # Zeros are neutral padding: no input, and a decay of one.
        padded = F.pad(t, (0, 0) * (t.ndim - 2) + (0, -T % chunk))
        return padded.reshape(-1, chunk, *t.shape[2:])

    u, log_a, B, C = (as_batch_of_chunks(t) for t in (u, log_a, B, C))
    y, built = _from_zero_state(u, log_a, B, C)
    built, decays = built.unflatten(0, (b, -1)), log_a.sum(1).exp().unflatten(0, (b, -1))

    def scan(h: Tensor) -> list[Tensor]:
        edges = [h]
        for decay, new in zip(decays.unbind(1), built.unbind(1), strict=True):
            edges.append(decay[..., None, None] * edges[-1] + new)
        return edges

    if not isinstance(state, Tensor):
        state = state(decays.prod(1), scan(torch.zeros_like(built[:, 0]))[-1])
    *entering, last = scan(state)
    y = y + _read_state(torch.stack(entering, dim=1).flatten(0, 1), log_a, C)
    return y.reshape(b, -1, *y.shape[2:])[:, :T], last


def decay_mask(log_a: Tensor) -> Tensor:
    """(b, T, H) -> L (b, H, T, T), where L_ij = a_(j+1) ... a_i for i >= j and 0 above."""
    T = log_a.shape[1]
    below = torch.ones(T, T, dtype=torch.bool, device=log_a.device).tril(-1)
    # Each segment is summed afresh: a difference of running sums would lose precision.
    return torch.where(below, log_a.mT[..., None], 0).cumsum(-2).exp().tril()


def _from_zero_state(u: Tensor, log_a: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs (L o C B^T) u and the last state, had the state been zero before."""
    G = B.shape[2]
    L, u = decay_mask(log_a).unflatten(1, (G, -1)), u.unflatten(2, (G, -1))
    scores = torch.einsum("bign,bjgn->bgij", C, B)[:, :, None] * L
    y = torch.einsum("bgrij,bjgrp->bigrp", scores, u)
    to_end = L[..., -1, :].permute(0, 3, 1, 2)[..., None]  # (b, T, g, r, 1)
    return y.flatten(2, 3), torch.einsum("bjgrp,bjgn->bgrpn", to_end * u, B).flatten(1, 2)


def _read_state(state: Tensor, log_a: Tensor, C: Tensor) -> Tensor:
    """The share of the outputs that comes from the entering state."""
    read = torch.einsum("bgrpn,bign->bigrp", state.unflatten(1, (C.shape[2], -1)), C)
    return read.flatten(2, 3) * log_a.cumsum(1).exp()[..., None]
