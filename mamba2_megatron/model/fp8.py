"""A projection whose three matmuls run in FP8."""

from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import PRECISE, WIDE_RANGE, Caster, Fp8, accumulate, product
from mamba2_megatron.model.gpu_limits import fp8_obstacle


class Fp8Weight:
    """The FP8 copies of a weight, which keep their addresses, as CUDA graphs need.

    With `recast`, the backward pass casts the input again. That saves memory if a norm keeps it.
    """

    def __init__(self, weight: Tensor, recast: bool = False, copies: Fp8 | None = None) -> None:
        if obstacle := fp8_obstacle(*weight.shape):
            raise UserError(obstacle)
        self.weight, self.recast = weight, recast
        self.copies = copies or Fp8.empty_like(weight, PRECISE)
        self._caster = Caster(PRECISE, weight.device)
        self.input_caster = Caster(PRECISE, weight.device)
        self.gradient_caster = Caster(WIDE_RANGE, weight.device)

    def refresh(self) -> None:
        self._caster(self.weight.detach(), self.copies)


class Fp8Linear(torch.autograd.Function):
    """`x @ weight.T`. The weight's gradient is added to `weight.grad`, outside autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Fp8Weight) -> Tensor:
        rows, w = x.flatten(0, -2), weight.copies
        x8 = weight.input_caster(rows)
        ctx.weight, ctx.gradient_caster = weight, weight.gradient_caster
        ctx.save_for_backward(*((rows,) if weight.recast else x8[1:]))
        y = product(x8.values, x8.unit, w.values, w.unit, x.dtype, short=True)
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        weight, kept, w = ctx.weight, ctx.saved_tensors, ctx.weight.copies
        x_transposed, x_unit = weight.input_caster(*kept)[1:] if weight.recast else kept
        dy8 = weight.gradient_caster(dy.flatten(0, -2))
        d_weight = product(dy8.transposed, dy8.unit, x_transposed, x_unit, dy.dtype)
        accumulate(weight.weight.grad, d_weight)
        dx = product(dy8.values, dy8.unit, w.transposed, w.unit, dy.dtype)
        return dx.view(*dy.shape[:-1], -1), None
