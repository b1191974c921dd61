"""The stages of the convolution, SSD and the norm, under one launcher for each pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.conv.stages import conv_backward, conv_forward
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.launch import Launches, Scratch, empty, launcher
from mamba2_megatron.kernels.norm.division import sum_squares
from mamba2_megatron.kernels.norm.stages import (
    by_rows,
    can_run_back_from_output,
    norm_backward,
    norm_forward,
)
from mamba2_megatron.kernels.ssd.passes import all_segments, ssd_backward, ssd_forward, states_shape
from mamba2_megatron.kernels.ssd.scan_conv import Convolution, can_convolve, shares_shape
from mamba2_megatron.kernels.ssd.scan_gate import Gate
from mamba2_megatron.kernels.ssd.steps import StepRule, planes_size, ssd_steps
from mamba2_megatron.kernels.sums import sum_shares, with_sums_last


class Mix(torch.autograd.Function):
    """Returns what `fused_mix` does."""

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
        settings: tuple[int, int, int, int, float | None, float, float],
        delayed: bool,
        keep_states: bool,
        fp8_alone: bool,
        caster: Caster | None,
        gradient_caster: Caster | None,
    ) -> tuple[Tensor, Tensor | None]:
        given = projected, taps, conv_bias, dt_bias, A_log, D, norm_weight, seq_idx
        inputs: list[Any] = [None if t is None else t.contiguous() for t in given]
        (b, T, _), (H, P, G, N) = projected.shape, settings[:4]
        new = projected.new_empty
        convolved = new(b, T, H * P + 2 * G * N)
        squares = empty(projected, b, T) if G == 1 else empty(projected, b, T, G)
        scale = empty(projected, b, T) if delayed else None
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
        results = convolved, planes, states, y, squares, scale, written, draft, scale_inv
        arguments: list[Any] = [*inputs, *results, *settings]
        mix_forward(*arguments)
        ctx.save_for_backward(*inputs, convolved, planes, states, out if y is None else y, squares)
        ctx.settings = settings
        ctx.gradient_caster = gradient_caster
        ctx.delayed = delayed
        ctx.set_materialize_grads(not delayed)  # which spares filling one for the scale
        if scale is not None:
            ctx.mark_non_differentiable(scale)
        return out, squares if settings[4] is None else scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_squares: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients: list[Any] = [None if t is None else torch.empty_like(t) for t in saved[:7]]
        (H, P, G, N), caster = ctx.settings[:4], ctx.gradient_caster
        draft = [] if caster is None else caster.draft(by_rows(gradients[0]), columns=H * P)  # z's
        d_squares = d_squares.contiguous() if d_squares is not None and not ctx.delayed else None
        arguments: list[Any] = [*saved, d_out.contiguous(), d_squares, *gradients, draft]
        arguments += *ctx.settings, ctx.from_output, ctx.delayed
        mix_backward(*arguments)
        if (used := 2 * H * P + 2 * G * N + H) < saved[0].shape[2]:
            gradients[0][..., used:].zero_()  # the padding
        return *gradients, *[None] * 7


def _split_projection(t: Tensor, H: int, P: int, G: int, N: int) -> tuple[Tensor, ...]:
    """z as rows, xBC and dt."""
    widths = [H * P, H * P + 2 * G * N, H]
    z, xBC, dt = t[..., : sum(widths)].split(widths, -1)
    return by_rows(z), xBC, dt


def _split_convolved(t: Tensor, H: int, P: int, G: int, N: int) -> tuple[Tensor, ...]:
    x, B, C = t.split([H * P, G * N, G * N], -1)
    return x.unflatten(2, (H, P)), B.unflatten(2, (G, N)), C.unflatten(2, (G, N))


def _filter(taps: Tensor, bias: Tensor | None, channels: slice) -> tuple[Tensor, Tensor | None]:
    return taps[channels], None if bias is None else bias[channels]


@launcher("convolved", "planes", "states", "y", "squares", "scale", "out", "draft", "scale_inv")
def mix_forward(
    projected: Tensor, taps: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, A_log: Tensor,
    D: Tensor, norm_weight: Tensor, seq_idx: Tensor | None, convolved: Tensor,
    planes: Tensor | None, states: Tensor | None, y: Tensor | None, squares: Tensor,
    scale: Tensor | None, out: Tensor, draft: list[Tensor], scale_inv: Tensor | None, H: int,
    P: int, G: int, N: int, eps: float | None, low: float, high: float,
) -> Launches:  # fmt: skip
    """`planes`, `states` and SSD's result `y` are given only if the backward pass will use them.

    With no `eps`, or with a `scale` to fill, `out` is left undivided.
    """
    b, T, _ = projected.shape
    z, xBC, dt = _split_projection(projected, H, P, G, N)
    x, B, C = _split_convolved(convolved, H, P, G, N)
    if planes is None:
        planes = yield Scratch(planes_size(b, T, H, x.dtype))
    divides = eps is not None and scale is None

    conv, gate, rest = None, None, slice(None)  # what the scan does too, and the other channels
    if can_convolve(x, P, N):
        if not divides and y is None and not draft:
            gate, y = Gate(z.view(x.shape), norm_weight, (yield Scratch(H, b * T))), out
        own, rest = slice(H * P), slice(H * P, None)
        inputs = xBC[..., own].view(x.shape)
        conv = Convolution(inputs, *_filter(taps, conv_bias, own), seq_idx, gate)
    if y is None:
        y = yield Scratch(b, T, H * P, dtype=x.dtype)

    yield from conv_forward.launches(
        xBC[..., rest], *_filter(taps, conv_bias, rest), None, seq_idx, convolved[..., rest], True
    )
    rule = StepRule(softplus=True, A_is_log=True, low=low, high=high)
    yield from ssd_steps.launches(x, dt, dt_bias, A_log, seq_idx, planes, *rule)
    yield from ssd_forward.launches(
        x, B, C, D, planes, None, [], states, y.view(x.shape), None, conv=conv
    )
    if gate is None:
        yield from norm_forward.launches(
            by_rows(y), z, None, norm_weight, out, None, squares, draft, G,
            eps if divides else None, scale_inv,
        )  # fmt: skip
    if gate is not None or scale is not None:
        parts = squares.view(1, -1) if gate is None else gate.squares
        yield sum_squares(parts, squares, scale, H * P, eps)


@launcher(
    "d_projected", "d_taps", "d_conv_bias", "d_dt_bias", "dA_log", "dD", "d_norm_weight", "draft"
)
@with_sums_last
def mix_backward(
    projected: Tensor, taps: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, A_log: Tensor,
    D: Tensor, norm_weight: Tensor, seq_idx: Tensor | None, convolved: Tensor,
    planes: Tensor | None, states: Tensor | None, out_or_y: Tensor, squares: Tensor, d_out: Tensor,
    d_squares: Tensor | None, d_projected: Tensor, d_taps: Tensor, d_conv_bias: Tensor | None,
    d_dt_bias: Tensor, dA_log: Tensor, dD: Tensor, d_norm_weight: Tensor, draft: list[Tensor],
    H: int, P: int, G: int, N: int, eps: float | None, low: float, high: float, from_output: bool,
    delayed: bool,
) -> Launches:  # fmt: skip
    b, T, _ = projected.shape
    z, xBC, dt = _split_projection(projected, H, P, G, N)
    dz, d_xBC, d_dt = _split_projection(d_projected, H, P, G, N)
    x, B, C = _split_convolved(convolved, H, P, G, N)

    dy = yield Scratch(b * T, H * P, dtype=x.dtype)
    yield from norm_backward.launches(
        by_rows(out_or_y), z, norm_weight, squares, by_rows(d_out), None, d_squares, dy, dz, None,
        d_norm_weight, draft, G, eps, from_output, delayed,
    )  # fmt: skip

    rule = StepRule(softplus=True, A_is_log=True, low=low, high=high)
    if planes is None:
        planes = yield Scratch(planes_size(b, T, H, x.dtype))
        yield from ssd_steps.launches(x, dt, dt_bias, A_log, seq_idx, planes, *rule)
    if can_convolve(x, P, N):
        own, rest = slice(H * P), slice(H * P, None)
        conv = Convolution(xBC[..., own].view(x.shape), *_filter(taps, conv_bias, own), seq_idx)
        shares = yield Scratch(*shares_shape(conv, all_segments(x, N).count))
        conv = conv._replace(shares=shares)
        d_convolved = yield Scratch(b, T, 2 * G * N, dtype=x.dtype)
        dx = d_xBC[..., own].view(x.shape)
        dB, dC = d_convolved.unflatten(2, (2, G, N)).unbind(2)
    else:
        conv, rest = None, slice(None)
        d_convolved = yield Scratch(*convolved.shape, dtype=x.dtype)
        dx, dB, dC = _split_convolved(d_convolved, H, P, G, N)
    yield from ssd_backward.launches(
        x, dt, A_log, B, C, D, dt_bias, planes, None, states, dy.view(x.shape), None, [],
        [dx, d_dt, dA_log, dB, dC, dD, d_dt_bias], None, True, *rule, conv=conv,
    )  # fmt: skip
    if conv is not None:
        yield sum_shares(shares, *_filter(d_taps, d_conv_bias, own))
    yield from conv_backward.launches(
        xBC[..., rest], *_filter(taps, conv_bias, rest), None, seq_idx, d_convolved,
        d_xBC[..., rest], None, *_filter(d_taps, d_conv_bias, rest), True,
    )  # fmt: skip
