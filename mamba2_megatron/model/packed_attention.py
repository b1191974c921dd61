"""FlashAttention within packed documents, in a form that can stand between CUDA graphs.

Its grid depends on the documents, so no graph may hold it. The host launches it, and copies the
results to where the next graph reads them. torch's `varlen_attn` makes the same two calls, but
leaves the second to autograd.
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
    ) -> Tensor:
        b, T, heads, _ = q.shape
        y, log_sums = q.new_empty(q.shape), empty(q, heads, b * T)
        run_eagerly(partial(_forward, documents), log_sums, q, k, v, y)
        ctx.save_for_backward(log_sums, q, k, v, y)
        ctx.documents = documents
        ctx.run_eagerly = run_eagerly
        ctx.slots_of_inputs = [slot_of(t) for t in (q, k, v)]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        log_sums, *qkv, y = ctx.saved_tensors
        gradients = list(map(new_gradient, ctx.slots_of_inputs, qkv))
        launch = partial(_backward, ctx.documents)
        ctx.run_eagerly(launch, log_sums, dy.contiguous(), *qkv, y, *gradients)
        return *gradients, None, None


def _forward(documents: PackedDocuments, log_sums: Tensor, *tensors: Tensor) -> None:
    *qkv, y = (t.flatten(0, 1) for t in tensors)
    found = torch.ops.aten._flash_attention_forward(
        *qkv, **_causal_within(documents), return_debug_mask=False
    )
    y.copy_(found[0])
    log_sums.copy_(found[1])


def _backward(documents: PackedDocuments, log_sums: Tensor, *tensors: Tensor) -> None:
    *given, dq, dk, dv = (t.flatten(0, 1) for t in tensors)
    no_dropout = dq.new_empty(2, dtype=torch.uint64)
    found = torch.ops.aten._flash_attention_backward(
        *given, log_sums, **_causal_within(documents), rng_state=no_dropout, unused=no_dropout
    )
    for target, gradient in zip((dq, dk, dv), found, strict=True):
        target.copy_(gradient)


def _causal_within(documents: PackedDocuments) -> dict[str, Any]:
    assert documents.lengths is not None
    offsets = documents.cu_seqlens
    longest = max(documents.lengths)
    bounds = dict(cum_seq_q=offsets, cum_seq_k=offsets, max_q=longest, max_k=longest)
    return dict(bounds, dropout_p=0.0, is_causal=True)
