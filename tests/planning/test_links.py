"""The time of one transfer, and the emulator that spends it."""

import importlib
import math
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mamba2_megatron.config.load import load_config
from mamba2_megatron.estimation.hardware import CARDS, Cluster
from mamba2_megatron.estimation.links import MIB, Span, transfer_seconds
from mamba2_megatron.model.cost import Collective
from mamba2_megatron.parallel.transfer import all_gather, exchange, reduce_scatter
from tools.echo_group import as_rank, free_links
from tools.step_profile import divide

ROOT = Path(__file__).parents[2]


def microseconds(collective, size, ranks, on_node=None, cluster=None):
    span = Span(ranks, on_node or ranks)
    return 1e6 * transfer_seconds(cluster or Cluster(), collective, size, span)


@pytest.mark.parametrize(
    ("collective", "size", "ranks", "expected"),
    [
        (Collective.ALL_GATHER, 64 * MIB, 4, 195),
        (Collective.REDUCE_SCATTER, 4, 8, 10.2),
        (Collective.ALL_REDUCE, 96 * MIB, 2, (255 + 466) / 2),
        (Collective.ALL_TO_ALL, 1024 * MIB, 8, 1490 + 2 * (1490 - 764)),
        (Collective.SEND, 32 * MIB, 8, 140),
        (Collective.RELAY, 32 * MIB, 8, 7 * 140),
        (Collective.ALL_GATHER, 72 * MIB, 3, 195),  # a rank sends 48 MiB, as one of 4 does of 64
        (Collective.ALL_GATHER, 64 * MIB, 1, 0),
    ],
)
def test_within_a_node_the_times_are_the_published_ones(collective, size, ranks, expected):
    assert microseconds(collective, size, ranks) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "published_gbps"), [(512 * MIB, 356), (8192 * MIB, 387)])
def test_across_nodes_an_all_reduce_has_about_the_published_bandwidth(size, published_gbps):
    gbps = 2 * size * 31 / 32 / microseconds(Collective.ALL_REDUCE, size, 32, 8) / 1e3
    assert gbps == pytest.approx(published_gbps, rel=0.04)


def test_more_bytes_or_slower_links_never_take_less_time():
    rng = random.Random(0)
    slow = Cluster(replace(CARDS["h100"], nvlink_gbps=64), network_gbps=10)
    for _ in range(500):
        collective, on_node = rng.choice(list(Collective)), rng.randint(1, 8)
        where = on_node * rng.choice([1, 2, 3, 64]), on_node
        small, large = sorted(math.exp(rng.uniform(0, 24)) for _ in range(2))
        least = microseconds(collective, small, *where)
        assert 0 <= least <= microseconds(collective, large, *where)
        assert least <= microseconds(collective, small, *where, slow)


def test_the_links_hear_of_each_transfer_with_its_whole_size_and_its_ranks():
    heard = []

    def links(echo):
        heard.append((echo.collective, echo.size, echo.members, echo.is_async))
        return free_links(echo)

    share, whole = torch.ones(2), torch.zeros(6)
    with as_rank(9, 32, links):
        group = dist.new_group([1, 9, 17])
        all_gather(whole, share, group=group, async_op=True).wait()
        assert whole.tolist() == [1] * 6
        reduce_scatter(share, torch.arange(6.0), group=group)
        assert share.tolist() == [2, 3]
        dist.all_to_all_single(whole, torch.arange(4.0), [2, 2, 2], [1, 1, 2], group)
        assert whole.tolist() == [0, 1, 2, 3, 0, 1]
        exchange(group, send=(share, 2), receive=(whole, 0))
    assert heard == [
        (Collective.ALL_GATHER, 24, (1, 9, 17), True),
        (Collective.REDUCE_SCATTER, 24, (1, 9, 17), False),
        (Collective.ALL_TO_ALL, 24, (1, 9, 17), False),
        (Collective.SEND, 8, (9, 17), True),
        (Collective.SEND, 24, (9, 1), True),
    ]


def test_a_step_is_divided_into_compute_exposed_communication_and_idling():
    compute = [(0, 100), (102, 200), (150, 180), (300, 400), (500, 600)]
    found = divide(compute, transfers=[(50, 120), (190, 300)])
    microseconds = {name: round(1e6 * seconds) for name, seconds in found.items()}
    assert list(microseconds.values()) == [400, 100, 100, 180]


@pytest.fixture
def tool(monkeypatch):
    """Imports one, as Python would run it."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


@pytest.mark.slow
def test_the_jobs_with_a_target_fit_the_card_and_are_judged_against_no_overlap(tool, monkeypatch):
    check_plan, runs = tool("check_plan"), []

    def simulated(_, config, free_links=False, **__):
        runs.append((config.parallel.tp_overlap, free_links))
        times = {"free_step_s": 2.0} if free_links else {"step_s": 2.12, "free_step_s": 2.1}
        memory = {"peak_allocated_gib": 1, "peak_reserved_gib": 1}
        parts = divide(compute=[(0, 2e6)], transfers=[(1e6, 2.1e6)])
        return times | memory | {"finite": True, "transfers": 1234, "profiled_step": parts}

    monkeypatch.setattr(check_plan, "in_new_process", simulated)
    rows = [check_plan.compare(case, Cluster(), 1) for case in check_plan.LINKS]
    assert all(row["predicted"]["peak_reserved_gib"] < 75 for row in rows)
    assert runs[:3] == [(True, False), (False, True), (True, False)]
    first = list(check_plan.links_table(rows))[2].split()
    assert first[:7] == ["2.120", "2.000", "2.000", "0.100", "0.000", "6.0%", "5.0%"]
    planned = [row | {"errors": {}} for row in rows]
    assert list(map(check_plan.holds, planned)) == [False, True, False, True, True]
    assert not check_plan.holds(planned[1] | {"free": {"finite": False}})


@pytest.mark.slow
def test_a_simulated_rank_sends_tokens_to_every_expert_and_repeats(tool):
    settings = "model=tiny_moe model.pattern=E parallel.ep=4 train.global_batch=8 data.seq_len=256"
    config = load_config(settings.split())

    def loads():
        with tool("simulate_rank").simulated_rank(config, 8, 0, Cluster()) as rank:
            rank.step()
            return rank.engine.model.statistics.of_layer("layers.0")["load"]

    first = loads()
    assert first.min() > 0.25 * first.mean()
    assert torch.equal(loads(), first)


def test_a_benchmark_stops_at_a_result_that_is_not_finite(tool):
    require_finite = tool("timing").require_finite
    require_finite([1.0, torch.ones(3)])
    for bad in math.nan, torch.tensor([1, math.inf]):
        with pytest.raises(SystemExit, match="not finite"):
            require_finite([1.0, bad])


@pytest.mark.gpu
def test_emulated_transfers_give_the_echo_and_are_no_faster_than_the_table():
    """The tool also fails on one that is slower, as it is whenever other tests share the GPU."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, ROOT / "tools/emulated_links.py"]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)
    assert "The median error is" in run.stdout, run.stderr  # a wrong echo raises before that
    times = re.findall(r"([\d.]+)/([\d.]+)", run.stdout)
    assert times
    assert all(float(taken) >= 0.95 * float(listed) - 5 for taken, listed in times), run.stdout
