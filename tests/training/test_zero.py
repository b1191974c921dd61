"""DeepSpeed's engine against the default one, step by step."""

import math
from functools import cache

import pytest
import torch

from mamba2_megatron.optim.adamw import FUSED_ADAMS
from tests.ranks import Ranks
from tests.training import zero_jobs as jobs

pytestmark = pytest.mark.slow

BASE = "model=tiny_hybrid", "model.pattern=M*-M", "data.seq_len=16", "train.micro_batch=2"
BASE += ("optim.clip=0.5",)
# The real head and state sizes, which the kernels' own tests compile too.
ON_GPU = "model.d_model=256", "model.d_state=128", "model.head_dim=64", "model.attn_head_dim=64"
ON_GPU += ("data.seq_len=320",)
ZERO = {
    f"{stage}{'_offload' * offload}": (
        "parallel.engine=deepspeed",
        f"parallel.zero_stage={stage}",
        f"parallel.offload_optimizer={offload}",
    )
    for stage in (1, 2, 3)
    for offload in (False, True)
}
REPLAYED = "1", "2", "2_offload"
BF16 = ("train.precision=bf16",)
FP32 = ("train.precision=fp32",)
PACKED = "data.reset_at_documents=true", "model.tie_embeddings=false", "train.recompute=full"
MODELS = {
    "packed": ("model.pattern=M*-", *PACKED),
    "selective": ("model.pattern=M-", "train.recompute=selective", "optim.clip=null"),
    "transformer": ("model.pattern=*-", "train.micro_batch=4"),  # all decays; one micro-batch
    "constants": ("model.pattern=M", "model.ablation.feature_map=performer"),
}
UNEVEN = [("packed", "2"), ("packed", "3"), ("selective", "3"), ("transformer", "1")]
UNEVEN += [("constants", "2"), ("constants", "3")]


def run(ranks, tasks, backend="gloo"):
    """All in one process group, and in new processes: DeepSpeed keeps its group in a global."""
    with Ranks(backend) as processes:
        return processes.run(ranks, jobs.run_all, tasks)[0]


def tasks_of(job, base, cases, *args):
    return {(job.__name__, name): (job, (*base, *case), *args) for name, case in cases.items()}


@cache
def one_process(*overrides):
    return jobs.train((*BASE, *overrides))


def relative_errors(found, expected):
    assert found.keys() == expected.keys()
    return {name: float((found[name] - t).norm() / t.norm()) for name, t in expected.items()}


def assert_follows(found, expected):
    """Adam hides a wrong scale of the gradient from the weights, but not from its moments."""
    assert found.steps == [pytest.approx(step, rel=1e-5) for step in expected.steps]
    assert found.valid == pytest.approx(expected.valid, rel=1e-5)
    errors = relative_errors(found.state, expected.state)
    assert max(errors.values()) < 1e-4, errors


def assert_as_accurate(found, default, exact):
    """In bf16: no further from the fp32 run than the default engine is, give or take chance."""
    assert found.steps == [pytest.approx(step, rel=3e-3) for step in default.steps]
    assert found.valid == pytest.approx(default.valid, rel=1e-3)
    ours, theirs = (relative_errors(run.state, exact.state).values() for run in (found, default))
    assert sum(ours) < 1.5 * sum(theirs)
    assert max(ours) < 3 * max(theirs)


def assert_recovers(recovery):
    (loss, bad_norm, skipped), (bad_loss, norm, also_skipped) = recovery.bad_steps
    assert skipped and math.isfinite(loss) and not math.isfinite(bad_norm)
    assert also_skipped and math.isfinite(norm) and not math.isfinite(bad_loss)
    for state in recovery.around_bad_steps, recovery.rolled_back, recovery.resumed:
        torch.testing.assert_close(state, recovery.plain, rtol=0, atol=0)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    small = *BASE, *BF16, "model.pattern=M-"
    return run(
        2,
        tasks_of(jobs.train, (*BASE, *FP32), ZERO)
        | tasks_of(jobs.train, (*BASE, *BF16), {f"bf16_{name}": ZERO[name] for name in ZERO})
        | tasks_of(jobs.recover, small, ZERO, tmp_path_factory.mktemp("saved"))
        | tasks_of(jobs.dt_bias_after_a_small_update, small, ZERO)
        | tasks_of(jobs.layers_left_gathered, (*BASE, *BF16), {s: ZERO[s] for s in "23"})
        | tasks_of(jobs.replay, (*BASE, *BF16), {name: ZERO[name] for name in REPLAYED})
        | tasks_of(jobs.order_of_gradients, (*BASE, *FP32, "model.pattern=MMM"), {"2": ZERO["2"]}),
    )


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    """Which divide no parameter evenly."""
    cases = {(model, stage): MODELS[model] + ZERO[stage] for model, stage in UNEVEN}
    small = *BASE, *FP32, "model.pattern=M-"
    return run(
        3,
        tasks_of(jobs.train, (*BASE, *FP32), cases)
        | tasks_of(jobs.recover, small, {s: ZERO[s] for s in "23"}, tmp_path_factory.mktemp("s")),
    )


@pytest.mark.parametrize("zero", ZERO)
def test_losses_norms_weights_and_moments_follow_one_process(two_ranks, zero):
    assert_follows(two_ranks["train", zero], one_process(*FP32))


@pytest.mark.parametrize(("model", "stage"), UNEVEN)
@pytest.mark.exhaustive
def test_other_models_follow_one_process_on_uneven_partitions(three_ranks, model, stage):
    assert_follows(three_ranks["train", (model, stage)], one_process(*FP32, *MODELS[model]))


@pytest.mark.parametrize("zero", ZERO)
def test_bf16_is_as_accurate_as_on_the_default_engine(two_ranks, zero):
    assert_as_accurate(two_ranks["train", f"bf16_{zero}"], one_process(*BF16), one_process(*FP32))


@pytest.mark.parametrize("zero", ZERO)
def test_a_skip_a_rollback_and_a_resume_keep_every_bit(two_ranks, zero):
    assert_recovers(two_ranks["recover", zero])


@pytest.mark.parametrize("stage", "23")
@pytest.mark.exhaustive
def test_uneven_partitions_recover_in_fp32(three_ranks, stage):
    assert_recovers(three_ranks["recover", stage])


@pytest.mark.parametrize("zero", ZERO)
def test_in_bf16_a_layer_computes_with_an_update_too_small_for_bf16(two_ranks, zero):
    # Adam's first update is the learning rate itself, and bf16 has steps of 0.03 here.
    moved = (two_ranks["dt_bias_after_a_small_update", zero] + 5).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-4), rtol=0, atol=1e-6)


@pytest.mark.parametrize("zero", REPLAYED)
def test_replayed_passes_give_the_bits_of_eager_ones(two_ranks, zero):
    (replayed, recordings), eager = two_ranks["replay", zero], two_ranks["train", f"bf16_{zero}"]
    assert recordings == 1
    assert (replayed.steps, replayed.valid) == (eager.steps, eager.valid)
    torch.testing.assert_close(replayed.state, eager.state, rtol=0, atol=0)


def test_zero_2_takes_each_buckets_gradients_before_the_next_are_found(two_ranks):
    assert two_ranks["order_of_gradients", "2"] == [2, "2", 1, "1", 0, "0"]


def test_nothing_holds_on_to_the_weights_that_zero_3_has_released(two_ranks):
    assert two_ranks["layers_left_gathered", "2"] == 4
    assert two_ranks["layers_left_gathered", "3"] == 0


@pytest.mark.gpu
def test_on_one_gpu_bf16_is_as_accurate_as_on_the_default_engine():
    tasks = tasks_of(jobs.train, (*BASE, *ON_GPU, *BF16), {"default": (), **ZERO}, "cuda")
    results, exact = run(1, tasks, "nccl"), one_process(*ON_GPU, *FP32)
    for zero in ZERO:
        assert_as_accurate(results["train", zero], results["train", "default"], exact)


@pytest.mark.gpu
def test_on_one_gpu_cuda_graphs_give_the_bits_of_eager_passes():
    base = *BASE, *ON_GPU, *BF16, *ZERO["2"], "model.pattern=MM"
    cases = {on: (f"train.cuda_graphs={on}",) for on in (False, True)}
    eager, replayed = run(1, tasks_of(jobs.train, base, cases, "cuda"), "nccl").values()
    assert (replayed.steps, replayed.valid) == (eager.steps, eager.valid)
    torch.testing.assert_close(replayed.state, eager.state, rtol=0, atol=0)


@pytest.mark.gpu
def test_on_one_gpu_a_skip_a_rollback_and_a_resume_keep_every_bit(tmp_path):
    base = *BASE, *ON_GPU, *BF16, "model.pattern=MM"  # attention would not repeat bit for bit
    for recovery in run(1, tasks_of(jobs.recover, base, ZERO, tmp_path, "cuda"), "nccl").values():
        assert_recovers(recovery)


@pytest.mark.gpu
@pytest.mark.parametrize("zeros", [("1", "2"), ("2_offload", "3")], ids="+".join)
def test_two_nccl_ranks_are_as_accurate_as_on_the_default_engine(zeros):
    """They share one card, where each collective is slow, so the cases are few."""
    model, cases = (*ON_GPU, "model.pattern=M-"), {zero: ZERO[zero] for zero in zeros}
    base = *BASE, *model, *BF16, "train.micro_batch=3"
    results = run(2, tasks_of(jobs.train, base, {"default": (), **cases}, "cuda"), "nccl")
    for zero in zeros:
        exact = one_process(*model, *FP32)
        assert_as_accurate(results["train", zero], results["train", "default"], exact)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", FUSED_ADAMS)
@pytest.mark.parametrize(("ranks", "zeros"), [(1, "123"), (2, "")], ids=["zero", "fsdp"])
def test_a_librarys_adamw_follows_torchs(backend, ranks, zeros):
    jobs.skip_unless_installed(backend)
    # In fp32, where a weight's last bit cannot tip a rounding.
    base = *BASE, *FP32, "model.pattern=--"
    engines = {"default": (), **{zero: ZERO[zero] for zero in zeros}}
    cases = {name: (*engine, f"optim.backend={backend}") for name, engine in engines.items()}
    results = run(ranks, tasks_of(jobs.train, base, {"torch": (), **cases}, "cuda"), "nccl")
    for name in engines:
        assert_follows(results["train", name], results["train", "torch"])
