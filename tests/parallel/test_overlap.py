"""Tensor-parallel collectives run beside matmuls, and that changes neither results nor bytes."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.layers.mlp import Mlp
from mamba2_megatron.parallel import sm_margin
from tests.parallel import traffic
from tests.parallel.delays import train_with_delays
from tests.parallel.jobs import (
    HYBRID,
    Run,
    assert_same_bits,
    assert_same_run,
    train,
)
from tests.training.cpu_graphs import CpuGraphs
from tools.echo_group import as_rank

RUN = Run(replace(HYBRID, pattern="MM*--M"), global_batch=4)
CHUNKED = "tp=2 sp=1 tp_chunks=4 wide=32"  # which some of the projections are


def check(ranks, run, job=train_with_delays):
    reports = ranks.run(run.world_size, job, run)
    assert not any(report["faults"] for report in reports)
    assert_same_run(run.model, reports, train(run.on("dp=1 recompute=none")))
    assert not traffic.stuck_ranks([report["launches"] for report in reports])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        f"{CHUNKED} micro_batch=1",
        "tp=2 tp_chunks=3",
        "tp=2 sp=1 tp_chunks=1 dp=2 keep_gathered=0 recompute=full",
        "tp=2 sp=1 tp_chunks=2 recompute=selective",
        "tp=2 sp=1 tp_chunks=7 seq_len=6",  # more than there are tokens in a share
        f"{CHUNKED} dp=2 keep_gathered=0 seq_len=30",  # uneven chunks, which straddle rows
        f"{CHUNKED} dp=2 keep_gathered=0 recompute=full",
        f"{CHUNKED} cp=2 wide=1",
        f"{CHUNKED} pp=2 interleave=2",
    ],
)
def test_delayed_collectives_leave_the_one_process_run(ranks, layout):
    check(ranks, RUN.on(layout))


def train_with_a_plugin(run):
    with mock.patch.object(Mlp, "takes_chunks", False):
        return train_with_delays(run)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_layers_that_take_chunks_mix_with_those_that_do_not(ranks, recompute):
    run = replace(RUN, model=replace(RUN.model, n_groups=2), recompute=recompute)
    check(ranks, run.on(f"{CHUNKED} dp=2 keep_gathered=0"), train_with_a_plugin)


@pytest.mark.slow
def test_the_delays_reveal_a_missing_wait_and_a_buffer_freed_early(ranks):
    run = RUN.on(CHUNKED)
    for report in ranks.run(2, train_with_delays, run, "no wait"):
        assert torch.tensor(report["loss"]).isnan().all()
    for report in ranks.run(2, train_with_delays, run, "no owner"):
        assert "freed early" in report["faults"]


def plain_and_replayed_with_delays(run):
    return train(run), train_with_delays(run, graph_backend=CpuGraphs())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2 keep_gathered=0", "pp=2 recompute=full"])
def test_neither_delays_nor_replays_change_a_bit(ranks, layout):
    run = Run(replace(HYBRID, pattern="MM-"), steps=2, global_batch=4, micro_batch=1, packed=False)
    for plain, replayed in ranks.run(
        4, plain_and_replayed_with_delays, run.on(f"{CHUNKED} {layout}")
    ):
        assert not replayed["faults"]
        assert_same_bits(plain, replayed)


@pytest.mark.slow
def test_chunks_in_fp8(ranks):
    """Each has a scale of its own, which moves only exponents."""
    run = Run(replace(HYBRID, pattern="M-M", mlp_width=64), global_batch=4, precision="fp8")
    reports = ranks.run(2, train_with_delays, run.on(CHUNKED))
    assert not any(report["faults"] for report in reports)
    for ours, whole in zip(reports, ranks.run(2, train, run.on("tp=2 sp=1")), strict=True):
        for name, (_, expected) in whole["gradients"].items():
            assert (ours["gradients"][name][1] - expected).norm() < 1e-3 * expected.norm(), name


class Watched(dist.Work):
    def __init__(self, echo):
        super().__init__()
        echo.answer()
        self.kind, self.bytes = echo.collective, echo.size
        self.is_awaited = not echo.is_async
        self.matmuls = 0  # launched between its start and its wait

    def wait(self, *_):
        self.is_awaited = True
        return True


class Timeline(TorchDispatchMode):
    """The collectives of one rank's step."""

    def __init__(self, run):
        super().__init__()
        self.collectives = []
        self.margins = [0]
        self.matmuls = set()  # for each, whether a collective was in flight, and its SM margin
        with as_rank(0, run.world_size, self.start):
            with mock.patch("mamba2_megatron.training.step.sm_margin_on", return_value=24):
                step = run.build()
            with (
                self,
                run.scheduling(),
                mock.patch.object(sm_margin, "_set_margin", self.margins.append),
            ):
                step.forward_backward(*run.share(0, step.mesh))
        assert all(each.is_awaited for each in self.collectives)
        self.exposed = sum(not each.matmuls for each in self.collectives)
        self.bytes_by_kind = sum((Counter({c.kind: c.bytes}) for c in self.collectives), Counter())

    def start(self, echo):
        self.collectives.append(Watched(echo))
        return self.collectives[-1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname in ("mm", "addmm_"):
            in_flight = [each for each in self.collectives if not each.is_awaited]
            self.matmuls.add((bool(in_flight), self.margins[-1]))
            for each in in_flight:
                each.matmuls += 1
        return op(*args, **(kwargs or {}))


def timeline(pattern, layout):
    model = replace(HYBRID, pattern=pattern)
    return Timeline(Run(model, seq_len=16, global_batch=4, micro_batch=4, packed=False).on(layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "exposed_in_each_layer"),
    [
        (f"{CHUNKED} wide=1", 0),
        (f"{CHUNKED} wide=999", 0),
        (f"{CHUNKED} recompute=full", 1),  # the recomputation's first chunk
        ("tp=2 sp=1 tp_chunks=1", 2),  # the forward pass's
        ("tp=2 tp_chunks=4", 1),  # the last chunk's
    ],
)
def test_which_collectives_have_no_matmul_beside_them(layout, exposed_in_each_layer):
    short, long = (timeline(pattern, layout) for pattern in ("MM", "M-*MM"))
    assert long.exposed - short.exposed == 3 * exposed_in_each_layer
    assert long.matmuls == {(True, 24), (False, 0)}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp=2", "tp=2 sp=1", "tp=2 sp=1 recompute=full"])
def test_overlap_sends_the_same_bytes_and_can_be_turned_off(layout):
    pattern = "*-" if "full" in layout else "M*-"  # chunks spare a recomputed M one collective
    on, off = (timeline(pattern, f"{layout} {more}") for more in ("tp_chunks=4", "tp_overlap=0"))
    assert on.bytes_by_kind == off.bytes_by_kind
    assert off.exposed == len(off.collectives) < len(on.collectives)


def test_only_large_micro_batches_are_cut_into_chunks():
    row = 4096 * 4096 * 2  # bytes, in hybrid_8b
    on, off = ParallelConfig(tp=4), ParallelConfig(tp=4, tp_overlap=False)
    assert [on.chunks(rows * row) for rows in (1, 2, 4)] == [1, 1, 4]
    assert on.overlaps(row) and not on.overlaps(row // 2)
    assert off.chunks(4 * row) == 1 and not off.overlaps(4 * row)


def test_the_sm_margin_suits_the_card_and_the_layers():
    def margin(sms, asked=None, features=8192, chunks=4):
        with mock.patch.object(sm_margin, "_sms", return_value=sms):
            return sm_margin.sm_margin_on(torch.device("cuda"), asked, features, chunks)

    assert [margin(132), margin(58), margin(132, 0), margin(132, 32)] == [24, 10, 0, 32]
    assert margin(132, features=16384) == margin(132, 24, features=32768) == 24
    assert margin(132, features=16384, chunks=1) == margin(132, features=32768) == 0
    with pytest.raises(UserError, match=r"tp_sm_margin is 132.* 66 or less"):
        margin(132, 132)


def test_a_mixer_with_a_forward_of_its_own_does_not_inherit_takes_chunks():
    class Renamed(Mlp):
        pass

    class Doubled(Mlp):
        def forward(self, u, context):
            return 2 * super().forward(u, context)

    assert Renamed.takes_chunks and not Doubled.takes_chunks


def test_a_mixer_that_takes_chunks_may_return_nothing_but_its_update():
    with mock.patch.object(Mlp, "has_aux_loss", True), pytest.raises(UserError, match="takes_chu"):
        LanguageModel(HYBRID)
