"""A projection whose three matmuls run in FP8."""

from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import ALIGNMENT, PRECISE, WIDE_RANGE, Fp8, product, quantise


class Fp8Weight:
    """The FP8 copies of a weight. Their addresses last until `free`, as CUDA graphs need."""

    def __init__(self, weight: Tensor) -> None:
        if any(size % ALIGNMENT for size in weight.shape):
            raise UserError(
                f"train.precision=fp8 needs each side of a projection to be a multiple of "
                f"{ALIGNMENT} on every rank, and one is {weight.shape[0]} x {weight.shape[1]}. "
                "Change the model's widths or parallel.tp, or use bf16."
            )
        self.weight = weight
        self._copies: Fp8 | None = None
        # The last scales of the weight, the input and the output's gradient.
        self.guesses = [torch.ones((), device=weight.device) for _ in range(3)]

    def refresh(self) -> None:
        weight = self.weight.detach()
        copies = self._copies or Fp8.empty_like(weight, PRECISE)
        self._copies = quantise(weight, copies, self.guesses[0])

    def free(self) -> None:
        self._copies = None

    @property
    def copies(self) -> Fp8:
        assert self._copies is not None, "the weight is not gathered"
        return self._copies


class Fp8Linear(torch.autograd.Function):
    """`x @ weight.T`. The weight's gradient is added to `weight.grad`, outside autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Fp8Weight) -> Tensor:
        rows, w = x.flatten(0, -2), weight.copies
        x8 = quantise(rows, Fp8.empty_like(rows, PRECISE), weight.guesses[1])
        ctx.weight = weight
        ctx.save_for_backward(x8.transposed, x8.unit)
        return product(x8.values, x8.unit, w.values, w.unit, x.dtype).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x_transposed, x_unit), rows, w = ctx.saved_tensors, dy.flatten(0, -2), ctx.weight.copies
        dy8 = quantise(rows, Fp8.empty_like(rows, WIDE_RANGE), ctx.weight.guesses[2])
        ctx.weight.weight.grad += product(dy8.transposed, dy8.unit, x_transposed, x_unit, dy.dtype)
        dx = product(dy8.values, dy8.unit, w.transposed, w.unit, dy.dtype)
        return dx.view(*dy.shape[:-1], -1), None
