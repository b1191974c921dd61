"""FlashAttention within packed documents, in a form that can stand between CUDA graphs.

Its grid depends on the documents, so no graph may hold it. The host launches it, and copies the
results to where the next graph reads them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.columns import new_gradient, slot_of
from mamba2_megatron.kernels.launch import empty
from mamba2_megatron.parallel.documents import PackedDocuments
from mamba2_megatron.parallel.transfer import RunEagerly
from mamba2_megatron.torch_internals import flash_attention_backward, flash_attention_forward


class PackedAttention(torch.autograd.Function):
    """Causal attention on q, k and v (b, T, heads, P), in half precision on a GPU."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        documents: PackedDocuments,
        run_eagerly: RunEagerly,
        scale: float | None,
    ) -> Tensor:
        b, T, heads, _ = q.shape
        y, log_sums = q.new_empty(q.shape), empty(q, heads, b * T)
        run_eagerly(partial(_forward, documents, scale), log_sums, q, k, v, y)
        ctx.save_for_backward(log_sums, q, k, v, y)
        ctx.documents = documents
        ctx.run_eagerly = run_eagerly
        ctx.scale = scale
        ctx.slots_of_inputs = [slot_of(t) for t in (q, k, v)]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        log_sums, *qkv, y = ctx.saved_tensors
        gradients = list(map(new_gradient, ctx.slots_of_inputs, qkv))
        launch = partial(_backward, ctx.documents, ctx.scale)
        ctx.run_eagerly(launch, log_sums, dy.contiguous(), *qkv, y, *gradients)
        return *gradients, None, None, None


def _forward(
    documents: PackedDocuments, scale: float | None, log_sums: Tensor, *tensors: Tensor
) -> None:
    *qkv, y = (t.flatten(0, 1) for t in tensors)
    found = flash_attention_forward(qkv, *_bounds(documents), scale)
    y.copy_(found[0])
    log_sums.copy_(found[1])


def _backward(
    documents: PackedDocuments, scale: float | None, log_sums: Tensor, *tensors: Tensor
) -> None:
    dy, *qkv, y, dq, dk, dv = (t.flatten(0, 1) for t in tensors)
    found = flash_attention_backward(dy, qkv, y, log_sums, *_bounds(documents), scale)
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        target.copy_(gradient)


def _bounds(documents: PackedDocuments) -> tuple[Tensor, int]:
    assert documents.lengths is not None and documents.cu_seqlens is not None
    return documents.cu_seqlens, max(documents.lengths)
