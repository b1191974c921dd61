"""Squared ReLU in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.annotations import Int, Pointer
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher

BLOCK = 2048


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x, y = x.contiguous(), x.new_empty(x.shape)
        squared_relu_pass(x, None, y)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        squared_relu_pass(x, dy.contiguous(), dx)
        return dx


@launcher("out")
def squared_relu_pass(x: Tensor, dy: Tensor | None, out: Tensor) -> Launches:
    """The output or, given `dy`, the gradient."""
    yield Launch(_squared_relu, ceil_div(x.numel(), BLOCK), x, dy, out, x.numel(), BLOCK)


@triton.jit
def _squared_relu(X: Pointer, Dy: Pointer, Out: Pointer, size: Int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < size).to(tl.float32)
    x = tl.where(x < 0, 0.0, x)  # keeps a NaN, unlike a maximum
    factor = x if Dy is None else 2 * tl.load(Dy + at, at < size).to(tl.float32)
    tl.store(Out + at, x * factor, at < size)
