"""The LM head and the vocab-parallel cross-entropy, fused, a chunk of tokens at a time.

`hidden` is (b, T, d). `weight` is this rank's rows of the LM head, perhaps followed by padding.
`targets` and `weights` are (b, T), on the device: each token's loss is multiplied by its weight.
`z_loss` times a token's squared log-normaliser is minimised too, and is reported apart.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mamba2_megatron.kernels.cross_entropy import cross_entropy, logsumexp
from mamba2_megatron.parallel.linear import add_product
from mamba2_megatron.parallel.tensor import TensorParallel
from mamba2_megatron.parallel.transfer import all_gather

# Each chunk reads and writes the whole fp32 weight gradient, so much smaller ones cost time.
CHUNK_TOKENS = 4096


class TokenLosses(NamedTuple):
    losses: Tensor  # (b, T), weighted
    z_losses: Tensor | None  # likewise, unless `z_loss` is 0
    d_hidden: Tensor | None  # the gradient of the sum of both


class Loss(NamedTuple):
    """Weighted sums over the tokens."""

    total: Tensor  # of the other two. Only this one has a gradient
    cross_entropy: Tensor
    z_loss: Tensor | None
    row_losses: Tensor  # (b,), the terms of `cross_entropy`


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    weights: Tensor,
    vocab_size: int,
    tp: TensorParallel,
    z_loss: float = 0.0,
) -> Loss:
    """Its `total` is a scalar that autograd can do anything with."""
    if weights.requires_grad:
        raise ValueError("the tokens' weights take no gradient: detach them")
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return Loss(
        *_Loss.apply(hidden, weight, targets, weights, vocab_size, tp, z_loss, differentiate)
    )


@torch.no_grad()
def token_losses(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    weights: Tensor,
    vocab_size: int,
    tp: TensorParallel,
    d_weight: Tensor | None = None,
    z_loss: float = 0.0,
) -> TokenLosses:
    """The same outside autograd. Given `d_weight`, this adds the weight's gradient to it.

    A chunk's gradients are found while its logits exist. The train step, whose backward pass
    starts here, thus needs no second gradient of the LM head's size.
    """
    rows = vocab_size // tp.size
    flat = hidden.flatten(0, 1)
    local_targets = targets.flatten() - tp.rank * rows
    weights = weights.flatten()
    d_flat = None if d_weight is None else torch.empty_like(flat)
    wide = torch.promote_types(flat.dtype, torch.float32)
    z_losses = flat.new_empty(len(flat), dtype=wide) if z_loss else None
    losses = []
    for start in range(0, len(flat), CHUNK_TOKENS):
        chunk = slice(start, start + CHUNK_TOKENS)
        logits = flat[chunk] @ weight.T
        real = logits[:, :rows]  # padding rows are zero, so their logits are a zero gradient
        loss = cross_entropy(
            real,
            local_targets[chunk],
            normaliser=None if tp.group is None else _normaliser(real, tp),
            gradient_weights=None if d_weight is None else weights[chunk],
            z_loss=z_loss,
            z_losses=None if z_losses is None else z_losses[chunk],
        )
        losses.append(loss)
        if d_flat is not None and d_weight is not None:
            torch.mm(logits, weight, out=d_flat[chunk])
            add_product(d_weight, logits.T, flat[chunk])
        del logits, real  # before the next chunk's are allocated
    result = torch.cat(losses).mul_(weights)
    if tp.group is not None:
        tp.communicate(dist.all_reduce, result)
    return TokenLosses(
        result.view(targets.shape),
        None if z_losses is None else z_losses.mul_(weights).view(targets.shape),
        None if d_flat is None else d_flat.view_as(hidden),
    )


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        weights: Tensor,
        vocab_size: int,
        tp: TensorParallel,
        z_loss: float,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        device = hidden.device.type
        wide = torch.promote_types(weight.dtype, torch.float32)
        d_weight = torch.zeros_like(weight, dtype=wide) if differentiate else None
        unit = None
        if hidden.dtype == torch.float16:
            # The gradients are found before any loss scale is known, and must not underflow.
            unit = weights.abs().max().to(wide).clamp(min=torch.finfo(wide).tiny)
            weights = weights.to(wide) / unit
        with torch.autocast(device, enabled=False):  # the norm before has chosen the dtype
            losses, z_losses, d_hidden = token_losses(
                hidden, weight.to(hidden.dtype), targets, weights, vocab_size, tp, d_weight, z_loss
            )
        d_weight = None if d_weight is None else d_weight.to(weight.dtype)
        ctx.save_for_backward(d_hidden, d_weight, unit)
        if unit is not None:
            losses = losses * unit
            z_losses = None if z_losses is None else z_losses * unit
        rows = losses.sum(dim=1)
        plain = rows.sum()
        z_sum = None if z_losses is None else z_losses.sum()
        ctx.mark_non_differentiable(*(term for term in (plain, z_sum, rows) if term is not None))
        return plain.clone() if z_sum is None else plain + z_sum, plain, z_sum, rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor, *_: object) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, unit = ctx.saved_tensors
        factor = factor if unit is None else factor * unit
        return d_hidden * factor, d_weight * factor, None, None, None, None, None, None


def _normaliser(logits: Tensor, tp: TensorParallel) -> Tensor:
    """The log-sum-exp over every rank's columns. One number a token travels, never the logits."""
    local = logsumexp(logits)
    gathered = local.new_empty(tp.size, len(local))
    tp.communicate(all_gather, gathered.view(-1), local)
    return gathered.logsumexp(0)
