"""How long one micro-batch takes in each kind of layer, forward and backward.

A matmul is bound by arithmetic. Every other kernel is bound by memory, so its time is the bytes
that it reads and writes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mamba2_megatron.estimation import EMBEDDING, ENDS, HEAD, hardware
from mamba2_megatron.estimation.traffic import Network, layer_transfers
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.model.cost import FP32, Kernels, Transfer
from mamba2_megatron.model.loss import CHUNK_TOKENS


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


class OpSeconds(NamedTuple):
    forward: float
    backward: float


def streaming(work: Workload, size: float, kernels: float = 1) -> float:
    """The time to read and write `size` bytes in all."""
    rate = work.cluster.card.memory_gbps * 1e9 * hardware.MEMORY_EFFICIENCY
    return size / rate + kernels * hardware.KERNEL_SECONDS


def gpu_seconds(work: Workload, kernels: Kernels) -> float:
    arithmetic = kernels.flops / (_peak_flops(work) * kernels.efficiency)
    return streaming(work, kernels.bytes, kernels.launches) + arithmetic


def layer_passes(work: Workload, kind: str) -> Passes:
    if kind in ENDS:
        ops = [_embedding(work)] if kind == EMBEDDING else [_add_norm(work), _loss(work)]
        forward, backward = _sum(ops, hardware.HOST_END_SECONDS[kind])
    else:
        forward, backward = _block(work, kind)
    if work.replays:  # the host only starts each pass, and the transfers, which cut the graphs
        start = hardware.HOST_REPLAY_SECONDS * (kind == HEAD)
        forward, backward = Cost(forward.gpu, start), Cost(backward.gpu, start)
    transfers, matmuls = layer_transfers(work, kind), _hiding_matmuls(work, kind)
    if work.layout.ep > 1 and kind not in ENDS:
        forward += _hidden_of_ep(work, transfers.forward, work.costs[kind].flops_beside_ep[0])
        backward += _hidden_of_ep(work, transfers.recomputed, work.costs[kind].flops_beside_ep[0])
        backward += _hidden_of_ep(work, transfers.backward, work.costs[kind].flops_beside_ep[1])
    # Forward, a chunk travels beside the other chunks' matmuls. One has none, unless those of the
    # next layer take part. Backward, all travel beside the weights' gradients.
    chunks = work.tp_chunks
    others = (chunks - 1) / chunks
    share = 1 if work.sp else others
    forward += _overlapped(work, transfers.forward, others * matmuls, share)
    backward += _overlapped(work, transfers.recomputed, others * matmuls, share)
    return Passes(forward, backward + _overlapped(work, transfers.backward, matmuls, 1))


def blocking(work: Workload, transfers: list[Transfer]) -> Cost:
    seconds = sum(map(Network(work).seconds, transfers))
    return Cost(host=hardware.HOST_TRANSFER_SECONDS * len(transfers), waiting=seconds)


def _overlapped(work: Workload, transfers: list[Transfer], matmuls: float, share: float) -> Cost:
    """Up to that share of tp's transfers can hide, behind that many seconds of matmuls."""
    whole = [transfer for transfer in transfers if transfer.axis == "tp"]
    if not (whole and matmuls):
        return blocking(work, transfers)
    chunks = [transfer._replace(size=transfer.size // work.tp_chunks) for transfer in whole]
    cost = blocking(work, chunks) * work.tp_chunks
    saved = min(share * cost.waiting, matmuls) * (1 - Network(work).slowdown(chunks[0]))
    # The host starts each and then awaits it.
    tp = Cost(host=2 * cost.host, waiting=cost.waiting - saved)
    return tp + blocking(work, [transfer for transfer in transfers if transfer.axis != "tp"])


def _hidden_of_ep(work: Workload, transfers: list[Transfer], flops: float) -> Cost:
    """Negative: the wait for ep's transfers that those FLOPs, running beside them, take off."""
    if not (ours := [transfer for transfer in transfers if transfer.axis == "ep"]):
        return Cost()
    beside = gpu_seconds(work, Kernels(0, 0, flops, hardware.MATMUL_EFFICIENCY))
    hidden = min(blocking(work, ours).waiting, beside)
    return Cost(waiting=-hidden * (1 - Network(work).slowdown(ours[0])))


def _hiding_matmuls(work: Workload, kind: str) -> float:
    """The seconds of one pass through a layer's linear layers, if tp's transfers overlap them."""
    if kind in ENDS or not work.tp_overlaps:
        return 0
    if work.weights[kind].experts:  # whose layer waits for its own collectives
        return 0
    linears = (shape for shape in work.weights[kind].matrices if len(shape) == 2)
    return _matmul(work, sum(map(math.prod, linears)), work.tokens, work.is_fp8(kind))


def _block(work: Workload, kind: str) -> Passes:
    cost, matrices = work.costs[kind], work.weights[kind].matrices
    linears = [_projection(work, kind, math.prod(shape[:-1]), shape[-1]) for shape in matrices]
    own = [OpSeconds(*(gpu_seconds(work, kernels) for kernels in op)) for op in cost.ops]
    casts = Cost(host=work.is_fp8(kind) * len(matrices) * hardware.HOST_CAST_SECONDS)
    forward, backward = _sum([_add_norm(work), *linears, *own], cost.launching)
    forward, backward = forward + casts, backward + casts
    if work.recompute == "full":
        backward += forward + Cost(host=hardware.HOST_CHECKPOINT_SECONDS)
        has_projections = [len(shape) for shape in matrices] == [2, 2]
        has_projections &= not work.weights[kind].experts
        if work.layout.tp > 1 and has_projections and not work.recomputes_output(kind):
            backward += Cost(
                -_matmul(work, math.prod(matrices[-1]), work.tokens, work.is_fp8(kind))
            )
    elif work.recompute == "selective":
        again = sum(gpu_seconds(work, kernels) for kernels in cost.recomputed)
        backward += Cost(again, cost.launching_recomputed)
    return Passes(forward, backward)


def _sum(ops: list[OpSeconds], launching: tuple[float, float]) -> Passes:
    return Passes(
        Cost(sum(op.forward for op in ops), launching[0]),
        Cost(sum(op.backward for op in ops), launching[1]),
    )


def _peak_flops(work: Workload) -> float:
    card = work.cluster.card
    tflops = card.fp32_tflops if work.itemsize == FP32 else card.tflops
    return 1e12 * tflops * work.cluster.compute_speed


def _matmul(work: Workload, weights: int, tokens: int, fp8: bool = False) -> float:
    efficiency = 2 * hardware.FP8_MATMUL_EFFICIENCY if fp8 else hardware.MATMUL_EFFICIENCY
    return gpu_seconds(work, Kernels(flops=2 * weights * tokens, efficiency=efficiency))


def _projection(work: Workload, kind: str, outputs: int, inputs: int) -> OpSeconds:
    size = outputs * inputs
    matmul = _matmul(work, size, work.tokens, work.is_fp8(kind))
    accumulation = streaming(work, 2 * FP32 * size)  # the weight's gradient is read and written
    if not work.is_fp8(kind):
        return OpSeconds(matmul, matmul + max(matmul, accumulation))
    # The norms cast an input as they write it, and about half of a gradient. Only the narrower of
    # the two is transposed.
    transposing = 2 * min(inputs, outputs)
    cast_input = streaming(work, work.tokens * inputs, kernels=2)
    cast_again = 0 if work.saves_fp8(kind) else streaming(work, 3 * work.tokens * inputs, kernels=3)
    cast_gradient = streaming(work, work.tokens * (2 * outputs + transposing), kernels=4)
    weight_gradient = max(matmul / hardware.FP8_WEIGHT_GRADIENT_SPEED, accumulation)
    return OpSeconds(cast_input + matmul, cast_again + cast_gradient + matmul + weight_gradient)


def _add_norm(work: Workload) -> OpSeconds:
    forward, backward = (work.residual * (2 * FP32 + n * work.itemsize) for n in (2, 3))
    return OpSeconds(streaming(work, forward), streaming(work, backward, kernels=2))


def _embedding(work: Workload) -> OpSeconds:
    rows = work.tokens * work.model.d_model
    forward, backward = 3 * work.itemsize + FP32, 3 * work.itemsize + 8 * FP32
    return OpSeconds(streaming(work, forward * rows, 2), streaming(work, backward * rows, 20))


def _loss(work: Workload) -> OpSeconds:
    """Its gradients are found in the forward pass."""
    [(vocabulary, width)] = work.weights[HEAD].matrices
    chunks = math.ceil(work.tokens / CHUNK_TOKENS)
    matmuls = 3 * chunks * _matmul(work, vocabulary * width, work.tokens // chunks)
    passes = 2 if work.layout.tp == 1 else 3  # ranks must first agree on the normaliser
    return OpSeconds(
        matmuls + streaming(work, passes * work.itemsize * work.tokens * vocabulary), 0
    )
