"""The memory that one micro-batch takes in each kind of layer, on the Triton kernels."""

from dataclasses import dataclass

from mamba2_megatron.estimation import EMBEDDING, HEAD
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.model.cost import FP32
from mamba2_megatron.model.loss import CHUNK_TOKENS


@dataclass(frozen=True)
class Activations:
    saved: int  # bytes, from the layer's forward pass to its backward pass
    scratch: int  # the most that either pass needs on top of that


def activations(work: Workload) -> dict[str, Activations]:
    blocks = {kind: _block(work, kind) for kind in work.costs}
    return {EMBEDDING: _embedding(work), **blocks, HEAD: _head(work)}


def _block(work: Workload, kind: str) -> Activations:
    """Add the norm and the first linear layer's input to what the kind counts for itself."""
    mixer, weights = work.costs[kind], work.weights[kind]
    residual, normalised = FP32 * work.residual, work.itemsize * work.residual
    saved = normalised + mixer.saved
    if work.sp or work.saves_fp8(kind):  # otherwise the linear layer shares the norm's output
        saved += (1 if work.saves_fp8(kind) else work.itemsize) * work.tokens * work.model.d_model
    # Forward, the old residual and update outlive the new. Backward, the residual's gradient waits.
    scratch = max(2 * (residual + normalised), residual + mixer.scratch)
    if work.is_fp8(kind) and weights.matrices:
        # The projection's gradient is cast. Except on Hopper, it is also transposed, and the
        # weight's is in bf16.
        projected = work.itemsize * work.tokens * weights.matrices[0][0]
        scratch = max(scratch, residual + projected + 2 * weights.linears)
    if work.tp_overlaps:  # out_proj's weight gradient comes last
        scratch += work.itemsize * work.tokens * work.model.d_model
    if work.recompute == "full":
        kept = residual
        if all(map(work.takes_chunks, work.costs)):  # then the norms are not recomputed
            kept = normalised * (1 + mixer.sums_scalars)
        return Activations(kept, saved + scratch)
    return Activations(saved, scratch)


def _embedding(work: Workload) -> Activations:
    """The lookup's gradient is cast to fp32, and summed by token into a table as large."""
    return Activations(0, (work.itemsize + 2 * FP32) * work.tokens * work.model.d_model)


def _head(work: Workload) -> Activations:
    [(vocabulary, width)] = work.weights[HEAD].matrices
    hidden = work.itemsize * work.tokens * width
    logits = work.itemsize * min(work.tokens, CHUNK_TOKENS) * vocabulary
    normalised = work.itemsize * work.residual
    residuals = 2 * FP32 * work.residual + normalised  # the last layer's two outputs, and their sum
    # The hidden state's gradient is found with the loss, and saved.
    return Activations(normalised + hidden, residuals + logits + (hidden if work.sp else 0))
