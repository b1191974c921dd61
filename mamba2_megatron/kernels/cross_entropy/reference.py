"""Cross-entropy and its gradient in plain PyTorch."""

import torch
from torch import Tensor


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def logsumexp(logits: Tensor) -> Tensor:
    return _widen(logits).logsumexp(-1)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    normaliser: Tensor | None,
    weights: Tensor | None,
    z_loss: float,
    z_losses: Tensor | None,
) -> Tensor:
    if normaliser is None:
        normaliser = logsumexp(logits)
    log_p = _widen(logits) - normaliser[:, None]
    present = (targets >= 0) & (targets < logits.shape[1])
    column = (targets * present)[:, None]
    losses = torch.where(present, -log_p.gather(1, column)[:, 0], 0)
    if z_losses is not None:
        z_losses.copy_(z_loss * normaliser.square())
    if weights is not None:
        gradient = log_p.exp_()
        if z_loss:  # the normaliser's own gradient is the softmax
            gradient *= 1 + 2 * z_loss * normaliser[:, None]
        gradient.scatter_add_(1, column, -present[:, None].to(log_p.dtype))
        logits.copy_(gradient.mul_(weights[:, None]))
    return losses
