"""Every layout is the one-process run: the loss, the gradient norm and each gradient."""

import random
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mamba2_megatron.config.parallel import Job
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.param_group import local
from tests.marks import exhaustive, slow
from tests.parallel import traffic
from tests.parallel.jobs import HYBRID, Run, assert_as_accurate, assert_same_run, boxes, join, train

AXES = ["dp=2", "tp=2", "tp=2 sp=1", "cp=2", "pp=2"]
PAIRS = [
    "dp=2 tp=2",
    "dp=2 tp=2 sp=1",
    "dp=2 cp=2",
    "dp=2 pp=2",
    "tp=2 cp=2",
    "tp=2 sp=1 cp=2",
    "tp=2 pp=2",
    "tp=2 sp=1 pp=2",
    "cp=2 pp=2",
]
TRIPLES = ["tp=2 cp=2 pp=2", "dp=2 tp=2 sp=1 cp=2", "dp=2 tp=2 pp=2", "dp=2 cp=2 pp=2"]
VARIANTS = [
    "cp=4",
    "cp=3 seq_len=33",
    "cp=8",  # more ranks than attention heads
    "cp=2 seq_len=288",  # several chunks a rank
    "cp=2 packed=0",
    "pp=4",
    "pp=2 interleave=2",
    "pp=2 interleave=2 cp=2 keep_gathered=0",
    "pp=2 dp=2 micro_batch=1 keep_gathered=0",
    "dp=2 keep_gathered=0",
    "dp=3 tp=2 global_batch=6",  # uneven shards of tensor-parallel pieces
    "dp=2 shard_within=1",
    "dp=2 shard_within=1 keep_gathered=0",
    "dp=4 shard_within=2",
    "dp=4 micro_batch=1 shard_within=2 keep_gathered=0",
    "dp=2 cp=2 tp=2 shard_within=4",
]


def check(ranks, run, tolerance=1e-5):
    reports = ranks.run(run.world_size, train, run)
    assert_same_run(run.model, reports, train(run.on("dp=1 recompute=none")), tolerance)
    assert not traffic.stuck_ranks([report["launches"] for report in reports])


@pytest.mark.parametrize("layout", [*AXES, TRIPLES[0], *slow(*PAIRS, *TRIPLES[1:], *VARIANTS)])
def test_a_layout_is_the_one_process_run(ranks, layout):
    check(ranks, Run(steps=2).on(layout))


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(
    "layout", ["dp=2 keep_gathered=0", "tp=2", "cp=4", "pp=2 interleave=2", "tp=2 sp=1 cp=2 pp=2"]
)
def test_recomputation_on_each_axis(ranks, layout, recompute):
    check(ranks, Run(recompute=recompute).on(layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("dp=2 keep_gathered=0", {"pattern": "MM"}),  # each overwrites the other's weights
        ("tp=2", {"n_groups": 4}),
        ("tp=4 sp=1", {"n_groups": 4, "attn_kv_heads": 4}),
        ("tp=4", {"attn_kv_heads": 1}),
        ("tp=2 sp=1 pp=2", {"mamba_heads": 6, "residual_multiplier": 0.2, "logits_scaling": 6}),
        ("tp=2 pp=2", {"tie_embeddings": False, "mlp": "relu2", "attn_conv": 0}),
        ("cp=2", {"attn_heads": 3, "attn_kv_heads": 1, "rotary_fraction": 1}),
        ("tp=2 dp=4", {"head_dim": 16}),  # some ranks hold no row of A_log
        ("pp=2 dp=2", {"vocab_size": 2048}),  # the last stage is the output projection alone
    ],
    ids=str,
)
def test_other_models(ranks, layout, changes):
    check(ranks, Run(replace(HYBRID, **changes)).on(layout))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_model_on_a_random_layout_that_is_accepted(ranks, seed):
    choose = random.Random(seed).choice
    pattern = "".join(choose("MM*-") for _ in range(choose([2, 5, 6])))
    model = replace(HYBRID, pattern=pattern, n_groups=choose([1, 2]), d_conv=choose([2, 4]))
    job = Job(model, choose([4, 6]), seq_len=24, global_batch=12, micro_batch=1)
    wishes = f"sp={choose('01')} interleave={choose('12')} keep_gathered={choose('01')}"
    layout = choose(job.layouts(Run().on(wishes).layout))
    recompute = choose(["none", "selective", "full"])
    check(ranks, Run(model, layout, layout.dp(job.world_size), 24, 12, 1, recompute=recompute))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [*exhaustive("tp=2"), "tp=2 sp=1", "pp=2"])
def test_replicated_and_tied_weights_stay_identical_for_twenty_steps(ranks, layout):
    check(ranks, Run(steps=20, global_batch=4).on(layout), tolerance=1e-4)


@pytest.mark.parametrize("layout", ["tp=2 sp=1 cp=2", "dp=2 pp=2 keep_gathered=0"])
@pytest.mark.slow
def test_bf16_stays_near_fp32(ranks, layout):
    run = Run(precision="bf16").on(layout)
    reports = ranks.run(run.world_size, train, run)
    assert_as_accurate(run.model, reports, train(run.on("dp=1")), train(Run()))


def norm_with_one_bad_copy(run):
    step = run.build()
    step.forward_backward(*run.share(0, step.mesh))
    if step.mesh.rank == 1:
        local(step.parameters["norm_f.weight"].grad)[0] = torch.inf
    return step.gradient_norm()


def test_every_rank_learns_of_a_gradient_that_is_not_finite_in_one_replica(ranks):
    assert not any(n.isfinite() for n in ranks.run(2, norm_with_one_bad_copy, Run().on("tp=2")))


def train_on_triton(run):
    with ExitStack() as stack:
        for op in ("ssd", "conv", "norm", "cross_entropy"):
            stack.enter_context(mock.patch(f"mamba2_megatron.kernels.{op}.use_triton"))
        return train(run)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    "layout", [*exhaustive("cp=2 recompute=full"), "tp=2 sp=1 recompute=selective"]
)
def test_the_triton_kernels_fit_the_layouts(ranks, layout):
    model = replace(HYBRID, pattern="M*", head_dim=16, d_state=16)
    run = Run(model, global_batch=4, micro_batch=4, seq_len=16)
    reports = ranks.run(2, train_on_triton, run.on(layout))
    assert_same_run(model, reports, train(run), tolerance=1e-4)


def initialise_over_nans(run):
    step = run.build(seed=None)
    for parameter in step.parameters.values():
        local(parameter).detach().fill_(torch.nan)
    step.load(lambda part: part.initial(7))
    held = sum(p.numel() for p in step.model.parameters() if not p.is_meta)
    return boxes(step.parameters), held


@pytest.mark.parametrize("layout", ["dp=2", "tp=2", *slow("dp=2 tp=2 pp=2")])
def test_initial_weights_do_not_depend_on_the_layout(ranks, layout):
    run = Run().on(layout)
    pieces, _ = zip(*ranks.run(run.world_size, initialise_over_nans, run), strict=True)
    expected = Run().build(seed=7).parameters
    torch.testing.assert_close(join(HYBRID, pieces), dict(expected), rtol=0, atol=0)


def test_a_pipeline_rank_holds_only_its_own_layers(ranks):
    run = Run(replace(HYBRID, pattern="M" * 8)).on("pp=2")
    total = sum(torch.Size(part.shape).numel() for part in param_specs(run.model))
    assert all(held < 0.65 * total for _, held in ranks.run(2, initialise_over_nans, run))


def validate_between_steps(run, rows):
    step = run.build()
    mine = torch.arange(rows).tensor_split(run.dp)[step.mesh.dp_rank]
    batch = [t[mine] for t in run.batch(99)]
    with traffic.record() as launches:
        before = step.total_loss(*batch).item()
    step.forward_backward(*run.share(0, step.mesh))
    for parameter in step.parameters.values():
        local(parameter).detach().sub_(local(parameter.grad))
    after = step.total_loss(*batch).item()
    loss = step.forward_backward(*run.share(1, step.mesh)).item()
    return [before, after, loss, step.gradient_norm().item()], launches


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ("dp=2 keep_gathered=0", 1),
        pytest.param("dp=2", 0, marks=pytest.mark.slow),
        pytest.param("dp=2 pp=2 interleave=2", 5, marks=pytest.mark.slow),
        pytest.param("tp=2 sp=1 cp=2 pp=2", 3, marks=pytest.mark.slow),
    ],
)
def test_validation_takes_any_number_of_rows_and_disturbs_nothing(ranks, layout, rows):
    run = Run().on(layout)
    reports = ranks.run(run.world_size, validate_between_steps, run, rows)
    expected, _ = validate_between_steps(Run(), rows)
    for numbers, _ in reports:
        assert numbers == pytest.approx(expected, rel=1e-5)
    assert not traffic.stuck_ranks([launches for _, launches in reports])
