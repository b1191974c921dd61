"""The norms' Triton stages as differentiable ops. Tensors are (..., D)."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.kernels.launch import empty
from mamba2_megatron.kernels.norm.stages import (
    by_rows,
    can_run_back_from_output,
    norm_backward,
    norm_forward,
)


def _gives_back_its_input(y: Tensor, weight: Tensor | None) -> bool:
    """With no weight, the input is half of a tensor that is kept anyway."""
    return weight is not None and can_run_back_from_output(y.dtype)


def _draft(caster: Caster | None, t: Tensor | None) -> list[Tensor]:
    return [] if caster is None or t is None else caster.draft(by_rows(t))


class Gate(torch.autograd.Function):
    """`x * SiLU(z)`, then the division if there is an `eps`, then the weight if there is one.

    With a weight but no `eps`, the sum of squares is a second output.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        z: Tensor,
        weight: Tensor | None,
        groups: int,
        eps: float | None,
        caster: Caster | None,
    ) -> tuple[Tensor, Tensor | None]:
        y, squares = x.new_empty(x.shape), None
        if weight is not None:
            weight, squares = weight.contiguous(), empty(x, *x.shape[:-1], groups)
        norm_forward(
            by_rows(x), by_rows(z), None, weight, y, None, squares, _draft(caster, y), groups, eps,
            None,
        )  # fmt: skip
        from_output = _gives_back_its_input(y, weight)
        ctx.save_for_backward(y if from_output else x, z, weight, None if eps is None else squares)
        ctx.settings = groups, eps, from_output
        ctx.slots_of_inputs = slot_of(x), slot_of(z)
        return y, squares if eps is None else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_squares: Tensor | None) -> tuple[Tensor | None, ...]:
        (kept, z, weight, squares), (groups, eps, from_output) = ctx.saved_tensors, ctx.settings
        dx, dz = map(new_gradient, ctx.slots_of_inputs, (kept, z))
        d_weight = None if weight is None else torch.empty_like(weight)
        d_squares = None if d_squares is None else d_squares.contiguous()
        norm_backward(
            by_rows(kept), by_rows(z), weight, squares, by_rows(dy), None, d_squares,
            by_rows(dx), by_rows(dz), None, d_weight, [], groups, eps, from_output,
        )  # fmt: skip
        return dx, dz, d_weight, None, None, None


class AddNorm(torch.autograd.Function):
    """The normalised sum and, if there is an update, the sum itself."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        eps: float,
        dtype: torch.dtype,
        caster: Caster | None,
        update_caster: Caster | None,
        update_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        y, weight = residual.new_empty(residual.shape, dtype=dtype), weight.contiguous()
        total = None if update is None else residual.new_empty(residual.shape)
        squares, rows = empty(y, *y.shape[:-1]), None if update is None else by_rows(update)
        norm_forward(
            by_rows(residual), None, rows, weight, y, total, squares, _draft(caster, y), 1, eps,
            None, update_scale,
        )  # fmt: skip
        from_output = _gives_back_its_input(y, weight)
        kept = y if from_output else residual if total is None else total
        ctx.save_for_backward(kept, weight, squares, update_scale)
        ctx.settings = eps, from_output, residual.dtype, None if update is None else update.dtype
        ctx.update_caster = update_caster
        return y, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, weight, squares, update_scale = ctx.saved_tensors
        eps, from_output, *dtypes = ctx.settings
        d_residual = kept.new_empty(kept.shape, dtype=dtypes[0])
        d_update = None if dtypes[1] is None else kept.new_empty(kept.shape, dtype=dtypes[1])
        d_total = None if d_total is None else by_rows(d_total)
        d_weight = torch.empty_like(weight)
        norm_backward(
            by_rows(kept), None, weight, squares, by_rows(dy), d_total, None,
            by_rows(d_residual), None, d_update, d_weight, _draft(ctx.update_caster, d_update),
            1, eps, from_output, False, update_scale,
        )  # fmt: skip
        return d_residual, d_update, d_weight, None, None, None, None, None
