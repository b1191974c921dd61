"""Cross-entropy and its gradient in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_UNIT = 2.0**-14  # e5m2 holds 3.5 over this, and no gradient passes 3 times its row's power of 2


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
    in_fp8: tuple[Tensor, Tensor] | None,
) -> Tensor:
    if normaliser is None:
        normaliser = logsumexp(logits)
    log_p = _widen(logits) - normaliser[:, None]
    present = (targets >= 0) & (targets < logits.shape[1])
    column = (targets * present)[:, None]
    losses = torch.where(present, -log_p.gather(1, column)[:, 0], 0)
    if z_losses is not None:
        z_losses.copy_(z_loss * normaliser.square())
    if weights is None:
        return losses
    growth = 1 + 2 * z_loss * normaliser[:, None]  # the normaliser's own gradient is the softmax
    gradient = log_p.exp_().mul_(growth)
    gradient.scatter_add_(1, column, -present[:, None].to(log_p.dtype))
    if in_fp8 is None:
        logits.copy_(gradient.mul_(weights[:, None]))
    else:
        values, factors = in_fp8
        unit = _fp8_unit(torch.where(present[:, None], gradient.gather(1, column), 1), growth)
        values.copy_(F.pad(gradient.div_(unit), (0, values.shape[1] - logits.shape[1])))
        factors.copy_(weights * unit[:, 0])
    return losses


def _fp8_unit(at_target: Tensor, growth: Tensor) -> Tensor:
    """In this unit a row fits e5m2, and its target's entry is a power of two.

    That entry is as large as all the others together, and near -1 for most tokens. Rounding it
    would err the same way for all of those.
    """
    mantissa = 2 * torch.frexp(at_target.abs()).mantissa.clamp(min=0.5)
    return mantissa * growth.abs().clamp(min=1).log2().floor().exp2() * FP8_UNIT
