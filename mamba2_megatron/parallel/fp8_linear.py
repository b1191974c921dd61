"""A linear map whose three matmuls run in FP8, with per-tensor scaling."""

import torch
from torch import Tensor

from mamba2_megatron.kernels.fp8 import ALIGNMENT, E4M3, E5M2, Caster, Fp8
from mamba2_megatron.kernels.fp8.products import add_token_product, product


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
        # The weight's gradient needs a transposed copy of just one operand: the narrower one.
        self._input_is_narrow = weight.shape[1] <= weight.shape[0]
        self._caster = Caster(E4M3, weight.device)
        self.input_caster = Caster(E4M3, weight.device)
        self.gradient_caster = Caster(E5M2, weight.device)

    def refresh(self) -> None:
        """In place, as CUDA graphs hold the copies' addresses."""
        self._caster(self.weight.detach(), self.copies)

    def cast_input(self, x: Tensor, *, to_keep: bool = True) -> Fp8:
        """Unless it is `to_keep`, the result serves only for `output`."""
        transpose = to_keep and self._input_is_narrow and not self.recast_input
        return self.input_caster(x, transpose=transpose)

    def output(self, x: Fp8, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`x @ weight.T`."""
        return product(x.operand(), self.copies.operand(), dtype, out, short=True)

    def keep(self, x: Tensor, cast: Fp8 | None) -> tuple[Tensor, ...]:
        """What to save of the input `x` for `add_weight_gradient`, given its `cast` if any."""
        if self.recast_input:
            return (x,)
        return (cast or self.cast_input(x)).operand(transposed=self._input_is_narrow)

    def cast_gradient(self, dy: Tensor) -> Fp8:
        return self.gradient_caster(dy, transpose=not self._input_is_narrow)

    def input_gradient(self, dy: Fp8, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`dy @ weight`."""
        return product(dy.operand(), self.copies.operand(transposed=True), dtype, out)

    def add_weight_gradient(self, kept: tuple[Tensor, ...], dy: Fp8) -> None:
        """`weight.grad += dy.T @ x`."""
        total, narrow = self.weight.grad, self._input_is_narrow
        assert total is not None
        if self.recast_input:
            x = self.input_caster(kept[0], transpose=narrow).operand(transposed=narrow)
        else:
            x = kept[0], kept[1]
        if narrow:
            add_token_product(total, dy.operand(), x)
        else:
            add_token_product(total.T, x, dy.operand(transposed=True))
