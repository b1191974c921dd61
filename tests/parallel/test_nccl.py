"""Each axis on NCCL ranks that share one card, in bf16 on the Triton kernels.

This shows that the layouts are right and do not deadlock. It says nothing of speed.
"""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from statistics import fmean

import pytest
import torch

from mamba2_megatron.config.model import ModelConfig
from tests.parallel.delays import train_with_delays
from tests.parallel.jobs import Run, assert_as_accurate, assert_same_bits, errors, train
from tests.ranks import Ranks

# The real head and state sizes, which the kernels' own tests compile too.
MODEL = ModelConfig("M*-M", d_model=128, attn_heads=4, attn_kv_heads=2, attn_conv=4, mlp_width=256)
RUN = Run(MODEL, seq_len=320, global_batch=4, micro_batch=1, precision="bf16")

LAYOUTS = [
    "tp=2 cp=2 pp=2",
    "dp=2",
    "tp=2",
    "tp=2 sp=1",
    "tp=2 sp=1 tp_chunks=4 wide=128",
    "cp=2",
    "pp=2",
    "pp=2 interleave=2 cp=2 keep_gathered=0 recompute=full",
    "dp=4 shard_within=2",
]


@pytest.fixture(scope="module")
def exact():
    return train(replace(RUN, precision="fp32"))


@pytest.fixture(scope="module")
def on_nccl(tmp_path_factory):
    """The first job has eight processes compile into one empty Triton cache."""
    env = {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    env["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic mode asks for
    with Ranks("nccl", env=env) as ranks:
        ranks.start(8)
        deadlocked = []

        @cache
        def results(job, layout, pattern=MODEL.pattern):
            if deadlocked:  # or each later test could wait as long
                pytest.fail(f"not run, as an earlier job did not finish: {deadlocked[0]}")
            run = replace(RUN, device="cuda", model=replace(MODEL, pattern=pattern)).on(layout)
            try:
                return ranks.run(run.world_size, job, run)
            except AssertionError as error:
                if "did not finish" in str(error).splitlines()[0]:
                    deadlocked.append(layout)
                raise

        yield results


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_on_nccl_is_as_accurate_as_one_process(on_nccl, exact, layout):
    assert_as_accurate(MODEL, on_nccl(train, layout), on_nccl(train, "dp=1")[0], exact)


def train_deep(run):
    """With several layers to a bucket, and an LM head of its own."""
    return train(replace(run, model=replace(run.model, tie_embeddings=False), steps=3))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dp=2", "dp=4 shard_within=2", "dp=2 keep_gathered=0"])
def test_buckets_on_nccl_are_as_accurate_as_one_process(on_nccl, layout):
    deep = replace(MODEL, pattern="M-" * 6, tie_embeddings=False)
    found, (alone,) = (on_nccl(train_deep, each, deep.pattern) for each in (layout, "dp=1"))
    assert_as_accurate(deep, found, alone, train_deep(replace(RUN, model=deep, precision="fp32")))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[-2]])
def test_the_same_on_gloo(ranks, exact, layout):
    run = RUN.on(layout)
    assert_as_accurate(MODEL, ranks.run(run.world_size, train, run), train(RUN), exact)


def fp8_runs(on_ranks, seq_len):
    """On a mixed layout, in one process, and in fp32.

    One head can dominate a per-head gradient, whose error in one batch is then mostly chance.
    """
    sizes = f"steps=6 micro_batch=2 seq_len={seq_len}"
    layouts = "tp=2 sp=1 cp=2 keep_gathered=0 recompute=full", "dp=1"
    mixed, (alone,) = (on_ranks(train, f"{layout} {sizes} precision=fp8") for layout in layouts)
    return mixed, alone, train(RUN.on(f"{sizes} precision=fp32"))


def assert_as_accurate_in_fp8(mixed, alone, exact):
    """Three times FP8's own error could hide a gradient of half the size, hence `at_most`."""
    assert_as_accurate(MODEL, mixed, alone, exact, every_step=True, at_most=0.4)


@pytest.mark.gpu
def test_fp8_on_a_mixed_layout(on_nccl):
    assert_as_accurate_in_fp8(*fp8_runs(on_nccl, RUN.seq_len))


@pytest.fixture(scope="module")
def fp8_on_gloo(ranks):
    def on_gloo(job, layout):
        run = RUN.on(layout)
        return ranks.run(run.world_size, job, run)

    return fp8_runs(on_gloo, seq_len=64)


@pytest.mark.slow
def test_fp8_on_gloo(fp8_on_gloo):
    assert_as_accurate_in_fp8(*fp8_on_gloo)


@pytest.mark.slow
def test_in_fp8_a_per_head_gradient_of_the_wrong_scale_is_noticed(fp8_on_gloo):
    mixed, alone, exact = fp8_on_gloo
    for layer, parameter, factor in product((0, 3), ("A_log", "dt_bias", "D"), (0.5, 2)):
        name = f"layers.{layer}.mixer.{parameter}"

        def scaled(gradients, name=name, factor=factor):
            return gradients | {name: (gradients[name][0], factor * gradients[name][1])}

        key = "gradients by step"
        faulty = [report | {key: list(map(scaled, report[key]))} for report in mixed]
        with pytest.raises(AssertionError, match=f"gradients of {name}"):
            assert_as_accurate_in_fp8(faulty, alone, exact)


@pytest.mark.slow
def test_in_fp8_a_shared_group_adds_no_noise_to_what_the_norm_cancels(fp8_on_gloo):
    """B and C scale every head at once. Dividing after `out_proj` would give about 1.2."""
    mixed, alone, exact = fp8_on_gloo
    ours, theirs = (errors(MODEL, some, exact, every_step=True) for some in (mixed, [alone]))
    keys = [key for key in ours if key.startswith("gradients") and key.endswith((".B", ".C"))]
    assert fmean(ours[key] / theirs[key] for key in keys) < 1.12


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def eager_and_replayed(run):
    with deterministic():
        return [train(run, cuda_graphs=on) for on in (False, True)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("dp=1 steps=3", "MM-"),
        ("dp=1 steps=3 packed=0", "M*-"),
        ("dp=1 steps=3", "M*-"),
        ("dp=1 steps=3 precision=fp8", "MM-"),
        ("dp=2 steps=3 recompute=selective", "MM-"),
        ("dp=2 steps=3 micro_batch=2 recompute=full", "*M*"),
        ("tp=2 steps=3 packed=0", "M*-"),
        ("cp=2 steps=3 packed=0", "M*-"),
        ("cp=4 steps=3 recompute=selective", "MM-"),
        ("tp=2 sp=1 cp=2 steps=3 recompute=full", "M*-"),
        ("tp=2 sp=1 steps=3 recompute=full", "MM-"),
        ("tp=2 sp=1 dp=2 steps=3 precision=fp8", "MM-"),
        ("dp=2 steps=3 keep_gathered=0", "MM*-"),
        ("dp=2 steps=3 keep_gathered=0 precision=fp8 recompute=selective", "MM-"),
        ("pp=2 steps=3", "M*-M"),
        ("pp=4 steps=3 precision=fp8", "MM-M"),
        ("pp=2 interleave=2 tp=2 sp=1 steps=3", "MM-M"),
        ("pp=2 interleave=2 cp=2 steps=3 keep_gathered=0 recompute=full", "MM*MM"),
    ],
)
def test_replayed_graphs_give_the_same_bits(on_nccl, layout, pattern):
    for eager, replayed in on_nccl(eager_and_replayed, layout, pattern):
        assert_same_bits(eager, replayed)


def eager_and_replayed_with_delays(run):
    with deterministic():
        return train(run, cuda_graphs=False), train_with_delays(run)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        "tp=2 sp=1",
        "tp=2 sp=1 dp=2 keep_gathered=0 precision=fp8",
        "tp=2 sp=1 pp=2 recompute=full",
        "tp=2",
    ],
)
def test_delayed_chunks_change_no_bit_of_a_replay(on_nccl, layout):
    layout += " tp_chunks=4 wide=128 steps=2"
    for eager, replayed in on_nccl(eager_and_replayed_with_delays, layout, "MM*-"):
        assert_same_bits(eager, replayed)


def replayed_without_waits(run):
    with deterministic():
        return train(run), train_with_delays(run, "no wait")


@pytest.mark.gpu
def test_the_delays_reveal_a_missing_wait(on_nccl):
    """A buffer freed early shows only if the allocator reuses it, so test_overlap.py has that."""
    for sound, faulty in on_nccl(replayed_without_waits, "tp=2 sp=1 tp_chunks=4 steps=2", "MM*-"):
        assert all(map(math.isfinite, sound["norm"]))
        assert all(map(math.isnan, faulty["norm"]))


def step_with_waits_forbidden(run):
    step = run.build()
    for _ in range(2):  # recording waits once
        step.forward_backward(*run.share(0, step.mesh))
    torch.cuda.set_sync_debug_mode("error")
    step.forward_backward(*run.share(1, step.mesh))
    norm = step.gradient_norm()
    torch.cuda.set_sync_debug_mode("default")
    return norm.item()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dp=1", "cp=2", "pp=2"])
def test_a_step_never_waits_for_the_gpu(on_nccl, layout):
    assert min(on_nccl(step_with_waits_forbidden, layout)) > 0
