"""The order of recording and replaying, on a CPU. tests/parallel/test_nccl.py has real graphs."""

from dataclasses import replace

import pytest
import torch

from tests.parallel.conftest import ranks  # noqa: F401
from tests.parallel.jobs import HYBRID, Run, assert_same_bits, train
from tests.training.cpu_graphs import CpuGraphs


def eager_and_replayed(run):
    return train(run), train(run, graph_backend=CpuGraphs())


def run_of(pattern, layout):
    return Run(replace(HYBRID, pattern=pattern), steps=3, global_batch=4, micro_batch=1).on(layout)


def test_replays_give_the_bits_of_eager_passes():
    assert_same_bits(*eager_and_replayed(run_of("MM-", "dp=1")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "layout"),
    [
        ("MM-", "dp=2"),
        ("MM-", "dp=2 keep_gathered=0 recompute=selective"),
        ("M*-", "tp=2 sp=1 packed=0 recompute=full"),
        ("M*-", "cp=2 packed=0"),
        ("MM-", "cp=2"),
        ("MM-M", "pp=2"),
        ("MM-M", "pp=2 interleave=2 cp=2 keep_gathered=0"),
    ],
)
def test_and_so_they_do_between_transfers(ranks, pattern, layout):  # noqa: F811
    run = run_of(pattern, layout)
    for reports in ranks.run(run.world_size, eager_and_replayed, run):
        assert_same_bits(*reports)


def test_only_a_new_shape_is_recorded_again():
    run, graphs = run_of("M-", "packed=0"), CpuGraphs()
    eager, replayed = run.build(), run.build(graph_backend=graphs)
    tokens, _ = run.batch(0)
    mask = torch.rand(4, 32, generator=torch.Generator().manual_seed(0)) < 0.5
    batches = [(tokens,), (tokens[:2],), (tokens, None, mask), (tokens[:, :9],), (tokens[:3, :9],)]
    for batch, recordings in zip(batches, [1, 1, 1, 2, 2], strict=True):
        assert replayed.forward_backward(*batch) == eager.forward_backward(*batch)
        assert replayed.gradient_norm() == eager.gradient_norm()
        assert replayed.total_loss(tokens[:3]) == eager.total_loss(tokens[:3])
        assert graphs.recordings == recordings


def test_passes_that_depend_on_the_documents_are_never_recorded():
    assert not train(run_of("M*", "steps=1"), graph_backend=CpuGraphs())["replayed"]
