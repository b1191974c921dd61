"""What the planner is told of Muon, against a real update on one simulated rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from mamba2_megatron.config.load import load_config
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import CARDS, Cluster
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.optim import dealer, dealing
from mamba2_megatron.optim.optimizer import Optimizer
from tests.planning.dry_gpu import Watcher, build
from tools.echo_group import as_rank

pytestmark = pytest.mark.slow


def workload(optimizer, layout, ranks):
    settings = [f"optim={optimizer}", "model=tiny_hybrid", "train.micro_batch=1", *layout.split()]
    return Workload(load_config(settings).for_ranks(ranks), ranks, Cluster(CARDS["h100"]))


@pytest.mark.parametrize(
    ("layout", "ranks"), [("", 1), ("parallel.tp=2 parallel.shard_within=4 parallel.pp=2", 16)]
)
@mock.patch.object(dealing, "JOB_VALUES", 20_000)
def test_the_planner_knows_muons_flops_scratch_and_transfers(layout, ranks):
    work = workload("muon", layout, ranks)
    planned = work.ranks[0].whole_tensors
    with as_rank(0, ranks):  # which gets the longest job of each round
        step = build(work.config)
        optimizer = Optimizer(step.parameters, step.weights.parts, work.config.optim)
        for master in step.parameters.values():
            master.grad = torch.zeros_like(master)
        arguments = 0.1, torch.ones(()), torch.zeros(())
        with FlopCounterMode(display=False) as counter:
            optimizer.step(*arguments)
        sent = []

        def note(output, given, *_, **__):
            sent.append(max(output.nbytes, given.nbytes))

        with (
            mock.patch.object(dist, "all_to_all_single", note),
            mock.patch.object(dealer, "all_gather", note),
        ):
            optimizer.step(*arguments)
        with Watcher() as watcher:
            optimizer.step(*arguments)  # so that it knows the tensors that stay
            watcher.peak = staying = watcher.live
            optimizer.step(*arguments)

    assert counter.get_total_flops() == planned.flops
    assert 0.7 * planned.scratch_bytes < watcher.peak - staying < 1.05 * planned.scratch_bytes
    assert sent == pytest.approx([transfer.size for transfer in planned.transfers], rel=0.4)

    ours, adamws = Estimate.of(work), Estimate.of(workload("adamw", layout, ranks))
    assert ours.memory.state < adamws.memory.state
    assert ranks == 1 or ours.bytes_sent()["replicas"] > adamws.bytes_sent()["replicas"]
