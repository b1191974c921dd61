"""Column- and row-parallel linear layers. Each owns its collectives and its FP8."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.fp8 import E4M3, Caster, Fp8
from mamba2_megatron.parallel.backlog import Backlog
from mamba2_megatron.parallel.chunks import ChunkedInput, ChunkedOutput, Reduction
from mamba2_megatron.parallel.compute import PLAIN, ComputeConfig
from mamba2_megatron.parallel.fp8_linear import Fp8Weight, unsupported_fp8_shape
from mamba2_megatron.parallel.param_spec import ParamSpec, local_shape, padded_shape

# From this many features on a rank, a matmul outlasts two collectives of its tokens, on H100s.
WIDE = 3840
WIDE_IN_FP8 = 6144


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

    @property
    def _matmuls(self) -> Any:
        """An `Fp8Weight` or a `_PlainWeight`. Each method takes the operands that another made."""
        if not self.compute.fp8:
            return _PlainWeight(self.weight)
        assert self._fp8 is not None
        return self._fp8

    def _is_wide(self, features: int) -> bool:
        tp = self.compute.tp
        least = WIDE_IN_FP8 if self.compute.fp8 else WIDE
        return tp.sequence and tp.chunks > 1 and features >= least

    def _matmul(self, x: Tensor) -> Tensor:
        if not self.compute.gradient_accumulation_fusion:
            return F.linear(x, self.weight)
        matmuls = self._matmuls
        with torch.no_grad():
            operand = matmuls.cast_input(x.flatten(0, -2))
            y = matmuls.output(operand, x.dtype)
        return self._as_product(y, x, operand)

    def _as_product(
        self, y: Tensor, x: Tensor, operand: Tensor | Fp8 | None, halves: bool = False
    ) -> Tensor:
        """Tell autograd that `y` (b T, n) is this layer's product with `x`, or is about to be.

        With `halves`, each half of the tokens adds to the weight's gradient by itself.
        """
        y = y.unflatten(0, x.shape[:-1])
        if not torch.is_grad_enabled():
            return y
        backlog = self.compute.tp.backlog
        return _Product.apply(x, self.weight, self._matmuls, backlog, halves, (operand, y))


class ColumnParallelLinear(ParallelLinear):
    """From the residual's tokens, to this rank's output features of all the tokens."""

    def forward(self, x: Tensor | ChunkedInput) -> Tensor:
        tp = self.compute.tp
        if isinstance(x, ChunkedInput):
            return self._gather_and_multiply(x, x.pieces)
        if tp.sequence and tp.chunks > 1:
            return self._gather_and_multiply(ChunkedInput.of(tp, x), [x])
        return self._matmul(tp.gather_input(x))

    def _gather_and_multiply(self, x: ChunkedInput, share: list[Tensor]) -> Tensor:
        matmuls = self._matmuls
        y = self.weight.new_empty(x.chunks[-1].stop, len(self.weight))

        def multiply(tokens: Tensor, rows: slice) -> None:
            matmuls.output(matmuls.cast_input(tokens, to_keep=False), y.dtype, y[rows])

        is_wide = self._is_wide(len(self.weight))
        whole = x.gather(multiply, is_wide).unflatten(0, (x.rows, -1))
        # Each half hides one of the backward pass's collectives, so out_proj's can run alone.
        halves = is_wide and not self.compute.fp8
        return self._as_product(y, self.compute.tp.as_gathered(whole, share), None, halves)

    @property
    def input_caster(self) -> Caster | None:
        # Under sequence parallelism the cast must wait for the other ranks' tokens.
        return None if self.compute.tp.sequence else super().input_caster

    @property
    def output_gradient_caster(self) -> Caster | None:
        """Under FP8, lets the kernel that computes the output's gradient cast it too."""
        return None if self._fp8 is None else self._fp8.gradient_caster


class RowParallelLinear(ParallelLinear):
    """From this rank's input features of all the tokens, to the residual's tokens."""

    returns_chunks = False  # a `Block` sets it, if its mixer `takes_chunks`

    def forward(self, x: Tensor) -> Any:
        """A tensor, or a `ChunkedOutput` if it `returns_chunks`."""
        tp = self.compute.tp
        if tp.group is None or not self.compute.gradient_accumulation_fusion:
            return tp.reduce_output(self._matmul(x))
        return self._multiply_and_reduce(x, [], lambda total: total)

    def forward_and_sum(
        self, x: Tensor, scalars: Tensor, then: Callable[[Tensor, Tensor], Tensor]
    ) -> Any:
        """Also sum one fp32 number a token over the ranks, in the same collective.

        `then` is a per-token function of the output and those sums. Its result is returned,
        as `forward` would.
        """
        tp, dtype = self.compute.tp, scalars.dtype
        if not self.compute.gradient_accumulation_fusion:
            return then(*tp.reduce_output_with(self._matmul(x), scalars))
        columns = tp.scalars_to_columns(scalars, x.dtype)
        return self._multiply_and_reduce(
            x, [columns], lambda total: then(*tp.split_scalars(total, dtype))
        )

    def _multiply_and_reduce(
        self, x: Tensor, more_columns: list[Tensor], then: Callable[[Tensor], Tensor]
    ) -> Tensor | ChunkedOutput:
        tp, matmuls = self.compute.tp, self._matmuls
        widths = [len(self.weight), *(t.shape[-1] for t in more_columns)]
        partial = x.new_empty(x.shape[:-1].numel(), sum(widths))
        y, *places = partial.split(widths, dim=1)
        for place, values in zip(places, more_columns, strict=True):
            place.copy_(values.detach().flatten(0, 1))
        operand = matmuls.cast_input(x.detach().flatten(0, 1))
        # A recomputation stops here, unless something later in the layer saves the output.
        columns = [self._as_product(y, x, operand), *more_columns]

        def multiply(rows: slice) -> None:
            part = operand[rows] if isinstance(operand, Tensor) else operand.rows(rows)
            matmuls.output(part, y.dtype, y[rows])

        reduction = Reduction(tp, partial, multiply, self._is_wide(x.shape[-1]))
        if self.returns_chunks:
            pieces = tp.as_reduced([piece[None] for piece in reduction.pieces], columns)
            return ChunkedOutput(reduction, pieces, then, len(x))
        reduction.wait(len(reduction.pieces))
        return then(*tp.as_reduced([reduction.total.unflatten(0, (len(x), -1))], columns))

    @property
    def output_gradient_caster(self) -> Caster | None:
        """Under FP8, lets the kernel that computes the output's gradient cast it too."""
        unreduced = self._fp8 if self.compute.tp.size == 1 else None
        return None if unreduced is None else unreduced.gradient_caster


def input_caster_of(module: nn.Module) -> Caster | None:
    """Users may have put any module in a linear layer's place."""
    return module.input_caster if isinstance(module, ParallelLinear) else None


def output_gradient_caster_of(module: nn.Module) -> Caster | None:
    return module.output_gradient_caster if isinstance(module, ColumnParallelLinear) else None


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


class _PlainWeight:
    """The three matmuls of a weight in its own dtype, under the names that `Fp8Weight` has."""

    def __init__(self, weight: Tensor) -> None:
        # The weight is not saved but referred to: it may be freed and gathered again meanwhile.
        self._weight = weight

    def cast_input(self, x: Tensor, *, to_keep: bool = True) -> Tensor:
        return x

    cast_gradient = cast_input

    def output(self, x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        return torch.mm(x, self._weight.detach().T, out=out)

    def keep(self, x: Tensor, operand: Tensor | None) -> tuple[Tensor, ...]:
        return (x,)

    def input_gradient(self, dy: Tensor, dtype: torch.dtype) -> Tensor:
        return dy @ self._weight

    def add_weight_gradient(self, kept: Sequence[Tensor], dy: Tensor) -> None:
        total = self._weight.grad
        assert total is not None
        for rows in _even_runs(len(total)):
            add_product(total[rows], dy.T[rows], kept[0])


class _Product(torch.autograd.Function):
    """The backward pass of `x @ weight.T`. It adds to `weight.grad` itself, outside autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        _weight: Tensor,
        matmuls: Any,
        backlog: Backlog,
        halves: bool,
        operand_and_output: tuple[Any, Tensor],
    ) -> Tensor:
        operand, y = operand_and_output
        ctx.matmuls = matmuls
        ctx.backlog = backlog
        ctx.halves = halves
        ctx.save_for_backward(*matmuls.keep(x.flatten(0, -2), operand))
        return y.data  # or autograd would take the matmul that fills it for a change in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        matmuls, kept = ctx.matmuls, ctx.saved_tensors
        operand = matmuls.cast_gradient(dy.flatten(0, -2))
        terms = [(kept, operand)]
        if ctx.halves:
            terms = [((x,), d) for x, d in zip(kept[0].chunk(2), operand.chunk(2), strict=True)]
        for term in terms:
            ctx.backlog.add(functools.partial(matmuls.add_weight_gradient, *term))
        dx = matmuls.input_gradient(operand, dy.dtype)
        return dx.unflatten(0, dy.shape[:-1]), None, None, None, None, None
