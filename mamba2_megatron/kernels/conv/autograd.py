"""The convolution's Triton stages as one differentiable op."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.conv import MOST_TAPS, stages


class CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        history: Tensor | None,
        seq_idx: Tensor | None,
        silu: bool,
    ) -> Tensor:
        if weight.shape[1] > MOST_TAPS:
            raise ValueError(
                f"the Triton convolution has at most {MOST_TAPS} taps, not {weight.shape[1]}: "
                "use a narrower one, or backend='torch'"
            )
        weight = weight.contiguous()
        bias, history, seq_idx = (
            t if t is None else t.contiguous() for t in (bias, history, seq_idx)
        )
        y = x.new_empty(x.shape)
        stages.conv_forward(x, weight, bias, history, seq_idx, y, silu)
        ctx.save_for_backward(x, weight, bias, history, seq_idx)
        ctx.silu, ctx.slot = silu, slot_of(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, history, seq_idx = ctx.saved_tensors
        dx = new_gradient(ctx.slot, x)
        d_weight = torch.empty_like(weight)
        d_bias = None if bias is None else torch.empty_like(bias)
        d_history = None if history is None else torch.empty_like(history)
        stages.conv_backward(
            x, weight, bias, history, seq_idx, dy, dx, d_history, d_weight, d_bias, ctx.silu
        )
        return dx, d_weight, d_bias, d_history, None, None
