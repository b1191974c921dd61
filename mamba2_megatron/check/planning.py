"""From a check's file to the cluster that `m2m plan --measured` plans for."""

from dataclasses import replace
from pathlib import Path

from mamba2_megatron.check.report import read_measured
from mamba2_megatron.estimation.hardware import MATMUL_EFFICIENCY, Cluster, card_named
from mamba2_megatron.estimation.links import NETWORK_EFFICIENCY, nvlink_efficiency


def measured_cluster(path: Path) -> Cluster:
    """The planner expects a share of each nominal rate. Here that share is what was measured."""
    found = read_measured(path.expanduser())
    card = card_named(found.card, found.memory_gib)
    measured = ["matmul"]
    gpus_per_node = found.gpus_per_node or Cluster.gpus_per_node
    network_gbps = Cluster.network_gbps
    if found.nvlink_gbps:
        card = replace(card, nvlink_gbps=found.nvlink_gbps / nvlink_efficiency(gpus_per_node))
        measured.append("nvlink")
    if found.network_gbps:
        network_gbps = found.network_gbps / NETWORK_EFFICIENCY
        measured.append("network")
    return Cluster(
        card,
        gpus_per_node=gpus_per_node,
        network_gbps=network_gbps,
        compute_speed=found.matmul_tflops / (MATMUL_EFFICIENCY * card.tflops),
        measured_in=str(path),
        measured=tuple(measured),
    )
