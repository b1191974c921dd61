"""How long one transfer takes, for the planner and for tools/simulate_rank.py's emulated links.

Within a node the times are measured ones. Across nodes they are a model: the ports' rate, which is
measured, and a latency for each hop, which is assumed.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from mamba2_megatron.estimation.hardware import FITTED_CARD, Cluster
from mamba2_megatron.model.cost import Collective

MIB = 2**20

# Microseconds for a whole buffer of each size, among 2, 4 and 8 GPUs of one node. NVIDIA measured
# them on H100 SXM with NCCL 2.29.2, and publishes them in github.com/ai-dynamo/aiconfigurator.
SIZES = (512, *(n * MIB for n in (1, 4, 16, 32, 64, 128, 256, 512)))
MICROSECONDS: dict[Collective, dict[int, tuple[float, ...]]] = {
    Collective.ALL_GATHER: {
        2: (5.3, 11.3, 27.0, 56.0, 92.9, 159, 293, 549, 1039),
        4: (7.1, 13.6, 37.0, 66.2, 109, 195, 350, 661, 1268),
        8: (10.1, 17.1, 33.4, 68.9, 126, 208, 393, 729, 1402),
    },
    Collective.REDUCE_SCATTER: {
        2: (6.1, 10.7, 23.8, 53.2, 95.7, 169, 312, 585, 1078),
        4: (7.2, 11.6, 32.9, 59.3, 106, 195, 355, 678, 1300),
        8: (10.2, 14.6, 29.9, 69.7, 111, 201, 382, 722, 1399),
    },
    Collective.ALL_REDUCE: {
        2: (6.2, 14.7, 33.1, 82.2, 144, 255, 466, 881, 1686),
        4: (9.5, 18.1, 42.2, 99.0, 176, 330, 613, 1181, 2300),
        8: (15.6, 25.4, 50.5, 122, 200, 325, 579, 1092, 2111),
    },
    Collective.ALL_TO_ALL: {
        2: (6.5, 14.8, 21.2, 53.0, 81.2, 140, 260, 495, 959),
        4: (6.5, 15.6, 24.8, 68.9, 111, 192, 365, 702, 1397),
        8: (7.4, 15.6, 26.2, 75.7, 125, 221, 402, 764, 1490),
    },
}
NETWORK_EFFICIENCY = 0.94  # NVIDIA expects 46 to 48 GB/s from a 400 Gb/s port

# Assumed, not measured.
NVLINK_HOP_SECONDS = 1e-6
NETWORK_HOP_SECONDS = 10e-6
TREE_EFFICIENCY = 0.5  # of a ring's bandwidth, for an all-reduce that takes the fewer hops

# Each of NCCL's channels is a block that fills a multiprocessor. These numbers are assumed too.
CHANNELS_WITHIN_NODE = 24
CHANNELS_PER_PORT = 2
LEAST_CHANNELS = 4
BYTES_PER_CHANNEL = 2**15  # a smaller transfer takes fewer


class Span(NamedTuple):
    """Where the ranks of a transfer are."""

    ranks: int
    on_node: int  # of them, on each node

    @property
    def leaves_the_node(self) -> bool:
        return self.on_node < self.ranks


def bytes_from_each_rank(collective: Collective, size: float, ranks: int) -> float:
    """`size` is that of the whole tensor. Collectives are taken to go round a ring."""
    if collective in (Collective.SEND, Collective.RELAY):
        return size * (ranks > 1)
    laps = 2 if collective is Collective.ALL_REDUCE else 1
    return laps * size * (ranks - 1) / ranks


def transfer_seconds(cluster: Cluster, collective: Collective, size: float, span: Span) -> float:
    """On links that carry nothing else."""
    if span.ranks == 1:
        return 0
    if collective is Collective.RELAY:
        return (span.ranks - 1) * transfer_seconds(cluster, Collective.SEND, size, span)
    if span.leaves_the_node:
        return _across_nodes(cluster, collective, size, span)
    return _within_node(cluster.card.nvlink_gbps, collective, size, span.ranks)


def channels(span: Span, size: int) -> int:
    """How many multiprocessors a transfer holds."""
    across = max(CHANNELS_PER_PORT * span.on_node, LEAST_CHANNELS)
    most = across if span.leaves_the_node else CHANNELS_WITHIN_NODE
    return min(most, size // BYTES_PER_CHANNEL + 1)


def nvlink_efficiency(ranks: int) -> float:
    """The share of NVLink's rate that the all-gather of `m2m check` reaches in the table."""
    collective, size, gbps = Collective.ALL_GATHER, 256 * MIB, FITTED_CARD.nvlink_gbps
    ranks = max(ranks, 2)
    seconds = _within_node(gbps, collective, size, ranks)
    return bytes_from_each_rank(collective, size, ranks) / seconds / (gbps * 1e9)


@lru_cache(maxsize=4096)  # a search asks for the same few, many times
def _within_node(gbps: float, collective: Collective, size: float, ranks: int) -> float:
    if ranks == 1:
        return 0
    if collective is Collective.SEND:  # two ranks' all-to-all sends half of its buffer
        return _within_node(gbps, Collective.ALL_TO_ALL, 2 * size, 2)
    # Other numbers of ranks take the next row, at the size for which a rank sends as much.
    listed = next((n for n in (2, 4) if ranks <= n), 8)
    size *= (ranks - 1) / ranks * listed / (listed - 1)
    times = MICROSECONDS[collective][listed]
    latency = times[0]
    return 1e-6 * (latency + (_interpolate(times, size) - latency) * FITTED_CARD.nvlink_gbps / gbps)


def _interpolate(times: tuple[float, ...], size: float) -> float:
    """Along straight lines. The last goes on without end."""
    if size <= SIZES[0]:
        return times[0]
    after = min(bisect_left(SIZES, size), len(SIZES) - 1)
    slope = (times[after] - times[after - 1]) / (SIZES[after] - SIZES[after - 1])
    return times[after] + slope * (size - SIZES[after])


def _across_nodes(cluster: Cluster, collective: Collective, size: float, span: Span) -> float:
    ranks, on_node = span
    port = cluster.network_gbps * 1e9 * NETWORK_EFFICIENCY
    if collective is Collective.SEND:
        return NETWORK_HOP_SECONDS + size / port
    if collective is Collective.ALL_TO_ALL:  # only what is meant for other nodes takes the network
        near = _within_node(cluster.card.nvlink_gbps, collective, size * on_node / ranks, on_node)
        return NETWORK_HOP_SECONDS + max(near, size * (ranks - on_node) / ranks / port)

    # NCCL lays a ring through each rank's port.
    near = _within_node(cluster.card.nvlink_gbps, collective, size, on_node)
    wire = max(near, bytes_from_each_rank(collective, size, ranks) / (port * on_node))
    lap = (ranks - 1) * (NVLINK_HOP_SECONDS + NETWORK_HOP_SECONDS / on_node)
    tree_depth = math.ceil(math.log2(ranks / on_node))
    climb = on_node * NVLINK_HOP_SECONDS + tree_depth * NETWORK_HOP_SECONDS
    if collective is Collective.ALL_REDUCE:
        return min(2 * lap + wire, 2 * climb + wire / TREE_EFFICIENCY)
    # With one rank on each node, NCCL's PAT algorithm gathers and scatters along trees too.
    return (min(lap, climb) if on_node == 1 else lap) + wire
