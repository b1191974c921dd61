"""What a rank sends along each axis, and how long the stated links would take over it."""

from collections import Counter
from typing import NamedTuple

from mamba2_megatron.estimation import EMBEDDING, HEAD, hardware
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32, Collective, Transfer
from mamba2_megatron.model.loss import CHUNK_TOKENS
from mamba2_megatron.parallel.tensor import scalar_columns


class Network:
    """The ranks as `Mesh` orders them, filling one node after another."""

    def __init__(self, work: Workload) -> None:
        self._cluster = work.cluster
        self._gpus = work.gpus
        self._axes = work.layout.axes(work.gpus)

    def ranks(self, axis: str) -> int:
        return self._axes[axis].ranks

    def leaves_the_node(self, axis: str) -> bool:
        (ranks, stride), per_node = self._axes[axis], self._cluster.gpus_per_node
        return ranks > 1 and self._gpus > per_node and per_node % (ranks * stride) != 0

    def sent(self, transfer: Transfer) -> float:
        """Bytes, from one rank. Collectives are taken to go round a ring."""
        ranks = self.ranks(transfer.axis)
        if transfer.collective in (Collective.SEND, Collective.RELAY):
            return transfer.size * (ranks > 1)
        return (
            transfer.size
            * (ranks - 1)
            / ranks
            * (2 if transfer.collective is Collective.ALL_REDUCE else 1)
        )

    def seconds(self, transfer: Transfer) -> float:
        (ranks, stride), kind, cluster = (
            self._axes[transfer.axis],
            transfer.collective,
            self._cluster,
        )
        if ranks == 1:
            return 0
        gbps, together, hop = cluster.card.nvlink_gbps, ranks, hardware.NVLINK_HOP_SECONDS
        if self.leaves_the_node(transfer.axis):
            together = min(max(cluster.gpus_per_node // stride, 1), ranks - 1)  # on one node
            hop += hardware.NETWORK_HOP_SECONDS / together
            if kind in (
                Collective.RING,
                Collective.ALL_REDUCE,
            ):  # NCCL lays a ring through each GPU's port
                gbps = min(gbps, cluster.network_gbps * together)
            elif (
                kind is Collective.ALL_TO_ALL
            ):  # only what is meant for other nodes takes the network
                gbps = min(gbps, cluster.network_gbps * (ranks - 1) / (ranks - together))
            else:
                gbps = min(gbps, cluster.network_gbps)
        wire = self.sent(transfer) / (gbps * 1e9 * hardware.LINK_EFFICIENCY)
        hops = {Collective.RING: ranks - 1, Collective.ALL_REDUCE: 2 * (ranks - 1)}.get(kind, 1)
        seconds = hardware.COLLECTIVE_SECONDS + hops * hop + wire
        return seconds * (ranks - 1) if kind is Collective.RELAY else seconds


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
    if work.recompute == "full":  # it stops at the last op that saves a tensor
        again = enter + inside + (leave if work.costs[kind].sums_scalars else [])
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
    how = Collective.RING if work.sp else Collective.ALL_REDUCE
    enter, leave = ([Transfer("tp", how, column * n)] for n in (width, width + scalars))
    return [enter, enter, leave, leave] if work.sp else [[], enter, leave, []]


def _loss(work: Workload) -> list[Transfer]:
    if (tp := work.layout.tp) == 1:
        return []
    chunks = (min(CHUNK_TOKENS, work.tokens - n) for n in range(0, work.tokens, CHUNK_TOKENS))
    normalisers = [Transfer("tp", Collective.RING, FP32 * tp * chunk) for chunk in chunks]
    return [*normalisers, Transfer("tp", Collective.ALL_REDUCE, FP32 * work.tokens)]


class GroupTransfers(NamedTuple):
    """For weights that FSDP handles together."""

    gather: Transfer
    reduce: Transfer
    replicate: Transfer  # once a step, after the last reduction


def group_transfers(work: Workload, shard: int, itemsize: int) -> GroupTransfers:
    return GroupTransfers(
        Transfer("shards", Collective.RING, itemsize * shard * work.shards),
        Transfer("shards", Collective.RING, FP32 * shard * work.shards),
        Transfer("replicas", Collective.ALL_REDUCE, FP32 * shard),
    )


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
        group = group_transfers(work, work.weights[kind].matrix_shard, work.itemsize)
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

    axes = (axis for axis in ("tp", "cp", "pp", "shards", "replicas") if network.ranks(axis) > 1)
    return {
        axis: sum(times * network.sent(t) for t, times in counts.items() if t.axis == axis)
        for axis in axes
    }
