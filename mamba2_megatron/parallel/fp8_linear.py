"""A linear map whose three matmuls run in FP8, with per-tensor scaling."""

from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.kernels.fp8 import ALIGNMENT, E4M3, E5M2, Caster, Fp8, accumulate, product


def unsupported_fp8_shape(rows: int, columns: int) -> str | None:
    """Why one rank's share of a weight cannot be used in FP8, if it cannot."""
    if rows % ALIGNMENT == columns % ALIGNMENT == 0:
        return None
    return (
        f"train.precision=fp8 needs each side of a projection to be a multiple of {ALIGNMENT} on "
        f"every rank, and one is {rows} x {columns}. "
        "Change the model's widths or parallel.tp, or use bf16."
    )


class Fp8Weight:
    """A weight, its FP8 `copies`, and the casters of the three operands of its matmuls."""

    def __init__(self, weight: Tensor, copies: Fp8, recast_input: bool = False) -> None:
        self.weight = weight
        self.copies = copies
        self.recast_input = recast_input
        self._caster = Caster(E4M3, weight.device)
        self.input_caster = Caster(E4M3, weight.device)
        self.gradient_caster = Caster(E5M2, weight.device)

    def refresh(self) -> None:
        """In place, as CUDA graphs hold the copies' addresses."""
        self._caster(self.weight.detach(), self.copies)


class Fp8Linear(torch.autograd.Function):
    """`x @ weight.T`. The weight's gradient is added to `weight.grad`, outside autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Fp8Weight) -> Tensor:
        rows = x.flatten(0, -2)
        x8, w8 = weight.input_caster(rows), weight.copies
        ctx.weight = weight
        ctx.save_for_backward(*((rows,) if weight.recast_input else x8[1:]))
        y = product(x8.values, x8.scale_inv, w8.values, w8.scale_inv, x.dtype, short=True)
        return y.view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        weight, kept = ctx.weight, ctx.saved_tensors
        x_transposed, x_scale_inv = weight.input_caster(*kept)[1:] if weight.recast_input else kept
        dy8, w8 = weight.gradient_caster(dy.flatten(0, -2)), weight.copies
        d_weight = product(dy8.transposed, dy8.scale_inv, x_transposed, x_scale_inv, dy.dtype)
        accumulate(weight.weight.grad, d_weight)
        dx = product(dy8.values, dy8.scale_inv, w8.transposed, w8.scale_inv, dy.dtype)
        return dx.view(*dy.shape[:-1], -1), None
