"""A linear map that can add its weight's gradient straight into an fp32 accumulator."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.kernels.fp8 import Caster
from mamba2_megatron.model.fp8 import Fp8Linear, Fp8Weight


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, with no rounding to the narrower dtype of `a` and `b`."""
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


class Projection(nn.Linear):
    """`nn.Linear` with no bias. Whoever holds it initialises it.

    With `accumulate_in_place`, the backward matmul adds into `weight.grad`, which must exist, and
    autograd never sees that gradient. Only the train step, which owns the gradients, turns it on.
    It may also set `fp8`, and then keeps that in step with the weight.
    """

    accumulate_in_place = False
    fp8: Fp8Weight | None = None

    def __init__(self, in_features: int, out_features: int, **factory: Any) -> None:
        super().__init__(in_features, out_features, bias=False, **factory)

    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        if self.fp8 is not None:
            return Fp8Linear.apply(x, self.fp8)
        if self.accumulate_in_place:
            return _AccumulatingLinear.apply(x, self.weight)
        return F.linear(x, self.weight)


def caster_of(projection: nn.Module) -> Caster | None:
    """For the kernel that computes the input of an FP8 projection. Users may swap in any module."""
    fp8 = projection.fp8 if isinstance(projection, Projection) else None
    return None if fp8 is None else fp8.input_caster


def _even_runs(rows: int) -> list[slice]:
    """A large matmul is faster without the few rows of dt that spoil its tiling."""
    even = rows - rows % 256
    return [slice(even), slice(even, rows)] if 8192 <= even < rows else [slice(rows)]


class _AccumulatingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        # The weight is not saved but referred to: it may be freed and gathered again meanwhile.
        ctx.weight = weight
        ctx.save_for_backward(x)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dy = dy.flatten(0, -2)
        for rows in _even_runs(len(ctx.weight)):
            add_product(ctx.weight.grad[rows], dy.T[rows], x.flatten(0, -2))
        return (dy @ ctx.weight).view(x.shape), None
