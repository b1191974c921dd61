"""SSD's Triton passes as one differentiable op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.activation import swiglu
from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import empty
from mamba2_megatron.kernels.ssd.passes import (
    all_segments,
    ssd_backward,
    ssd_forward,
    ssd_summaries,
    states_shape,
)
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.kernels.ssd.steps import StepRule, planes_size, ssd_steps
from mamba2_megatron.kernels.ssd.tiles import aligned


def triton_ssd(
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
    want_last: bool,
    recompute: bool,
    A_is_log: bool,
) -> tuple[Tensor, Tensor | None]:
    """Bring the arguments to the one form that the kernels take, then run them."""
    P, N = x.shape[3], B.shape[3]
    A = A.contiguous()
    D = torch.zeros_like(A, dtype=torch.float32) if D is None else D.float().contiguous()
    dt_bias = torch.zeros_like(A) if dt_bias is None else dt_bias.contiguous()
    B, C = B.to(x.dtype), C.to(x.dtype)
    padded = P % 8 or N % 8  # a row of a tile must be a multiple of 16 bytes
    if padded:
        x, B, C = (F.pad(t, (0, -t.shape[3] % 8)) for t in (x, B, C))
        D = F.pad(D, (0, -P % 8)) if D.ndim == 2 else D
        initial = None if initial is None else F.pad(initial, (0, -N % 8, 0, -P % 8))
    initial = None if initial is None else initial.float().contiguous()
    seq_idx = None if seq_idx is None else seq_idx.contiguous()
    rule = StepRule(softplus, A_is_log, float(limit[0]), float(limit[1]))
    keep_states = torch.is_grad_enabled() and not recompute
    y, last = _Ssd.apply(
        x, dt, A, B, C, D, dt_bias, initial, seq_idx, rule, want_last, relay, keep_states
    )
    if padded:
        y, last = y[..., :P], None if last is None else last[..., :P, :N]
    if z is not None:
        y = swiglu(y.flatten(2), z.flatten(2), backend="triton").view(z.shape)
    return y, last


def _from_relay(
    relay: StateRelay, values: Tensor, keys: Tensor, planes: Tensor, *, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """The state that the relay gives for this sequence's summary, and the segments' summaries."""
    (b, _, H, P), N = values.shape, keys.shape[3]
    count = all_segments(values, N).count
    summaries = [empty(values, count, b, H), empty(values, count, b, H, P, N)]
    decay, local = empty(values, 1, b, H), empty(values, 1, b, H, P, N)
    ssd_summaries(values, keys, planes, summaries, [decay, local], reverse)
    return relay(decay[0], local[0], reverse=reverse).contiguous(), summaries


def _planes(
    x: Tensor, dt: Tensor, dt_bias: Tensor, A: Tensor, seq_idx: Tensor | None, rule: StepRule
) -> Tensor:
    b, T, H = dt.shape
    planes = empty(x, planes_size(b, T, H, x.dtype))
    ssd_steps(x, dt, dt_bias, A, seq_idx, planes, *rule)
    return planes


class _Ssd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        dt_bias: Tensor,
        initial: Tensor | None,
        seq_idx: Tensor | None,
        rule: StepRule,
        want_last: bool,
        relay: StateRelay | None,
        keep_states: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.slots_of_inputs = [slot_of(t) for t in (x, dt, B, C)]
        ctx.settings = rule, relay, initial is not None
        x, B, C = aligned(x), aligned(B), aligned(C)
        (b, _, H, P), N = x.shape, B.shape[3]
        planes = _planes(x, dt, dt_bias, A, seq_idx, rule)
        summaries: list[Tensor] = []
        if relay is not None:
            initial, summaries = _from_relay(relay, x, B, planes, reverse=False)

        states = x.new_empty(states_shape(x.shape, N)) if keep_states else None
        y = x.new_empty(x.shape)
        last = empty(x, b, H, P, N) if want_last else None
        ssd_forward(x, B, C, D, planes, initial, summaries, states, y, last)
        kept = (None, None, planes, states) if keep_states else (seq_idx, initial, None, None)
        ctx.save_for_backward(x, dt, A, B, C, D, dt_bias, *kept)
        return y, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, A, B, C, D, dt_bias, seq_idx, initial, planes, states = ctx.saved_tensors
        rule, relay, has_initial = ctx.settings
        (b, _, H, P), N = x.shape, B.shape[3]
        if planes is None:
            planes = _planes(x, dt, dt_bias, A, seq_idx, rule)
        dy = aligned(dy)
        d_last = None if d_last is None else d_last.contiguous()
        summaries: list[Tensor] = []
        if relay is not None:
            d_last, summaries = _from_relay(relay, dy, C, planes, reverse=True)

        dx, d_dt, dB, dC = map(new_gradient, ctx.slots_of_inputs, (x, dt, B, C))
        gradients = [dx, d_dt, A.new_empty(H), dB, dC, empty(x, H), dt_bias.new_empty(H)]
        d_initial = empty(x, b, H, P, N) if has_initial else None
        from_zero = relay is None and not has_initial
        ssd_backward(
            x, dt, A, B, C, D, dt_bias, planes, initial, states, dy, d_last, summaries, gradients,
            d_initial, from_zero, *rule,
        )  # fmt: skip
        if D.ndim == 2:  # no released model has one for each channel
            gradients[5] = (x.float() * dy).sum((0, 1))
        return *gradients, d_initial, *[None] * 5
