"""A linear map whose three matmuls run in FP8, with per-tensor scaling."""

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

    def cast_input(self, x: Tensor) -> Fp8:
        return self.input_caster(x)

    def output(self, x: Fp8, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`x @ weight.T`."""
        w = self.copies
        return product(x.values, x.scale_inv, w.values, w.scale_inv, dtype, out, short=True)

    def keep(self, x: Tensor, cast: Fp8 | None) -> tuple[Tensor, ...]:
        """What to save of the input `x` for `add_weight_gradient`, given its `cast` if any."""
        return (x,) if self.recast_input else (cast or self.cast_input(x))[1:]

    def cast_gradient(self, dy: Tensor) -> Fp8:
        return self.gradient_caster(dy)

    def input_gradient(self, dy: Fp8, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`dy @ weight`."""
        w = self.copies
        return product(dy.values, dy.scale_inv, w.transposed, w.scale_inv, dtype, out)

    def add_weight_gradient(self, kept: tuple[Tensor, ...], dy: Fp8) -> None:
        """`weight.grad += dy.T @ x`."""
        x_transposed, x_scale_inv = self.cast_input(*kept)[1:] if self.recast_input else kept
        term = product(dy.transposed, dy.scale_inv, x_transposed, x_scale_inv, self.weight.dtype)
        assert self.weight.grad is not None
        accumulate(self.weight.grad, term)
