"""How long one micro-batch takes in each kind of layer, forward and backward.

A matmul is bound by arithmetic. Every other kernel is bound by memory, so its time is the bytes
that it reads and writes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mamba2_megatron.config.model import ATTENTION, MAMBA, MLP
from mamba2_megatron.model.loss import CHUNK_TOKENS
from mamba2_megatron.planning import EMBEDDING, ENDS, HEAD, hardware
from mamba2_megatron.planning.activations import state_elements
from mamba2_megatron.planning.traffic import Network, Transfer, layer_transfers
from mamba2_megatron.planning.workload import FP32, Workload


@dataclass(frozen=True, slots=True)
class Cost:
    """Seconds on each resource."""

    gpu: float = 0
    host: float = 0  # launching, which the GPU hides while it has work queued
    waiting: float = 0  # transfers that the next kernel needs
    background: float = 0  # transfers that run beside the kernels

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.gpu + other.gpu,
            self.host + other.host,
            self.waiting + other.waiting,
            self.background + other.background,
        )

    def __mul__(self, times: float) -> "Cost":
        return Cost(
            self.gpu * times, self.host * times, self.waiting * times, self.background * times
        )


class Passes(NamedTuple):
    forward: Cost
    backward: Cost  # with any recomputation


class Op(NamedTuple):
    """GPU seconds."""

    forward: float
    backward: float


def streaming(work: Workload, size: float, kernels: float = 1) -> float:
    """The time to read and write `size` bytes in all."""
    rate = work.cluster.card.memory_gbps * 1e9 * hardware.MEMORY_EFFICIENCY
    return size / rate + kernels * hardware.KERNEL_SECONDS


def layer_passes(work: Workload, kind: str) -> Passes:
    if kind == EMBEDDING:
        ops = [_embedding(work)]
    elif kind == HEAD:
        ops = [_add_norm(work), _loss(work)]
    else:
        middle = {MAMBA: _mamba, ATTENTION: _attention, MLP: _mlp}[kind](work)
        projections = [_projection(work, kind, *shape) for shape in work.weights[kind].matrices]
        ops = [_add_norm(work), *projections, *middle]
    host_forward, host_backward = _launching(work, kind)
    forward = Cost(sum(op.forward for op in ops), host_forward)
    backward = Cost(sum(op.backward for op in ops), host_backward)

    if work.recompute == "full" and kind not in ENDS:
        backward += forward + Cost(host=hardware.HOST_CHECKPOINT_SECONDS)
    elif work.recompute == "selective" and kind == MAMBA:
        backward += Cost(_ssd_stage(work, hardware.SSD_STATES), hardware.HOST_STATES_SECONDS)
    if work.replays:  # only the transfers, which cut the graphs, are left to the host
        forward, backward = Cost(forward.gpu), Cost(backward.gpu)
    transfers = layer_transfers(work, kind)
    return Passes(
        forward + blocking(work, transfers.forward),
        backward + blocking(work, transfers.recomputed + transfers.backward),
    )


def blocking(work: Workload, transfers: list[Transfer]) -> Cost:
    network = Network(work)
    return Cost(
        gpu=streaming(work, sum(transfer.size for transfer in transfers), len(transfers)),
        host=hardware.HOST_TRANSFER_SECONDS * len(transfers),
        waiting=sum(map(network.seconds, transfers)),
    )


def _launching(work: Workload, kind: str) -> tuple[float, float]:
    extra = 2 * hardware.HOST_CAST_SECONDS if work.fp8 and kind not in ENDS else 0
    if kind == MAMBA:
        extra += hardware.HOST_SHARED_GROUP_SECONDS * work.shares_group
        extra += hardware.HOST_RELAY_SECONDS * (work.layout.cp > 1)
    if kind == ATTENTION and work.packed:
        extra += hardware.HOST_PACKED_SECONDS
    forward, backward = hardware.HOST_LAYER_SECONDS[kind]
    return forward + extra, backward + extra


def _matmul(work: Workload, weights: int, tokens: int, fp8: bool = False) -> float:
    card = work.cluster.card
    peak = card.fp32_tflops if work.itemsize == FP32 else card.tflops
    tflops = peak * (2 * hardware.FP8_MATMUL_EFFICIENCY if fp8 else hardware.MATMUL_EFFICIENCY)
    return 2 * weights * tokens / (tflops * 1e12) + hardware.KERNEL_SECONDS


def _projection(work: Workload, kind: str, outputs: int, inputs: int) -> Op:
    size = outputs * inputs
    matmul = _matmul(work, size, work.tokens, work.fp8)
    accumulation = streaming(work, 2 * FP32 * size)  # the weight's gradient is read and written
    if not work.fp8:
        return Op(matmul, matmul + max(matmul, accumulation))
    # A cast reads bf16 and writes FP8 twice. The norms spare the input's the bf16 pass.
    cast_input = streaming(work, 3 * work.tokens * inputs, kernels=2)
    cast_again = 0 if work.saves_fp8(kind) else streaming(work, 4 * work.tokens * inputs, kernels=3)
    cast_gradient = streaming(work, 4 * work.tokens * outputs, kernels=3)
    accumulation = streaming(work, (2 + 2 * FP32) * size)  # in a pass of its own
    return Op(cast_input + matmul, cast_again + cast_gradient + 2 * matmul + accumulation)


def _columns(work: Workload, forward: int, backward: int) -> Op:
    """An op that reads and writes that many activations for each token."""
    column = work.itemsize * work.tokens
    return Op(streaming(work, column * forward), streaming(work, column * backward, kernels=2))


def _add_norm(work: Workload) -> Op:
    forward, backward = (work.residual * (2 * FP32 + n * work.itemsize) for n in (2, 3))
    return Op(streaming(work, forward), streaming(work, backward, kernels=2))


def _mamba(work: Workload) -> list[Op]:
    convolution = _columns(work, 2 * work.convolved, 3 * work.convolved)
    gated_norm = _columns(work, 3 * work.inner, 5 * work.inner)
    ssd = Op(_ssd_stage(work, hardware.SSD_FORWARD), _ssd_stage(work, hardware.SSD_BACKWARD))
    ops = [convolution, ssd, gated_norm]
    if work.layout.cp > 1:  # one more sweep each way, ahead of the relay
        ops.append(_columns(work, work.inner, work.inner))
    if work.shares_group:  # the squares are appended to the output, which is later divided
        rows, share = (
            work.itemsize * work.tokens * work.model.d_model,
            work.itemsize * work.residual,
        )
        ops.append(Op(streaming(work, 2 * rows + 2 * share, 12), streaming(work, 3 * share, 10)))
    return ops


def _ssd_stage(work: Workload, passes: hardware.SsdPasses) -> float:
    # A tile of up to 64 channels costs three eighths of its time, however narrow it is.
    head_dim = work.model.head_dim
    narrowness = (24 * math.ceil(head_dim / 64) + 40 * head_dim / 64) / head_dim
    elements = passes.over_x * work.tokens * work.inner + passes.over_states * state_elements(work)
    return streaming(work, work.itemsize * elements * narrowness, passes.kernels)


def _attention(work: Workload) -> list[Op]:
    model, card, cp = work.model, work.cluster.card, work.layout.cp
    queries, keys = (heads * cp * model.attn_head_dim for heads in work.attention_heads())
    length, tflops = float(work.config.data.seq_len), card.tflops * hardware.ATTENTION_EFFICIENCY
    if work.packed:
        length = work.document_length or length
        tflops = card.tflops * hardware.PACKED_ATTENTION_EFFICIENCY
    if work.itemsize == FP32:
        tflops = card.fp32_tflops * hardware.ATTENTION_EFFICIENCY
    padding = math.ceil(model.attn_head_dim / 64) * 64 / model.attn_head_dim
    seconds = 6 * queries * padding * length * work.tokens / (tflops * 1e12)
    ops = [
        Op(seconds * 2 / 7, seconds * 5 / 7),  # the backward pass finds the scores again
        _columns(work, *(passes * queries for passes in hardware.ATTENTION_PASSES_OVER_Q)),
    ]
    if model.attn_conv:
        qkv = work.weights[ATTENTION].matrices[0][0]
        ops.append(_columns(work, 2 * qkv, 3 * qkv))
    if model.rotary_dim:
        ops.append(_columns(work, 2 * (queries + keys), 2 * (queries + keys)))
    if cp > 1:  # the heads are copied into the order of the ranks, and back
        ops.append(_columns(work, 6 * (queries + keys), 6 * (queries + keys)))
    return ops


def _mlp(work: Workload) -> list[Op]:
    (hidden, _), (_, output) = work.weights[MLP].matrices
    return [_columns(work, hidden + output, 2 * hidden + output)]


def _embedding(work: Workload) -> Op:
    rows = work.tokens * work.model.d_model
    forward, backward = 3 * work.itemsize + FP32, 3 * work.itemsize + 8 * FP32
    return Op(streaming(work, forward * rows, 2), streaming(work, backward * rows, 20))


def _loss(work: Workload) -> Op:
    """Its gradients are found in the forward pass."""
    [(vocabulary, width)] = work.weights[HEAD].matrices
    chunks = math.ceil(work.tokens / CHUNK_TOKENS)
    matmuls = 3 * chunks * _matmul(work, vocabulary * width, work.tokens // chunks)
    passes = 2 if work.layout.tp == 1 else 3  # ranks must first agree on the normaliser
    return Op(matmuls + streaming(work, passes * work.itemsize * work.tokens * vocabulary), 0)
