"""Cross-entropy in Triton. One program takes one row, and reads it twice in quick succession."""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import Launch, Launches, launcher, power_of_two

BLOCK, WARPS = 16384, 32


@triton.jit
def _exp(x: Block) -> Block:
    return tl.exp2(x * 1.4426950408889634)  # spares the range checks of tl.exp


@triton.jit
def _row_logsumexp(row: Pointer, V: tl.constexpr, BLOCK: tl.constexpr) -> Float:
    """Each run of 8 columns has its own running sum, so threads meet only at the end."""
    largest, total = tl.full((BLOCK // 8,), -1e30, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)
        # The hints keep the row in the L2 cache for its second reading, and no longer.
        logits = tl.load(row + columns, columns < V, -float("inf"), eviction_policy="evict_last")
        logits = logits.to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        total = total * _exp(largest - new_largest) + tl.sum(_exp(logits - new_largest[:, None]), 1)
        largest = new_largest
    overall = tl.max(largest)
    return overall + tl.log(tl.sum(total * _exp(largest - overall)))


@triton.jit
def _logsumexp_kernel(
    logits: Pointer, out: Pointer, stride: Int, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    tl.store(out + token, _row_logsumexp(logits + token * stride, V, BLOCK))


@triton.jit
def _cross_entropy_kernel(
    logits: Pointer,
    targets: Pointer,
    normalisers: Pointer,
    losses: Pointer,
    weights: Pointer,
    z_losses: Pointer,
    stride: Int,
    Z_LOSS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * stride
    if normalisers is None:
        normaliser = _row_logsumexp(row, V, BLOCK)
    else:
        normaliser = tl.load(normalisers + token)
    target = tl.load(targets + token)
    present = (target >= 0) & (target < V)
    picked = tl.load(row + target, present, 0.0).to(tl.float32)
    tl.store(losses + token, tl.where(present, normaliser - picked, 0.0))
    if z_losses is not None:
        tl.store(z_losses + token, normaliser * normaliser * Z_LOSS)
    if weights is not None:
        weight = tl.load(weights + token)
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        for start in range(0, V, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            again = tl.load(row + columns, columns < V, 0.0, eviction_policy="evict_first")
            p = _exp(again.to(tl.float32) - normaliser)
            if Z_LOSS != 0:  # the normaliser's own gradient is the softmax
                p = p * (normaliser * (2 * Z_LOSS) + 1)
            gradient = tl.where(columns == target, p - 1, p) * weight
            tl.store(row + columns, gradient, columns < V, eviction_policy="evict_first")


def _launch_options(logits: Tensor) -> dict[str, int]:
    if logits.stride(1) != 1:
        raise ValueError("each row of logits must be contiguous")
    V = logits.shape[1]
    block = min(BLOCK, power_of_two(max(V, 8)))
    return {"V": V, "BLOCK": block, "num_warps": max(1, WARPS * block // BLOCK)}


@launcher("out")
def logsumexp_pass(logits: Tensor, out: Tensor) -> Launches:
    yield Launch(
        _logsumexp_kernel, len(logits), logits, out, logits.stride(0), **_launch_options(logits)
    )


@launcher("logits", "losses", "z_losses")
def cross_entropy_pass(
    logits: Tensor,
    targets: Tensor,
    normaliser: Tensor | None,
    losses: Tensor,
    weights: Tensor | None,
    z_loss: float,
    z_losses: Tensor | None,
) -> Launches:
    yield Launch(
        _cross_entropy_kernel,
        len(logits),
        logits,
        targets.contiguous(),
        None if normaliser is None else normaliser.contiguous(),
        losses,
        None if weights is None else weights.contiguous(),
        z_losses,
        logits.stride(0),
        z_loss,
        **_launch_options(logits),
    )
