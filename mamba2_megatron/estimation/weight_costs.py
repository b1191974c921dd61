"""The time that a step spends on its weights: gathering, reducing and updating them."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from mamba2_megatron.estimation import hardware, traffic
from mamba2_megatron.estimation.layers import Bucket
from mamba2_megatron.estimation.passes import (
    Cost,
    blocking,
    gpu_seconds,
    streaming,
)
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32, Kernels, Transfer


class WeightCosts(NamedTuple):
    """What they add to each part of a step, on one rank."""

    opening: Cost
    first_forward: Cost
    every_other_micro_batch: Cost
    last_backward: Cost
    closing: Cost


class _BucketCosts(NamedTuple):
    gather: Cost = Cost()
    reduce: Cost = Cost()
    replicate: Cost = Cost()


def weight_costs(work: Workload) -> list[WeightCosts]:
    """By rank. They depend on neither the micro-batch nor the recomputation."""
    return [_of_rank(work, rank) for rank in work.ranks]


def _of_rank(work: Workload, rank: Rank) -> WeightCosts:
    gather, reduce, replicate = _bucket_costs(work, rank.buckets.layers, work.itemsize)
    gather += _fp8_casts(work, rank)
    if work.keep_gathered:
        first, others, last = gather, Cost(), reduce
    else:
        first, last = gather, gather + reduce
        last += Cost(streaming(work, FP32 * rank.held.blocks, sum(rank.blocks.values())))  # zeroing
        others = first + last
    head = _bucket_costs(work, rank.buckets.head, work.itemsize)
    first += head.gather
    last += head.reduce
    replicate += head.replicate
    if not traffic.Network(work).leaves_the_node("shards"):  # so the replicas have a link alone
        replicate = replace(replicate, background=max(replicate.background - last.background, 0))
    opening, closing = _around_the_passes(work, rank)
    return WeightCosts(opening, first, others, last + replicate, closing)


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
