"""Whole tensors on every layout: with equal gradients, any layout makes one process's update."""

import math
import random
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.load import load_config
from mamba2_megatron.model import init
from mamba2_megatron.model.size import flops_per_token, param_specs
from mamba2_megatron.optim import dealing, muon
from mamba2_megatron.optim.costs import whole_tensor_costs
from mamba2_megatron.optim.dealing import Grid, choose_owners, plan_rounds
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.fsdp import ShardedWeights
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec, Role
from mamba2_megatron.parallel.weights import Weights
from tests.optim import test_kinds
from tests.optim.helpers import optim
from tests.parallel import traffic
from tests.parallel.jobs import Run
from tests.ranks import Ranks
from tools.echo_group import as_rank


def linear(name, shape, split):
    return ParamSpec(name, shape, init.by_fan_in(4), role=Role.LINEAR, dtype="compute", split=split)


# Rows that divide evenly, unevenly, and that leave shards empty.
SPECS = [
    *(linear(f"by_rows{index}", (20, 12), 0) for index in range(7)),
    *(linear(f"by_columns{index}", (7, 16), 1) for index in range(3)),
    *(linear(f"replicated{index}", (5, 12), None) for index in range(3)),
    linear("even", (24, 8), 0),
    linear("few_rows", (2, 8), 0),
    *(linear(f"stack{split}", (6, 4, 8), split) for split in (None, 0, 1, 2)),
    init.norm_scale("norm", 6),
]
MATRICES = sum(math.prod(part.shape[:-2]) for part in SPECS if part.role == Role.LINEAR)
KINDS = "muon", "rows"  # the second is a plugin's, which declares nothing
LAYOUTS = [
    "dp=3",
    "tp=2",
    "dp=3 shard_within=1",
    "dp=4 shard_within=2",
    "cp=2 tp=2 shard_within=2",
    "dp=3 tp=2",
    "dp=2 cp=2 tp=2 shard_within=4",
]


def update(run, kind):
    """Three steps, of which the second is skipped. The jobs are small, so there are many rounds."""
    mesh, device = Mesh(run.layout, run.device), torch.device(run.device)
    holder = Weights if mesh.fsdp is None else ShardedWeights
    weights = holder(torch.nn.Module(), {0: SPECS}, [], None, mesh, torch.float32, device)
    weights.load(lambda part: part.initial(0))
    config = optim(name=kind, plugins=[test_kinds.__name__])
    with mock.patch.object(dealing, "JOB_VALUES", 500):
        optimizer = Optimizer(weights.masters, weights.parts, config)

    on_cpu = run.device == "cpu"
    for seed, scale in (1, 1.0), (2, math.nan), (3, 1.0):
        for part in SPECS:
            master = weights.masters[part.name]
            master.grad = torch.zeros_like(master)
            piece = Piece.of(master.grad)
            if piece.values.numel():
                piece.values.copy_(scale * part.initial(seed)[piece.box.within()])
        norm, skip = torch.tensor([2 * scale, math.isnan(scale)], device=device)
        if not on_cpu and kind == "muon" and seed > 1:
            torch.cuda.set_sync_debug_mode("error")
        with (
            traffic.record() if on_cpu else nullcontext() as launches,
            mock.patch.object(muon, "orthogonalise", wraps=muon.orthogonalise) as work,
        ):
            optimizer.step(0.1, norm, skip)
        if not on_cpu:
            torch.cuda.set_sync_debug_mode("default")
    pieces = optimizer.weights() | optimizer.state
    return {
        "pieces": {name: replace(p, values=p.values.cpu().clone()) for name, p in pieces.items()},
        "matrices": sum(len(call.args[0]) for call in work.call_args_list),
        "launches": launches,
    }


def update_by_each_kind(run):
    return [update(run, kind) for kind in KINDS]


@cache
def alone(kind):
    return {name: piece.values for name, piece in update(Run(), kind)["pieces"].items()}


def assert_as_alone(reports, kind, tolerance):
    """Every value is held somewhere, and all its copies have the same bits."""
    start = {part.name: part.initial(0) for part in SPECS}
    assert {name for report in reports for name in report["pieces"]} == alone(kind).keys()
    for name, expected in alone(kind).items():
        found = torch.full_like(expected, math.nan)
        for piece in (report["pieces"].get(name) for report in reports):
            if piece and piece.values.numel():
                box = found[piece.box.within()]
                assert ((box == piece.values) | box.isnan()).all(), f"the copies of {name} differ"
                box.copy_(piece.values)
        assert (found - expected).norm() < tolerance * (expected - start.get(name, 0)).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_makes_one_processes_update_and_no_rank_repeats_work(ranks, layout):
    run = Run().on(layout)
    of_muon, of_plugin = zip(*ranks.run(run.world_size, update_by_each_kind, run), strict=True)
    assert_as_alone(of_muon, "muon", tolerance=0.01)
    assert_as_alone(of_plugin, "rows", tolerance=1e-5)
    assert sum(report["matrices"] for report in of_muon) == MATRICES
    assert min(report["matrices"] for report in of_muon) > 0
    states = Counter(name for report in of_plugin for name in report["pieces"] if "/" in name)
    assert set(states.values()) == {1}

    def without_sizes(launches):  # which in an all-to-all differ by rank
        return [[t._replace(nbytes=t.nbytes * (t.kind != "alltoall")) for t in l] for l in launches]  # noqa: E741

    for reports in of_muon, of_plugin:
        assert all(report["launches"] for report in reports)
        assert not traffic.stuck_ranks([without_sizes(report["launches"]) for report in reports])


@pytest.mark.gpu
def test_the_same_on_nccl_with_no_wait_for_the_gpu():
    with Ranks("nccl", timeout=120) as on_nccl:
        for layout in "dp=1", "dp=4 shard_within=2", "dp=2 tp=2":
            run = Run(device="cuda").on(layout)
            results = on_nccl.run(run.world_size, update_by_each_kind, run)
            of_muon, of_plugin = zip(*results, strict=True)
            assert_as_alone(of_muon, "muon", tolerance=0.1)  # the oracle is the CPU's bf16
            assert_as_alone(of_plugin, "rows", tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "rank"), [("dp=512", 1), ("dp=256 tp=2 shard_within=8", 9)])
def test_muon_runs_on_one_simulated_rank_of_512(layout, rank):
    def first_steps():
        mesh, device = Mesh(Run().on(layout).layout), torch.device("cpu")
        weights = ShardedWeights(
            torch.nn.Module(), {0: SPECS}, [], None, mesh, torch.float32, device
        )
        weights.load(lambda part: part.initial(0))
        optimizer = Optimizer(weights.masters, weights.parts, optim(name="muon"))
        for master in weights.masters.values():
            master.grad = torch.ones_like(master)
        optimizer.step(0.1, torch.ones(()), torch.zeros(()))
        return optimizer.weights().values()

    with as_rank(rank, 512):
        assert all(piece.values.isfinite().all() for piece in first_steps())


@pytest.mark.parametrize("seed", range(20))
def test_each_matrix_is_dealt_once_in_jobs_of_bounded_size(seed):
    draw = random.Random(seed)
    grid = Grid(draw.choice([1, 2, 5]), draw.choice([1, 3, 16]), draw.choice([1, 4]))
    shapes = [(128, 2048), (4096, 4096), (20480, 4096), (12, 1024, 2048)]
    specs = [
        linear(str(index), draw.choice(shapes), draw.choice([None, 0, 1]))
        for index in range(draw.randint(1, 80))
    ]
    dealt = Counter()
    for jobs in plan_rounds(specs, grid, math.prod, unstack=True):
        for job in (job for owned in choose_owners(jobs, grid) for job in owned.values()):
            assert len(job.items) == 1 or math.prod(job.shape) <= dealing.JOB_VALUES
            place = job.placement
            senders = (h for h in range(grid.holders) if place.sends(h, 0, grid))
            assert sum(place.piece_size(h, grid) for h in senders) == math.prod(place.shape)
            dealt.update(item.name for item in job.items)
    assert dealt == {part.name: math.prod(part.shape[:-2]) for part in specs}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "grid", "share"),
    [
        ("mamba2_130m", Grid(), 0.02),
        ("mamba2_2_7b", Grid(), 0.02),
        ("mamba2_2_7b", Grid(shards=512), 0.03),
        ("hybrid_8b", Grid(shards=128, tp=4), 0.03),
        ("hybrid_8b", Grid(replicas=64, shards=2, tp=4), 0.03),
    ],
)
def test_muon_adds_few_flops_to_the_busiest_rank(model, grid, share):
    config = load_config([f"model={model}", "optim=muon"])
    step = flops_per_token(config.model, config.data.seq_len) * config.tokens_per_step
    found = whole_tensor_costs(param_specs(config.model), config.optim, grid)
    assert 0 < found.flops < share * step / grid.ranks
