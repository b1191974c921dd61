"""The memory that one micro-batch takes in each kind of layer, on the Triton kernels."""

import math
from dataclasses import dataclass

from mamba2_megatron.config.model import ATTENTION, MAMBA, MLP
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.model.loss import CHUNK_TOKENS
from mamba2_megatron.planning import EMBEDDING, ENDS, HEAD
from mamba2_megatron.planning.workload import FP32, Workload


@dataclass(frozen=True)
class Activations:
    saved: int  # bytes, from the layer's forward pass to its backward pass
    scratch: int  # the most that either pass needs on top of that


def activations(work: Workload) -> dict[str, Activations]:
    count = {EMBEDDING: _embedding, MAMBA: _mamba, ATTENTION: _attention, MLP: _mlp, HEAD: _head}
    return {
        kind: count[kind](work) if kind in ENDS else _block(work, kind, count[kind](work))
        for kind in work.layers.kinds
    }


def state_elements(work: Workload) -> int:
    """In the states that SSD stores for a micro-batch."""
    return work.micro_batch * math.ceil(work.span / CHUNK_LENGTH) * work.inner * work.model.d_state


def _block(work: Workload, kind: str, mixer: Activations) -> Activations:
    """Add the norm and the input projection, which all kinds have."""
    residual, normalised = FP32 * work.residual, work.itemsize * work.residual
    saved = normalised + mixer.saved
    if work.sp or work.saves_fp8(kind):  # otherwise the projection shares the norm's output
        saved += _projection_input(work, kind, work.model.d_model)
    # Forward, the old residual and update outlive the new. Backward, the residual's gradient waits.
    scratch = max(2 * (residual + normalised), residual + mixer.scratch)
    if work.fp8:  # the projection's gradient is cast and transposed, and the weight's is in bf16
        projected = work.itemsize * work.tokens * work.weights[kind].matrices[0][0]
        scratch = max(scratch, residual + projected + 2 * work.weights[kind].size)
    if work.recompute == "full":
        return Activations(residual, saved + scratch)
    return Activations(saved, scratch)


def _projection_input(work: Workload, kind: str, width: int) -> int:
    return (1 if work.saves_fp8(kind) else work.itemsize) * work.tokens * width


def _mamba(work: Workload) -> Activations:
    column = work.itemsize * work.tokens
    projected = column * work.weights[MAMBA].matrices[0][0]
    convolved, gated = column * work.convolved, column * work.inner
    states = work.itemsize * state_elements(work)
    plane = FP32 * work.tokens * work.heads  # one number for each token and head

    saved = projected + convolved + gated
    scratch = projected + convolved + states + 6 * plane  # gradients, in SSD's backward pass
    if work.shares_group:  # the output, before the norm's division
        saved += work.itemsize * work.residual
    if work.saves_fp8(MAMBA):
        saved += _projection_input(work, MAMBA, work.inner)
    if work.recompute != "selective":
        return Activations(saved + states + 5 * plane, scratch)
    if work.layout.cp > 1:  # the state that came from the rank before
        saved += FP32 * work.micro_batch * work.inner * work.model.d_state
    return Activations(saved, scratch + states + 5 * plane)


def _attention(work: Workload) -> Activations:
    model, cp = work.model, work.layout.cp
    (projected_width, _), (_, output_width) = work.weights[ATTENTION].matrices
    projected = work.itemsize * work.tokens * projected_width
    query_heads, key_heads = work.attention_heads()
    head = work.itemsize * work.tokens * cp * model.attn_head_dim
    q, k = query_heads * head, key_heads * head
    repeats_keys = k < q and work.itemsize == FP32  # those kernels take no grouped queries

    saved = q + FP32 * work.tokens * cp * query_heads  # the output, and its log-sum-exp
    if model.attn_conv:
        saved += projected
    if not (repeats_keys and model.rotary_dim):  # q, k and v share a buffer, which any one holds
        saved += q + 2 * k
    if model.rotary_dim:
        angles = FP32 * work.config.data.seq_len * model.rotary_dim
        saved += angles + (q if repeats_keys else q + k)
    if repeats_keys:
        saved += 2 * q
    if work.fp8:
        saved += _projection_input(work, ATTENTION, output_width)
    elif cp > 1 or (work.packed and work.itemsize == FP32):  # the projection then reads a copy
        saved += q
    # The output's gradient, those of q, k and v, and the fp32 sum in which q's is found.
    gradients = q + 2 * (q if repeats_keys else k)
    copies = 2 if work.packed else 1  # packed attention finds them elsewhere first
    return Activations(saved, q + copies * gradients + 2 * q)


def _mlp(work: Workload) -> Activations:
    (hidden_width, _), (_, output_width) = work.weights[MLP].matrices
    hidden = work.itemsize * work.tokens * hidden_width
    return Activations(hidden + _projection_input(work, MLP, output_width), hidden)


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
