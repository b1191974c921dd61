"""Routing tokens to experts, and running those. No token is dropped, and the host reads nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.backend import Backend, check_shapes
from mamba2_megatron.kernels.moe.passes import ExpertsPass, ExpertWeights, stages_for
from mamba2_megatron.kernels.moe.routes import Routes


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x (T, d) @ weight.T` in fp32 at least, whatever their dtypes."""
    with torch.autocast(x.device.type, enabled=False):
        wide = torch.promote_types(x.dtype, torch.float32)
        if x.is_cuda and x.dtype == torch.bfloat16:
            return _ExactLinear.apply(x, weight.to(wide))
        return x.to(wide) @ weight.to(wide).T


def top_k(
    keys: Tensor, scores: Tensor, k: int, *, backend: Backend | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the k experts with the largest `keys` (T, E). Of equal keys, the first wins.

    Returns:
        The choices (T, k), their `scores` (T, k), and whether each expert was chosen (T, E).
    """
    check_shapes("top_k", scores=(scores, keys.shape))
    return _TopK.apply(keys.detach(), scores, k, backend)


def routed_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    *,
    accumulate: bool = False,
    backend: Backend | None = None,
) -> Tensor:
    """For each token of `x` (T, d), the sum of its chosen experts' outputs, by `weights`.

    Args:
        choices: (T, k) int32, all different within a token.
        accumulate: add the experts' gradients straight to their `.grad`, outside autograd.
    """
    count, d, width = experts.out_proj.shape
    parts = (2,) * (experts.in_proj.ndim == 4)
    check_shapes(
        "routed_experts",
        x=(x, (len(choices), d)),
        weights=(weights, choices.shape),
        in_proj=(experts.in_proj, (count, *parts, width, d)),
    )
    routes = stages_for(x, backend).sort(choices, count, choices.numel())
    matrices = (matrix.to(x.dtype) for matrix in experts)  # as autocast would
    return _RoutedExperts.apply(x, weights, *matrices, routes, accumulate, backend)


class _ExactLinear(torch.autograd.Function):
    """An fp32 weight is the sum of three bf16 terms. So the tensor cores can find the product with
    a bf16 input to fp32's precision, and that input needs no fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        high = weight.to(x.dtype)
        rest = weight - high
        middle = rest.to(x.dtype)
        terms = torch.cat([high, middle, (rest - middle).to(x.dtype)])
        ctx.save_for_backward(x, high)
        return torch.mm(x, terms.T, out_dtype=weight.dtype).unflatten(1, (3, -1)).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, high = ctx.saved_tensors
        narrow = dy.to(x.dtype)
        return narrow @ high, torch.mm(narrow.T, x, out_dtype=dy.dtype)


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keys: Tensor, scores: Tensor, k: int, backend: Backend | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        choices, picked, chosen = stages_for(scores, backend).top_k(keys, scores, k)
        ctx.save_for_backward(choices)
        ctx.mark_non_differentiable(choices, chosen)
        ctx.experts = scores.shape[1]
        ctx.backend = backend
        return choices, picked, chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, d_picked: Tensor, __: Tensor) -> tuple[Tensor | None, ...]:
        spread = stages_for(d_picked, ctx.backend).spread
        return None, spread(d_picked, *ctx.saved_tensors, ctx.experts), None, None


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        in_proj: Tensor,
        out_proj: Tensor,
        routes: Routes,
        accumulate: bool,
        backend: Backend | None,
    ) -> Tensor:
        experts = ExpertWeights(in_proj, out_proj)
        y, hidden = ExpertsPass(x, weights, routes, experts, backend).forward()
        # Working copies are not saved but referred to: they may be gathered again meanwhile.
        ctx.working_copies = experts if accumulate else None
        ctx.save_for_backward(x, weights, hidden, *routes, *(() if accumulate else experts))
        ctx.backend = backend
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, hidden, *rest = ctx.saved_tensors
        experts = ctx.working_copies or ExpertWeights(*rest[3:])
        work = ExpertsPass(x, weights, Routes(*rest[:3]), experts, ctx.backend)
        dx, d_weights = work.input_gradients(dy, hidden)
        d_experts: tuple[Tensor | None, ...] = None, None
        if ctx.working_copies:
            work.weight_gradients(ExpertWeights(*(m.grad for m in ctx.working_copies)), add=True)
        elif any(ctx.needs_input_grad[2:4]):
            d_experts = ExpertWeights(*(matrix.new_empty(matrix.shape) for matrix in experts))
            work.weight_gradients(d_experts, add=False)
        return dx, d_weights, *d_experts, None, None, None
