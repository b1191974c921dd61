"""The norms' Triton stages as differentiable ops. Tensors are (..., D)."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import empty
from mamba2_megatron.kernels.norm.stages import backward_programs, norm_backward, norm_forward


def _rows(t: Tensor) -> Tensor:
    return t.reshape(-1, t.shape[-1])


def _weight_shares(x: Tensor, groups: int) -> Tensor:
    return empty(x, backward_programs(len(x), groups), x.shape[1])


class Gate(torch.autograd.Function):
    """`x * SiLU(z)`, then the division if there is an `eps`, then the weight if there is one."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        z: Tensor,
        weight: Tensor | None,
        groups: int,
        eps: float | None,
        want_squares: bool,
    ) -> tuple[Tensor, Tensor | None]:
        y, squares = x.new_empty(x.shape), empty(x, *x.shape[:-1]) if want_squares else None
        weight = None if weight is None else weight.contiguous()
        norm_forward(_rows(x), _rows(z), None, weight, y, None, squares, groups, eps)
        ctx.save_for_backward(x, z, weight)
        ctx.settings = groups, eps
        ctx.slots_of_inputs = slot_of(x), slot_of(z)
        return y, squares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_squares: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, z, weight), (groups, eps) = ctx.saved_tensors, ctx.settings
        dx, dz = map(new_gradient, ctx.slots_of_inputs, (x, z))
        shares = None if weight is None else _weight_shares(_rows(x), groups)
        d_squares = None if d_squares is None else d_squares.contiguous()
        norm_backward(
            _rows(x), _rows(z), weight, _rows(dy), None, d_squares,
            _rows(dx), _rows(dz), None, shares, groups, eps,
        )  # fmt: skip
        return dx, dz, None if shares is None else shares.sum(0), None, None, None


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
    ) -> tuple[Tensor, Tensor | None]:
        y, weight = residual.new_empty(residual.shape, dtype=dtype), weight.contiguous()
        total = None if update is None else residual.new_empty(residual.shape)
        update = None if update is None else _rows(update)
        norm_forward(_rows(residual), None, update, weight, y, total, None, 1, eps)
        ctx.save_for_backward(residual if total is None else total, weight)
        ctx.settings = eps, None if update is None else update.dtype
        return y, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        (total, weight), (eps, update_dtype) = ctx.saved_tensors, ctx.settings
        d_residual, total = total.new_empty(total.shape), _rows(total)
        d_update = (
            None if update_dtype is None else torch.empty_like(d_residual, dtype=update_dtype)
        )
        d_total, shares = None if d_total is None else _rows(d_total), _weight_shares(total, 1)
        norm_backward(
            total,
            None,
            weight,
            _rows(dy),
            d_total,
            None,
            _rows(d_residual),
            None,
            d_update,
            shares,
            1,
            eps,
        )
        return d_residual, d_update, shares.sum(0), None, None
