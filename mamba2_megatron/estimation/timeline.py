"""The time of a step, from its layers' passes and the work that it does on the weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mamba2_megatron.estimation import hardware, traffic
from mamba2_megatron.estimation.passes import (
    Cost,
    Passes,
    blocking,
    gpu_seconds,
    layer_passes,
    streaming,
)
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32, Kernels


@dataclass(frozen=True)
class StepTime:
    """In seconds, on one rank."""

    kernels: float
    launching: float  # the GPU waits for Python
    communication: float  # what no kernel hides
    bubble: float  # the pipeline fills and drains, or waits for a slower stage

    @property
    def compute(self) -> float:
        return self.kernels + self.launching

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


class _Phases(NamedTuple):
    """A step on one rank. Background transfers can hide only within their own phase."""

    opening: Cost
    first_forward: Cost
    middle: Cost
    last_backward: Cost
    closing: Cost


class _WeightCosts(NamedTuple):
    gather: Cost
    reduce: Cost
    replicate: Cost


def time_by_rank(work: Workload) -> list[StepTime]:
    """All have the same total."""
    passes = {kind: layer_passes(work, kind) for kind in work.layers.kinds}
    weights = {kind: _block_weights(work, kind) for kind in work.layers.kinds[1:-1]}
    phases, micro_batch = zip(
        *(_phases(work, rank, passes, weights) for rank in work.ranks), strict=True
    )
    busy = [_elapsed(steps) for steps in phases]
    # The slowest rank works without a break, once the first micro-batch has passed the others.
    total = max(busy) + (sum(micro_batch) - max(micro_batch)) / work.layout.interleave

    times = []
    for steps, seconds in zip(phases, busy, strict=True):
        kernels = sum(phase.gpu for phase in steps)
        compute = _elapsed(_Phases(*(Cost(phase.gpu, phase.host) for phase in steps)))
        times.append(StepTime(kernels, compute - kernels, seconds - compute, total - seconds))
    return times


def _on_device(cost: Cost) -> float:
    return max(cost.gpu + cost.waiting, cost.background)


def _elapsed(phases: _Phases) -> float:
    """The host starts level with the GPU, and only later may it have work in hand."""
    device, host = [_on_device(phase) for phase in phases], [phase.host for phase in phases]
    # The update is launched last, so the host can hide none of it.
    return max(sum(device[:2]), sum(host[:2])) + max(sum(device[2:]), sum(host[2:]) + device[-1])


def _phases(
    work: Workload, rank: Rank, passes: dict[str, Passes], weights: dict[str, _WeightCosts]
) -> tuple[_Phases, float]:
    """With the time of one micro-batch."""
    forward = backward = gather = reduce = replicate = Cost()
    for kind, count in rank.layers.items():
        forward += passes[kind].forward * count
        backward += passes[kind].backward * count
        if kind in weights:
            gather += weights[kind].gather * count
            reduce += weights[kind].reduce * count
            replicate += weights[kind].replicate * count
    if rank.residuals_sent:
        backward += blocking(work, [traffic.residual_transfer(work)]) * rank.residuals_sent

    if work.keep_gathered:
        first, both, last = forward + gather, forward + backward, backward + reduce
    else:
        first, last = forward + gather, backward + gather + reduce
        both = first + last
    opening, closing = _around_the_passes(work, rank)
    phases = _Phases(opening, first, both * (work.micro_batches - 1), last + replicate, closing)
    return phases, max(_on_device(both), both.host)


def _weight_costs(
    work: Workload, size: int, parts: int, transfers: list[traffic.GroupTransfers]
) -> _WeightCosts:
    """For `size` elements of working copies, in `parts` stored tensors."""
    zeroing = FP32 * size
    if not work.uses_fsdp:
        refresh = Cost(streaming(work, (FP32 + work.itemsize) * size + zeroing, kernels=2))
        return _WeightCosts(refresh, Cost(), Cost())
    network = traffic.Network(work)
    gather, reduce, replicate = (sum(map(network.seconds, t)) for t in zip(*transfers, strict=True))
    # Weights land in FSDP's buffer, and are copied twice. Gradients are copied once, into its own.
    gathering = streaming(work, 5 * work.itemsize * size, kernels=5)
    reducing = streaming(work, 2 * FP32 * size + zeroing, kernels=3)
    host = hardware.HOST_GROUP_SECONDS * len(transfers) + hardware.HOST_PART_SECONDS * parts
    return _WeightCosts(
        Cost(gathering, host, background=gather),
        Cost(reducing, host, background=reduce),
        Cost(background=replicate),
    )


def _block_weights(work: Workload, kind: str) -> _WeightCosts:
    weights = work.weights[kind]
    transfers = traffic.group_transfers(work, weights.matrix_shard, work.itemsize)
    costs = _weight_costs(work, weights.size, weights.matrix_parts, [transfers])
    if not work.is_fp8(kind):
        return costs
    casts = Cost(streaming(work, 4 * weights.size, kernels=4), 2 * hardware.HOST_CAST_SECONDS)
    return costs._replace(gather=costs.gather + casts)


def _around_the_passes(work: Workload, rank: Rank) -> tuple[Cost, Cost]:
    """Before the first layer runs and after the last, when nothing can hide a transfer."""
    held, groups = rank.held, traffic.whole_step_groups(work, rank)
    gather, reduce, replicate = (
        replace(cost, waiting=cost.background, background=0)
        for cost in _weight_costs(work, held.ends, held.small_parts + len(rank.ends), groups)
    )
    per_part = hardware.HOST_PART_SECONDS + hardware.HOST_DTENSOR_SECONDS * (work.layout.tp > 1)
    optimizer = work.layers.optimizer
    moved = (FP32 + optimizer.bytes_moved) * held.shard  # the norm reads the gradients too
    kernels = Kernels(moved, 1, rank.whole_tensors.flops, hardware.MATMUL_EFFICIENCY)
    update = Cost(gpu_seconds(work, kernels), per_part * held.parts)
    update += blocking(work, rank.whole_tensors.transfers)
    shared = blocking(work, traffic.shared_gradients(work, rank))
    return gather, reduce + replicate + shared + update
