"""What a rank sends along each axis, and how long the stated links would take over it."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from mamba2_megatron.config.model import ATTENTION, MAMBA
from mamba2_megatron.model.loss import CHUNK_TOKENS
from mamba2_megatron.planning import EMBEDDING, HEAD, hardware
from mamba2_megatron.planning.workload import FP32, Rank, Workload


class Kind(Enum):
    RING = auto()  # an all-gather or a reduce-scatter
    ALL_REDUCE = auto()  # one of each
    ALL_TO_ALL = auto()
    SEND = auto()  # to one peer
    RELAY = auto()  # the same, but each rank first waits for the one before


class Transfer(NamedTuple):
    axis: str  # tp, cp, pp, or the two halves of dp: shards and replicas
    kind: Kind
    size: int  # of the whole tensor, in bytes


class Network:
    """The ranks as `Mesh` orders them, filling one node after another."""

    def __init__(self, work: Workload) -> None:
        layout, self._cluster, self._gpus = work.layout, work.cluster, work.gpus
        self._axes = {  # the ranks of each, and how far apart they are
            "tp": (layout.tp, 1),
            "cp": (layout.cp, layout.tp),
            "shards": (work.shards, layout.tp),
            "replicas": (work.replicas, layout.tp * work.shards),
            "pp": (layout.pp, work.gpus // layout.pp),
        }

    def ranks(self, axis: str) -> int:
        return self._axes[axis][0]

    def leaves_the_node(self, axis: str) -> bool:
        (ranks, stride), per_node = self._axes[axis], self._cluster.gpus_per_node
        return ranks > 1 and self._gpus > per_node and per_node % (ranks * stride) != 0

    def sent(self, transfer: Transfer) -> float:
        """Bytes, from one rank. Collectives are taken to go round a ring."""
        ranks = self.ranks(transfer.axis)
        if transfer.kind in (Kind.SEND, Kind.RELAY):
            return transfer.size * (ranks > 1)
        return transfer.size * (ranks - 1) / ranks * (2 if transfer.kind is Kind.ALL_REDUCE else 1)

    def seconds(self, transfer: Transfer) -> float:
        (ranks, stride), kind, cluster = self._axes[transfer.axis], transfer.kind, self._cluster
        if ranks == 1:
            return 0
        gbps, together, hop = cluster.card.nvlink_gbps, ranks, hardware.NVLINK_HOP_SECONDS
        if self.leaves_the_node(transfer.axis):
            together = min(max(cluster.gpus_per_node // stride, 1), ranks - 1)  # on one node
            hop += hardware.NETWORK_HOP_SECONDS / together
            if kind in (Kind.RING, Kind.ALL_REDUCE):  # NCCL lays a ring through each GPU's port
                gbps = min(gbps, cluster.network_gbps * together)
            elif kind is Kind.ALL_TO_ALL:  # only what is meant for other nodes takes the network
                gbps = min(gbps, cluster.network_gbps * (ranks - 1) / (ranks - together))
            else:
                gbps = min(gbps, cluster.network_gbps)
        wire = self.sent(transfer) / (gbps * 1e9 * hardware.LINK_EFFICIENCY)
        hops = {Kind.RING: ranks - 1, Kind.ALL_REDUCE: 2 * (ranks - 1)}.get(kind, 1)
        seconds = hardware.COLLECTIVE_SECONDS + hops * hop + wire
        return seconds * (ranks - 1) if kind is Kind.RELAY else seconds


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
    inside, again = _context_parallel(work, kind), []
    if work.recompute == "full":  # it stops at the last op that saves a tensor
        again = enter + inside + (leave if kind == MAMBA and work.shares_group else [])
    return LayerTransfers(enter + inside + leave, again, d_leave + inside + d_enter)


def _tensor_parallel(work: Workload, kind: str) -> list[list[Transfer]]:
    """Entering a layer, forward and backward, and then leaving it."""
    if work.layout.tp == 1:
        return [[], [], [], []]
    column, width = work.itemsize * work.tokens, work.model.d_model
    squares = -(-3 * work.layout.tp // 8) * 8 if kind == MAMBA and work.shares_group else 0
    how = Kind.RING if work.sp else Kind.ALL_REDUCE
    enter, leave = ([Transfer("tp", how, column * n)] for n in (width, width + squares))
    return [enter, enter, leave, leave] if work.sp else [[], enter, leave, []]


def _loss(work: Workload) -> list[Transfer]:
    if (tp := work.layout.tp) == 1:
        return []
    chunks = (min(CHUNK_TOKENS, work.tokens - n) for n in range(0, work.tokens, CHUNK_TOKENS))
    normalisers = [Transfer("tp", Kind.RING, FP32 * tp * chunk) for chunk in chunks]
    return [*normalisers, Transfer("tp", Kind.ALL_REDUCE, FP32 * work.tokens)]


def _context_parallel(work: Workload, kind: str) -> list[Transfer]:
    """The same in each direction."""
    model, cp = work.model, work.layout.cp

    def halo(taps: int, width: int) -> Transfer:
        return Transfer("cp", Kind.SEND, work.itemsize * work.micro_batch * (taps - 1) * width)

    if cp > 1 and kind == MAMBA:
        state = FP32 * work.micro_batch * work.inner * model.d_state
        return [halo(model.d_conv, work.convolved), Transfer("cp", Kind.RELAY, state)]
    if cp > 1 and kind == ATTENTION:
        head = work.itemsize * work.tokens * cp * model.attn_head_dim
        queries, keys = work.attention_heads()
        trades = [Transfer("cp", Kind.ALL_TO_ALL, head * n) for n in (queries + 2 * keys, queries)]
        qkv = work.weights[ATTENTION].matrices[0][0]
        return [halo(model.attn_conv, qkv), *trades] if model.attn_conv else trades
    return []


class BundleTransfers(NamedTuple):
    """For weights that FSDP handles together."""

    gather: Transfer
    reduce: Transfer
    replicate: Transfer  # once a step, after the last reduction


def bundle_transfers(work: Workload, shard: int, itemsize: int) -> BundleTransfers:
    return BundleTransfers(
        Transfer("shards", Kind.RING, itemsize * shard * work.shards),
        Transfer("shards", Kind.RING, FP32 * shard * work.shards),
        Transfer("replicas", Kind.ALL_REDUCE, FP32 * shard),
    )


def whole_step_bundles(work: Workload, rank: Rank) -> list[BundleTransfers]:
    """The small weights and the ends, which are gathered and reduced once on any layout."""
    ends = [bundle_transfers(work, work.weights[e].matrix_shard, work.itemsize) for e in rank.ends]
    return [bundle_transfers(work, rank.held.small_shard, FP32), *ends]


def residual_transfer(work: Workload) -> Transfer:
    return Transfer("pp", Kind.SEND, FP32 * work.residual)


def shared_gradients(work: Workload, rank: Rank) -> list[Transfer]:
    """Once a step, for the weights that several ranks hold."""
    partial = sum(count * work.weights[kind].partial_shard for kind, count in rank.layers.items())
    transfers = [Transfer("tp", Kind.ALL_REDUCE, FP32 * partial)] if partial else []
    if work.model.tie_embeddings and rank.ends:
        transfers.append(Transfer("pp", Kind.SEND, FP32 * work.weights[EMBEDDING].matrix_shard))
    return transfers


def bytes_sent(work: Workload, rank: Rank) -> dict[str, float]:
    """In one step, on each axis that has several ranks, by the context rank that sends most."""
    network, micro_batches = Network(work), work.micro_batches
    counts = Counter(shared_gradients(work, rank))
    counts[residual_transfer(work)] += micro_batches * rank.residuals_sent
    for bundle in whole_step_bundles(work, rank):
        counts.update(bundle)

    gathers, reductions = (1, 1) if work.keep_gathered else (2 * micro_batches, micro_batches)
    for kind, layers in rank.blocks.items():
        bundle = bundle_transfers(work, work.weights[kind].matrix_shard, work.itemsize)
        for transfer, times in zip(bundle, (gathers, reductions, 1), strict=True):
            counts[transfer] += layers * times
        if not work.keep_gathered and work.layout.pp == 1:
            # Where the passes turn round, a layer runs twice in a row on one gather.
            first, last = (work.model.pattern[index] == kind for index in (0, -1))
            counts[bundle.gather] -= first * (micro_batches - 1) + last * micro_batches

    for kind, layers in rank.layers.items():
        forward, recomputed, backward = layer_transfers(work, kind)
        if work.layout.cp == 2:  # the first rank has no neighbour to send back to
            backward = [t for t in backward if t.kind not in (Kind.SEND, Kind.RELAY)]
        for transfer in forward + recomputed + backward:
            counts[transfer] += layers * micro_batches

    axes = (axis for axis in ("tp", "cp", "pp", "shards", "replicas") if network.ranks(axis) > 1)
    return {
        axis: sum(times * network.sent(t) for t, times in counts.items() if t.axis == axis)
        for axis in axes
    }
