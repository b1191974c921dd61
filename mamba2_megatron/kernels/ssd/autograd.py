"""The order of the Triton stages, forward and backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.activation import swiglu
from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import empty
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.input_grads import ssd_input_grads
from mamba2_megatron.kernels.ssd.outputs import ssd_outputs
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.kernels.ssd.score_grads import score_grads
from mamba2_megatron.kernels.ssd.states import chunk_states
from mamba2_megatron.kernels.ssd.steps import StepRule, Steps, prepare_steps, ssd_step_grads
from mamba2_megatron.kernels.ssd.tiles import aligned, tiling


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
    A = A.float().contiguous()
    D, dt_bias = (
        torch.zeros_like(A) if t is None else t.float().contiguous() for t in (D, dt_bias)
    )
    B, C = B.to(x.dtype), C.to(x.dtype)
    padded = P % 8 or N % 8  # a row of a tile must be a multiple of 16 bytes
    if padded:
        x, B, C = (F.pad(t, (0, -t.shape[3] % 8)) for t in (x, B, C))
        D = F.pad(D, (0, -P % 8)) if D.ndim == 2 else D
        initial = None if initial is None else F.pad(initial, (0, -N % 8, 0, -P % 8))
    initial = None if initial is None else initial.float().contiguous()
    seq_idx = None if seq_idx is None else seq_idx.contiguous()
    rule = StepRule(softplus, A_is_log, float(limit[0]), float(limit[1]))
    y, last = _Ssd.apply(
        x, dt, A, B, C, D, dt_bias, initial, seq_idx, rule, want_last, relay, recompute
    )
    if padded:
        y, last = y[..., :P], None if last is None else last[..., :P, :N]
    if z is not None:
        y = swiglu(y.flatten(2), z.flatten(2), backend="triton").view(z.shape)
    return y, last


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
        recompute: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.slots_of_inputs = [slot_of(t) for t in (x, dt, B, C)]
        x, B, C = aligned(x), aligned(B), aligned(C)
        steps = prepare_steps(dt, dt_bias, A, seq_idx, rule, x.dtype)
        states, first, last = chunk_states(
            x, B, steps, initial, relay, reverse=False, want_last=want_last
        )
        y = x.new_empty(x.shape)
        ssd_outputs(x, B, C, states, list(steps), D, y, first is None)

        kept = (seq_idx, first) if recompute else (states, *steps)
        ctx.save_for_backward(x, dt, A, B, C, D, dt_bias, *kept)
        ctx.settings = rule, initial is not None, relay, first is None, recompute
        return y, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        x, dt, A, B, C, D, dt_bias, *kept = ctx.saved_tensors
        rule, has_initial, relay, from_zero, recompute = ctx.settings
        if recompute:
            seq_idx, first = kept
            steps = prepare_steps(dt, dt_bias, A, seq_idx, rule, x.dtype)
            states, *_ = chunk_states(x, B, steps, first, None, reverse=False, want_last=False)
        else:
            states, steps = kept[0], Steps(*kept[1:])
        tile, dy, (b, H, length) = tiling(x, B.shape[3]), aligned(dy), steps.dt.shape
        chunks = length // CHUNK_LENGTH
        dx, d_dt, dB, dC = map(new_gradient, ctx.slots_of_inputs, (x, dt, B, C))
        edge_sums = empty(x, b, H, tile.slices * tile.n_blocks, chunks, 3, CHUNK_LENGTH)
        head_sums = empty(x, 3, H, b * chunks)

        d_last = None if d_last is None else d_last.contiguous()
        d_states, d_last, d_initial = chunk_states(
            dy, C, steps, d_last, relay, reverse=True, want_last=has_initial
        )
        d_scores, inner_sums = score_grads(x, dy, B, C, steps)
        ssd_input_grads(
            x, dy, B, C, states, d_states, d_scores, list(steps), D, dx, dB, dC, edge_sums,
            from_zero, d_last is None,
        )  # fmt: skip
        ssd_step_grads(
            dt, dt_bias, A, steps.from_start, inner_sums, edge_sums, d_dt, head_sums, tile.p, *rule
        )

        dA, d_bias, dD = head_sums.sum(2)
        if D.ndim == 2:  # no released model has one for each channel
            dD = (x.float() * dy).sum((0, 1))
        return dx, d_dt, dA, dB, dC, dD, d_bias, d_initial, *[None] * 5
