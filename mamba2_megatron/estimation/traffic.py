"""What a rank sends along each axis, and how long the stated links would take over it."""

from collections import Counter
from typing import NamedTuple

from mamba2_megatron.estimation import EMBEDDING, HEAD, hardware
from mamba2_megatron.estimation.layers import Bucket
from mamba2_megatron.estimation.links import Span, bytes_from_each_rank, channels, transfer_seconds
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32, Collective, Transfer
from mamba2_megatron.model.loss import CHUNK_TOKENS
from mamba2_megatron.parallel.tensor import scalar_columns


class Network:
    """The ranks as `Mesh` orders them, filling one node after another."""

    def __init__(self, work: Workload) -> None:
        self._cluster = work.cluster
        self._gpus = work.gpus
        self._axes = work.axes

    def ranks(self, axis: str) -> int:
        return self._axes[axis].ranks

    def leaves_the_node(self, axis: str) -> bool:
        (ranks, stride), per_node = self._axes[axis], self._cluster.gpus_per_node
        return ranks > 1 and self._gpus > per_node and per_node % (ranks * stride) != 0

    def span(self, axis: str) -> Span:
        ranks, stride = self._axes[axis]
        if not self.leaves_the_node(axis):
            return Span(ranks, ranks)
        return Span(ranks, min(max(self._cluster.gpus_per_node // stride, 1), ranks - 1))

    def sent(self, transfer: Transfer) -> float:
        """Bytes, from one rank."""
        return bytes_from_each_rank(transfer.collective, transfer.size, self.ranks(transfer.axis))

    def seconds(self, transfer: Transfer) -> float:
        axis, collective, size = transfer
        return transfer_seconds(self._cluster, collective, size, self.span(axis))

    def slowdown(self, transfer: Transfer) -> float:
        """The share of its time that the kernels beside it lose."""
        return hardware.SLOWDOWN_PER_CHANNEL * channels(self.span(transfer.axis), transfer.size)


class LayerTransfers(NamedTuple):
    """For one micro-batch. The layer waits for each."""

    forward: list[Transfer]
    recomputed: list[Transfer]
    backward: list[Transfer]


def layer_transfers(work: Workload, kind: str) -> LayerTransfers:
    enter, d_enter, leave, d_leave = _tensor_parallel(work, kind)
    if kind == EMBEDDING:
        return LayerTransfers(leave, [], d_leave)
    if kind == HEAD:
        return LayerTransfers(enter + _loss(work), [], d_enter)
    inside, again = list(work.costs[kind].transfers), []
    if work.recompute == "full":
        again = enter + inside + (leave if work.recomputes_output(kind) else [])
    return LayerTransfers(enter + inside + leave, again, d_leave + inside + d_enter)


def _tensor_parallel(work: Workload, kind: str) -> list[list[Transfer]]:
    """Entering a layer, forward and backward, and then leaving it."""
    if work.layout.tp == 1:
        return [[], [], [], []]
    column, width = work.itemsize * work.tokens, work.model.d_model
    scalars = (
        scalar_columns(work.layout.tp)
        if kind in work.costs and work.costs[kind].sums_scalars
        else 0
    )
    entering, leaving = column * width, column * (width + scalars)
    if not work.sp:
        d_enter, leave = (Transfer("tp", Collective.ALL_REDUCE, n) for n in (entering, leaving))
        return [[], [d_enter], [leave], []]
    return [
        [Transfer("tp", Collective.ALL_GATHER, entering)],
        [Transfer("tp", Collective.REDUCE_SCATTER, entering)],
        [Transfer("tp", Collective.REDUCE_SCATTER, leaving)],
        [Transfer("tp", Collective.ALL_GATHER, leaving)],
    ]


def _loss(work: Workload) -> list[Transfer]:
    if (tp := work.layout.tp) == 1:
        return []
    chunks = (min(CHUNK_TOKENS, work.tokens - n) for n in range(0, work.tokens, CHUNK_TOKENS))
    normalisers = [Transfer("tp", Collective.ALL_GATHER, FP32 * tp * chunk) for chunk in chunks]
    return [*normalisers, Transfer("tp", Collective.ALL_REDUCE, FP32 * work.tokens)]


class GroupTransfers(NamedTuple):
    """For weights that FSDP handles together."""

    gather: Transfer
    reduce: Transfer
    replicate: Transfer  # once a step, after the last reduction


def group_transfers(
    work: Workload, shard: int, itemsize: int, of_experts: bool = False
) -> GroupTransfers:
    axis = "expert_shards" if of_experts else "shards"
    whole = shard * work.shards // (work.layout.ep if of_experts else 1)
    return GroupTransfers(
        Transfer(axis, Collective.ALL_GATHER, itemsize * whole),
        Transfer(axis, Collective.REDUCE_SCATTER, FP32 * whole),
        Transfer("replicas", Collective.ALL_REDUCE, FP32 * shard),
    )


def bucket_transfers(work: Workload, bucket: Bucket, itemsize: int) -> list[GroupTransfers]:
    groups = [group_transfers(work, bucket.shard - bucket.expert_shard, itemsize)]
    if bucket.expert_shard:
        groups.append(group_transfers(work, bucket.expert_shard, itemsize, of_experts=True))
    return groups


def whole_step_groups(work: Workload, rank: Rank) -> list[GroupTransfers]:
    """The small weights and the ends, which are gathered and reduced once on any layout."""
    ends = [group_transfers(work, work.weights[e].matrix_shard, work.itemsize) for e in rank.ends]
    return [group_transfers(work, rank.held.small_shard, FP32), *ends]


def residual_transfer(work: Workload) -> Transfer:
    return Transfer("pp", Collective.SEND, FP32 * work.residual)


def shared_gradients(work: Workload, rank: Rank) -> list[Transfer]:
    """Once a step, for the weights that several ranks hold."""
    partial = sum(count * work.weights[kind].partial_shard for kind, count in rank.layers.items())
    transfers = [Transfer("tp", Collective.ALL_REDUCE, FP32 * partial)] if partial else []
    if work.model.tie_embeddings and rank.ends:
        transfers.append(
            Transfer("pp", Collective.SEND, FP32 * work.weights[EMBEDDING].matrix_shard)
        )
    return transfers


def bytes_sent(work: Workload, rank: Rank) -> dict[str, float]:
    """In one step, on each axis that has several ranks, by the context rank that sends most."""
    network, micro_batches = Network(work), work.micro_batches
    counts = Counter(shared_gradients(work, rank) + rank.whole_tensors.transfers)
    counts[residual_transfer(work)] += micro_batches * rank.residuals_sent
    for group in whole_step_groups(work, rank):
        counts.update(group)

    gathers, reductions = (1, 1) if work.keep_gathered else (2 * micro_batches, micro_batches)
    for kind, layers in rank.blocks.items():
        for group in bucket_transfers(work, work.weights[kind].bucket, work.itemsize):
            for transfer, times in zip(group, (gathers, reductions, 1), strict=True):
                counts[transfer] += layers * times
            if not work.keep_gathered and work.layout.pp == 1:
                # Where the passes turn round, a layer runs twice in a row on one gather.
                first, last = (work.layers.pattern[index] == kind for index in (0, -1))
                counts[group.gather] -= first * (micro_batches - 1) + last * micro_batches

    for kind, layers in rank.layers.items():
        forward, recomputed, backward = layer_transfers(work, kind)
        if work.layout.cp == 2:  # the first rank has no neighbour to send back to
            backward = [
                t for t in backward if t.collective not in (Collective.SEND, Collective.RELAY)
            ]
        for transfer in forward + recomputed + backward:
            counts[transfer] += layers * micro_batches

    names = "tp", "cp", "pp", "shards", "replicas", *("ep", "expert_shards") * (work.layout.ep > 1)
    axes = (axis for axis in names if network.ranks(axis) > 1)
    return {
        axis: sum(times * network.sent(t) for t, times in counts.items() if t.axis == axis)
        for axis in axes
    }
