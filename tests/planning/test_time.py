"""The structure of the time estimate. tools/check_plan.py checks its constants, on a GPU."""

import math
from dataclasses import replace
from functools import cache

import pytest

from mamba2_megatron.estimation import hardware
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import CARDS, Cluster
from mamba2_megatron.estimation.passes import layer_passes
from mamba2_megatron.estimation.timeline import time_by_rank
from mamba2_megatron.model.layers import attention
from tests.planning.dry_gpu import watch_step
from tests.planning.jobs import workload

LARGE = "d_model=2048 vocab_size=50288 attn_head_dim=128 mlp_width=8192 seq_len=4096 micro_batch=4"


@pytest.fixture
def only_matmuls_take_time(monkeypatch):
    """A cluster on which each FLOP in a matmul takes a second."""
    monkeypatch.setattr(hardware, "KERNEL_SECONDS", 0)
    monkeypatch.setattr(hardware, "MATMUL_EFFICIENCY", 1)
    monkeypatch.setattr(hardware, "FP8_MATMUL_EFFICIENCY", 0.5)
    monkeypatch.setattr(hardware, "FP8_WEIGHT_GRADIENT_SPEED", 1)
    monkeypatch.setattr(attention, "EFFICIENCY", math.inf)
    return Cluster(replace(CARDS["h100"], tflops=1e-12, memory_gbps=math.inf))


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "recompute=full",
        "recompute=selective precision=fp8",
        pytest.param("tp=2 sp=true cp=2 recompute=full", marks=pytest.mark.slow),
        pytest.param("pp=2 interleave=2 dp=2 vocab_size=4000", marks=pytest.mark.slow),
    ],
)
def test_the_matmuls_that_are_timed_are_those_that_run(only_matmuls_take_time, settings):
    work = workload(f"seq_len=128 {settings}", only_matmuls_take_time)
    for index, time in enumerate(time_by_rank(work)):
        flops = watch_step(work, rank=index * work.gpus // work.layout.pp).matmul_flops
        assert time.kernels == pytest.approx(flops, rel=1e-9)


def play_1f1b(forward, backward, micro_batches):
    """When the last pass ends, if each starts as soon as its stage is free and its input is in."""
    stages = len(forward)

    def order(stage):
        ahead = stages - 1 - stage
        turns = [(("F", n), ("B", n - ahead)) for n in range(micro_batches + ahead)]
        return [(kind, n) for turn in turns for kind, n in turn if 0 <= n < micro_batches]

    @cache
    def end(stage, kind, n):
        place, source = order(stage).index((kind, n)), stage + (-1 if kind == "F" else 1)
        free = end(stage, *order(stage)[place - 1]) if place else 0
        arrived = end(source, kind, n) if 0 <= source < stages else 0
        return max(free, arrived) + (forward if kind == "F" else backward)[stage]

    return end(0, "B", micro_batches - 1)


@pytest.mark.parametrize(("pp", "micro_batches"), [(2, 2), (2, 16), (4, 4), (4, 24), (8, 16)])
def test_a_pipeline_takes_as_long_as_its_schedule(only_matmuls_take_time, pp, micro_batches):
    settings = f"{LARGE} pattern={'M-M*' * 8} pp={pp} micro_batches={micro_batches}"
    work = workload(settings, only_matmuls_take_time)
    forward, backward = (
        [sum(n * layer_passes(work, k)[way].gpu for k, n in r.layers.items()) for r in work.ranks]
        for way in (0, 1)
    )
    played = play_1f1b(forward, backward, micro_batches)
    assert Estimate.of(work).time.total == pytest.approx(played, rel=0.05)


def step_time(settings, **cluster):
    return Estimate.of(workload(f"{LARGE} {settings}", Cluster(**cluster))).time


def test_a_slower_network_adds_communication_only_beyond_one_node():
    fast, slow = (step_time("dp=16", network_gbps=gbps) for gbps in (50, 1))
    assert slow.compute == fast.compute
    assert slow.communication > 10 * fast.communication
    assert step_time("dp=8", network_gbps=1) == step_time("dp=8", network_gbps=50)


def test_gathers_hide_behind_the_layers():
    estimate = Estimate.of(workload(f"{LARGE} pattern={'M' * 48} dp=8"))
    assert 0 < estimate.time.communication < 0.5 * estimate.bytes_sent()["shards"] / 450e9


def test_tensor_collectives_hide_only_behind_matmuls_that_are_long_enough():
    def waiting(settings):
        work = workload(f"{LARGE} pattern=- tp=2 sp=true {settings}")
        return [cost.waiting for cost in layer_passes(work, "-")]

    each_way = 159e-6 + 169e-6  # to gather and to scatter 64 MiB, in the table
    assert waiting("tp_overlap=false") == pytest.approx([each_way] * 2)
    forward, backward = waiting("tp_chunks=1")
    assert forward == pytest.approx(each_way) and 0 < backward < each_way / 2
    assert 0 < min(waiting("tp_chunks=4")) <= max(waiting("tp_chunks=4")) < each_way / 2
    assert min(waiting("tp_chunks=4 mlp_width=64")) > each_way


def test_where_python_sets_the_pace_fewer_micro_batches_are_faster():
    many, one = (
        Estimate.of(workload(f"dp=2 seq_len=16 micro_batch={size} micro_batches={8 // size}")).time
        for size in (1, 8)
    )
    assert one.launching > 0 and many.total > 1.02 * one.total


def test_graphs_spare_a_small_micro_batch_the_wait_for_python():
    small = "micro_batch=1 seq_len=512 micro_batches=32"
    replayed, eager = step_time(small), step_time(f"{small} cuda_graphs=false")
    assert replayed.kernels == eager.kernels
    assert replayed.launching < 0.02 * replayed.total < 0.2 * eager.total < eager.launching
