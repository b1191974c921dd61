"""The output projection and cross-entropy, a chunk of tokens at a time."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.kernels.cross_entropy import cross_entropy, logsumexp
from mamba2_megatron.model.projection import add_product
from mamba2_megatron.parallel.tensor import TensorParallel
from mamba2_megatron.parallel.transfer import all_gather

# Each chunk reads and writes the whole fp32 weight gradient, so much smaller ones cost time.
CHUNK_TOKENS = 4096


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    scale: float,
    vocab_size: int,
    tp: TensorParallel,
) -> Tensor:
    """`scale` times the cross-entropy of each token: hidden (b, T, d), targets (b, T) -> (b, T).

    `weight` is this rank's rows of the output projection, perhaps followed by padding.

    A chunk's gradients are found while its logits exist, so the weight's is added to
    `weight.grad` at once. With gradients enabled, the caller must therefore back-propagate the
    plain sum of the result, once. Any other factor belongs in `scale`.
    """
    differentiate = torch.is_grad_enabled() and hidden.requires_grad
    return _TokenLosses.apply(hidden, weight, targets, scale, vocab_size, tp, differentiate)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: float,
        vocab_size: int,
        tp: TensorParallel,
        differentiate: bool,
    ) -> Tensor:
        rows = vocab_size // tp.size
        flat, local_targets = hidden.flatten(0, 1), targets.flatten() - tp.rank * rows
        d_flat = torch.empty_like(flat) if differentiate else None
        losses = []
        for start in range(0, len(flat), CHUNK_TOKENS):
            chunk = slice(start, start + CHUNK_TOKENS)
            logits = flat[chunk] @ weight.T
            real = logits[:, :rows]  # padding rows are zero, so their logits are a zero gradient
            loss = cross_entropy(
                real,
                local_targets[chunk],
                normaliser=None if tp.group is None else _normaliser(real, tp),
                gradient_scale=scale if differentiate else None,
            )
            losses.append(loss)
            if d_flat is not None:
                assert weight.grad is not None
                torch.mm(logits, weight, out=d_flat[chunk])
                add_product(weight.grad, logits.T, flat[chunk])
            del logits, real  # before the next chunk's are allocated
        ctx.save_for_backward(d_flat)
        ctx.shape = hidden.shape
        result = torch.cat(losses).mul_(scale)
        if tp.group is not None:
            tp.communicate(dist.all_reduce, result)
        return result.view(targets.shape)

    @staticmethod
    def backward(ctx: Any, _ones: Tensor) -> tuple[Tensor | None, ...]:
        (d_flat,) = ctx.saved_tensors
        return d_flat.view(ctx.shape), None, None, None, None, None, None


def _normaliser(logits: Tensor, tp: TensorParallel) -> Tensor:
    """The log-sum-exp over every rank's columns. One number a token travels, never the logits."""
    local = logsumexp(logits)
    gathered = local.new_empty(tp.size, len(local))
    tp.communicate(all_gather, gathered.view(-1), local)
    return gathered.logsumexp(0)
