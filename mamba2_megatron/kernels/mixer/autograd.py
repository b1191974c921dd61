"""The stages of the convolution, SSD and the norm, under one launcher for each pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.conv.stages import conv_backward, conv_forward
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.launch import Launches, Scratch, empty, launcher
from mamba2_megatron.kernels.norm.stages import (
    by_rows,
    can_run_back_from_output,
    norm_backward,
    norm_forward,
)
from mamba2_megatron.kernels.ssd.passes import ssd_backward, ssd_forward, states_shape
from mamba2_megatron.kernels.ssd.steps import StepRule, planes_size, ssd_steps


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        taps: Tensor,
        conv_bias: Tensor | None,
        dt_bias: Tensor,
        A_log: Tensor,
        D: Tensor,
        norm_weight: Tensor,
        seq_idx: Tensor | None,
        settings: tuple[int, int, int, int, float, float, float],
        keep_states: bool,
        fp8_alone: bool,
        caster: Caster | None,
        gradient_caster: Caster | None,
    ) -> Tensor:
        given = projected, taps, conv_bias, dt_bias, A_log, D, norm_weight, seq_idx
        inputs: list[Any] = [None if t is None else t.contiguous() for t in given]
        (b, T, _), (H, P, G, N) = projected.shape, settings[:4]
        new = projected.new_empty
        convolved = new(b, T, H * P + 2 * G * N)
        squares = empty(projected, b * T, G)
        planes = states = y = None
        if keep_states:
            planes = empty(projected, planes_size(b, T, H, projected.dtype))
            states = new(states_shape((b, T, H, P), N))
        ctx.from_output = can_run_back_from_output(projected.dtype) and not fp8_alone
        if not ctx.from_output:
            y = new(b, T, H * P)
        if caster is not None and fp8_alone:
            stand_in, (written, _, scale_inv) = caster.stand_in(projected, b * T, H * P)
            out, draft = stand_in.unflatten(0, (b, T)), []
        else:
            out = written = new(b, T, H * P)
            draft, scale_inv = [] if caster is None else caster.draft(by_rows(out)), None
        results = convolved, planes, states, y, squares, written, draft, scale_inv
        arguments: list[Any] = [*inputs, *results, *settings]
        mix_forward(*arguments)
        ctx.save_for_backward(*inputs, convolved, planes, states, out if y is None else y, squares)
        ctx.settings = settings
        ctx.gradient_caster = gradient_caster
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients: list[Any] = [None if t is None else torch.empty_like(t) for t in saved[:7]]
        (H, P, G, N), caster = ctx.settings[:4], ctx.gradient_caster
        draft = [] if caster is None else caster.draft(by_rows(gradients[0]), columns=H * P)  # z's
        arguments: list[Any] = [*saved, d_out.contiguous(), *gradients, draft, *ctx.settings]
        arguments.append(ctx.from_output)
        mix_backward(*arguments)
        if (used := 2 * H * P + 2 * G * N + H) < saved[0].shape[2]:
            gradients[0][..., used:].zero_()  # the padding
        return *gradients, None, None, None, None, None, None


def _split_projection(t: Tensor, H: int, P: int, G: int, N: int) -> tuple[Tensor, ...]:
    """z as rows, xBC and dt."""
    widths = [H * P, H * P + 2 * G * N, H]
    z, xBC, dt = t[..., : sum(widths)].split(widths, -1)
    return by_rows(z), xBC, dt


def _split_convolved(t: Tensor, H: int, P: int, G: int, N: int) -> tuple[Tensor, ...]:
    x, B, C = t.split([H * P, G * N, G * N], -1)
    return x.unflatten(2, (H, P)), B.unflatten(2, (G, N)), C.unflatten(2, (G, N))


@launcher("convolved", "planes", "states", "y", "squares", "out", "draft", "scale_inv")
def mix_forward(
    projected: Tensor, taps: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, A_log: Tensor,
    D: Tensor, norm_weight: Tensor, seq_idx: Tensor | None, convolved: Tensor,
    planes: Tensor | None, states: Tensor | None, y: Tensor | None, squares: Tensor, out: Tensor,
    draft: list[Tensor], scale_inv: Tensor | None, H: int, P: int, G: int, N: int, eps: float,
    low: float, high: float,
) -> Launches:  # fmt: skip
    """`planes`, `states` and SSD's result `y` are given only if the backward pass will use them."""
    b, T, _ = projected.shape
    z, xBC, dt = _split_projection(projected, H, P, G, N)
    x, B, C = _split_convolved(convolved, H, P, G, N)
    if planes is None:
        planes = yield Scratch(planes_size(b, T, H, x.dtype))
    if y is None:
        y = yield Scratch(b, T, H * P, dtype=x.dtype)

    yield from conv_forward.launches(xBC, taps, conv_bias, None, seq_idx, convolved, silu=True)
    rule = StepRule(softplus=True, A_is_log=True, low=low, high=high)
    yield from ssd_steps.launches(x, dt, dt_bias, A_log, seq_idx, planes, *rule)
    yield from ssd_forward.launches(x, B, C, D, planes, None, [], states, y.view(x.shape), None)
    yield from norm_forward.launches(
        by_rows(y), z, None, norm_weight, out, None, squares, draft, G, eps, scale_inv
    )


@launcher(
    "d_projected", "d_taps", "d_conv_bias", "d_dt_bias", "dA_log", "dD", "d_norm_weight", "draft"
)
def mix_backward(
    projected: Tensor, taps: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, A_log: Tensor,
    D: Tensor, norm_weight: Tensor, seq_idx: Tensor | None, convolved: Tensor,
    planes: Tensor | None, states: Tensor | None, out_or_y: Tensor, squares: Tensor, d_out: Tensor,
    d_projected: Tensor, d_taps: Tensor, d_conv_bias: Tensor | None, d_dt_bias: Tensor,
    dA_log: Tensor, dD: Tensor, d_norm_weight: Tensor, draft: list[Tensor], H: int, P: int, G: int,
    N: int, eps: float, low: float, high: float, from_output: bool,
) -> Launches:  # fmt: skip
    b, T, _ = projected.shape
    z, xBC, dt = _split_projection(projected, H, P, G, N)
    dz, d_xBC, d_dt = _split_projection(d_projected, H, P, G, N)
    x, B, C = _split_convolved(convolved, H, P, G, N)

    dy = yield Scratch(b * T, H * P, dtype=x.dtype)
    yield from norm_backward.launches(
        by_rows(out_or_y), z, norm_weight, squares, by_rows(d_out), None, None, dy, dz, None,
        d_norm_weight, draft, G, eps, from_output,
    )  # fmt: skip

    rule = StepRule(softplus=True, A_is_log=True, low=low, high=high)
    if planes is None:
        planes = yield Scratch(planes_size(b, T, H, x.dtype))
        yield from ssd_steps.launches(x, dt, dt_bias, A_log, seq_idx, planes, *rule)
    d_convolved = yield Scratch(*convolved.shape, dtype=x.dtype)
    dx, dB, dC = _split_convolved(d_convolved, H, P, G, N)
    yield from ssd_backward.launches(
        x, dt, A_log, B, C, D, dt_bias, planes, None, states, dy.view(x.shape), None, [],
        [dx, d_dt, dA_log, dB, dC, dD, d_dt_bias], None, True, *rule,
    )  # fmt: skip
    yield from conv_backward.launches(
        xBC, taps, conv_bias, None, seq_idx, d_convolved, d_xBC, None, d_taps, d_conv_bias, True
    )
