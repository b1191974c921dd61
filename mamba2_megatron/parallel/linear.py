"""Column- and row-parallel linear layers. Each owns its collectives and its FP8."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import E4M3, Caster, Fp8
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.fp8_linear import Fp8Linear, Fp8Weight, unsupported_fp8_shape
from mamba2_megatron.parallel.param_spec import ParamSpec, local_shape, padded_shape


class ParallelLinear(nn.Linear):
    """This rank's share of a linear map with no bias. Whoever holds it initialises it.

    Args:
        specs: the parts of its weight, in row order.
        recast_input: under FP8, cast the input again for the backward pass. That saves memory if
            another op keeps the input anyway.
    """

    def __init__(
        self,
        specs: list[ParamSpec],
        compute: ComputeConfig = PLAIN,
        *,
        recast_input: bool = False,
        **factory: Any,
    ) -> None:
        out_features, in_features = local_shape(specs, compute.tp.size)
        super().__init__(in_features, out_features, bias=False, **factory)
        if compute.fp8 and (reason := unsupported_fp8_shape(*padded_shape(specs, compute.tp.size))):
            raise UserError(reason)
        self.compute = compute
        self._recast_input = recast_input
        self._fp8: Fp8Weight | None = None

    def reset_parameters(self) -> None:
        pass

    def cast_weight(self, fp8_copies: dict[torch.UntypedStorage, Fp8]) -> None:
        """Call whenever the weight has changed. Weights that share memory share their copies."""
        if not self.compute.fp8:
            return
        if self._fp8 is None:
            memory = self.weight.untyped_storage()
            if memory not in fp8_copies:
                fp8_copies[memory] = Fp8.empty_like(self.weight, E4M3)
            self._fp8 = Fp8Weight(self.weight, fp8_copies[memory], self._recast_input)
        self._fp8.refresh()

    @property
    def input_caster(self) -> Caster | None:
        """Under FP8, lets the kernel that computes this layer's input cast it too."""
        return None if self._fp8 is None else self._fp8.input_caster

    def _matmul(self, x: Tensor) -> Tensor:
        if self.compute.fp8:
            return Fp8Linear.apply(x, self._fp8)
        if self.compute.gradient_accumulation_fusion:
            return _AccumulatingLinear.apply(x, self.weight)
        return F.linear(x, self.weight)


class ColumnParallelLinear(ParallelLinear):
    """From the residual's tokens, to this rank's output features of all the tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return self._matmul(self.compute.tp.gather_input(x))

    @property
    def input_caster(self) -> Caster | None:
        # Under sequence parallelism the cast must wait for the other ranks' tokens.
        return None if self.compute.tp.sequence else super().input_caster


class RowParallelLinear(ParallelLinear):
    """From this rank's input features of all the tokens, to the residual's tokens."""

    def forward(self, x: Tensor) -> Tensor:
        return self.compute.tp.reduce_output(self._matmul(x))

    def forward_and_sum(self, x: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        """Also sum one fp32 number a token over the ranks, in the same collective."""
        return self.compute.tp.reduce_output_with(self._matmul(x), scalars)

    @property
    def output_gradient_caster(self) -> Caster | None:
        """Under FP8, lets the kernel that computes the output's gradient cast it too."""
        unreduced = self._fp8 if self.compute.tp.size == 1 else None
        return None if unreduced is None else unreduced.gradient_caster


def input_caster_of(module: nn.Module) -> Caster | None:
    """Users may have put any module in a linear layer's place."""
    return module.input_caster if isinstance(module, ParallelLinear) else None


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, with no rounding to the narrower dtype of `a` and `b`."""
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


def _even_runs(rows: int) -> list[slice]:
    """A large matmul is faster without the few last rows that spoil its tiling."""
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
