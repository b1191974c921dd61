"""The time of a step, from its layers' passes and the work that it does on the weights."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from mamba2_megatron.estimation import hardware, traffic
from mamba2_megatron.estimation.layers import Bucket
from mamba2_megatron.estimation.passes import (
    Cost,
    Passes,
    blocking,
    gpu_seconds,
    layer_passes,
    streaming,
)
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32, Kernels, Transfer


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


class _BucketCosts(NamedTuple):
    gather: Cost = Cost()
    reduce: Cost = Cost()
    replicate: Cost = Cost()


def time_by_rank(work: Workload) -> list[StepTime]:
    """All have the same total."""
    passes = {kind: layer_passes(work, kind) for kind in work.layers.kinds}
    phases, micro_batch = zip(*(_phases(work, rank, passes) for rank in work.ranks), strict=True)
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


def _phases(work: Workload, rank: Rank, passes: dict[str, Passes]) -> tuple[_Phases, float]:
    """With the time of one micro-batch."""
    forward = backward = Cost()
    for kind, count in rank.layers.items():
        forward += passes[kind].forward * count
        backward += passes[kind].backward * count
    if rank.residuals_sent:
        backward += blocking(work, [traffic.residual_transfer(work)]) * rank.residuals_sent

    gather, reduce, replicate = _bucket_costs(work, rank.buckets.layers, work.itemsize)
    gather += _fp8_casts(work, rank)
    if work.keep_gathered:
        first, both, last = forward + gather, forward + backward, backward + reduce
    else:
        first, last = forward + gather, backward + gather + reduce
        last += Cost(streaming(work, FP32 * rank.held.blocks, sum(rank.blocks.values())))  # zeroing
        both = first + last
    head = _bucket_costs(work, rank.buckets.head, work.itemsize)
    first += head.gather
    last += head.reduce
    replicate += head.replicate
    if not traffic.Network(work).leaves_the_node("shards"):  # so the replicas have a link alone
        replicate = replace(replicate, background=max(replicate.background - last.background, 0))
    last += replicate
    opening, closing = _around_the_passes(work, rank)
    phases = _Phases(opening, first, both * (work.micro_batches - 1), last, closing)
    return phases, max(_on_device(both), both.host)


def _bucket_costs(work: Workload, buckets: list[Bucket], itemsize: int) -> _BucketCosts:
    """Of all those together, with their transfers in the background."""
    if not work.uses_fsdp:
        size = sum(bucket.size for bucket in buckets)
        return _BucketCosts(Cost(streaming(work, (FP32 + itemsize) * size, len(buckets))))
    network = traffic.Network(work)

    def beside(transfer: Transfer) -> Cost:
        seconds = network.seconds(transfer)
        return Cost(waiting=seconds * network.slowdown(transfer), background=seconds)

    gathers = reductions = replications = Cost()
    for bucket, count in Counter(buckets).items():
        # Weights are copied twice from FSDP's buffer, and gradients once into it.
        gathering = streaming(work, 4 * itemsize * bucket.size, kernels=4)
        reducing = streaming(work, 2 * FP32 * bucket.size, kernels=2)
        host = hardware.HOST_BUCKET_SECONDS + hardware.HOST_PART_SECONDS * bucket.parts
        gathers += Cost(gathering, host) * count
        reductions += Cost(reducing, host) * count
        for gather, reduce, replicate in traffic.bucket_transfers(work, bucket, itemsize):
            gathers += beside(gather) * count
            reductions += beside(reduce) * count
            replications += beside(replicate) * count
    return _BucketCosts(gathers, reductions, replications)


def _fp8_casts(work: Workload, rank: Rank) -> Cost:
    """Of the weights, whenever they have been gathered."""
    casts = Cost()
    for kind in work.layers.fp8_kinds & rank.blocks.keys():
        gpu = streaming(work, 4 * work.weights[kind].linears, kernels=4)
        casts += Cost(gpu, 2 * hardware.HOST_CAST_SECONDS) * rank.blocks[kind]
    return casts


def _around_the_passes(work: Workload, rank: Rank) -> tuple[Cost, Cost]:
    """Before the first layer and after the last, when only zeroing gradients hides a transfer."""
    held = rank.held
    small = _bucket_costs(work, [Bucket(held.small, held.small_shard, held.small_parts)], FP32)
    outer = _bucket_costs(work, rank.buckets.outer, work.itemsize)
    zeroing = streaming(work, FP32 * (held.ends + work.keep_gathered * held.blocks))
    after_reducing = zeroing / 2 if work.uses_fsdp and work.keep_gathered else 0

    def exposed(cost: Cost, zeroing: float) -> Cost:
        return Cost(cost.gpu + zeroing, cost.host, max(cost.background - zeroing, 0))

    opening = exposed(small.gather + outer.gather, zeroing - after_reducing)
    closing = exposed(outer.reduce + outer.replicate, after_reducing)
    closing += exposed(small.reduce + small.replicate, 0)
    per_part = hardware.HOST_PART_SECONDS + hardware.HOST_DTENSOR_SECONDS * (work.layout.tp > 1)
    optimizer = work.layers.optimizer
    moved = (FP32 + optimizer.bytes_moved) * held.shard  # the norm reads the gradients too
    kernels = Kernels(moved, 1, rank.whole_tensors.flops, hardware.MATMUL_EFFICIENCY)
    update = Cost(gpu_seconds(work, kernels), per_part * held.parts)
    update += blocking(work, rank.whole_tensors.transfers)
    return opening, closing + blocking(work, traffic.shared_gradients(work, rank)) + update
