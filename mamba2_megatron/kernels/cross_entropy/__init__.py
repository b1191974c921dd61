"""`cross_entropy`: the loss of each row of logits, and its gradient written over them."""

from torch import Tensor

from mamba2_megatron.kernels.backend import Backend, check_shapes, use_triton
from mamba2_megatron.kernels.cross_entropy import reference
from mamba2_megatron.kernels.launch import empty


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    normaliser: Tensor | None = None,
    gradient_weights: Tensor | None = None,
    z_loss: float = 0.0,
    z_losses: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Return the fp32 loss (n,) of each row. This op is outside autograd.

    Args:
        logits: (n, V), each row contiguous. They may be one rank's columns of a larger vocabulary.
        targets: (n,) columns. A row whose target lies outside them has a loss of zero, so the sum
            over ranks is the true loss.
        normaliser: (n,) the log-sum-exp over the whole vocabulary; by default, over `logits`.
        gradient_weights: (n,). If given, `logits` is overwritten by the gradient of the losses'
            sum with these weights.
        z_loss: that gradient also has the one of `z_loss` times the squared normaliser. The
            returned losses leave this term out.
        z_losses: (n,) fp32 and contiguous. If given, it receives this term, whole on every rank.
    """
    n = len(logits)
    check_shapes(
        "cross_entropy",
        targets=(targets, (n,)),
        normaliser=(normaliser, (n,)),
        gradient_weights=(gradient_weights, (n,)),
        z_losses=(z_losses, (n,)),
    )
    if use_triton("cross_entropy", backend, logits):
        from mamba2_megatron.kernels.cross_entropy import rows

        losses = empty(logits, n)
        rows.cross_entropy_pass(
            logits, targets, normaliser, losses, gradient_weights, float(z_loss), z_losses
        )
        return losses
    return reference.cross_entropy(logits, targets, normaliser, gradient_weights, z_loss, z_losses)


def logsumexp(logits: Tensor, *, backend: Backend | None = None) -> Tensor:
    """(n, V) -> (n,) in fp32, with no fp32 copy of the logits on a GPU."""
    if use_triton("cross_entropy", backend, logits):
        from mamba2_megatron.kernels.cross_entropy import rows

        out = empty(logits, len(logits))
        rows.logsumexp_pass(logits, out)
        return out
    return reference.logsumexp(logits)
