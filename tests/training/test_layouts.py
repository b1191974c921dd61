"""The trainer and its checkpoints, across parallel layouts."""

import os
import shutil
import subprocess
from functools import partial

import pytest
import torch

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.rank_group import ALONE
from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.training import CheckpointConfig
from tests.training import faults
from tests.training.runs import (
    CPU_ENV,
    PATIENCE,
    SMALL,
    assert_same_run,
    assert_same_tensors,
    rows,
    tensors,
    torchrun,
    train,
    untimed,
)

pytestmark = pytest.mark.slow

HYBRID = "model=tiny_hybrid", *SMALL[1:], "data.reset_at_documents=true", "train.global_batch=12"
TP2_PP2 = "parallel.tp=2", "parallel.pp=2"


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one")
    train(run_dir, "train.steps=20", "checkpoint.keep=null", base=HYBRID)
    return run_dir


def assert_follows(run_dir, expected):
    for row in rows(run_dir):
        theirs = rows(expected)[row["step"] - 1]
        assert untimed(row) == pytest.approx(untimed(theirs), rel=2e-4)


@pytest.mark.exhaustive
def test_20_steps_on_a_mixed_layout_under_torchrun_follow_one_process(one_process, run_dir):
    overrides = *HYBRID, *TP2_PP2, "parallel.sp=true", "parallel.cp=2", "train.steps=20"
    command = [*torchrun(8), *overrides, "train.micro_batch=6", f"run.dir={run_dir}"]
    subprocess.run(command, env=os.environ | CPU_ENV, check=True, timeout=2 * PATIENCE)
    assert len(rows(run_dir)) == 20
    assert_follows(run_dir, one_process)


@pytest.fixture(scope="module")
def saved_at_tp2_pp2(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("tp2_pp2")
    train(run_dir, *TP2_PP2, "train.steps=20", "train.stop_at=4", ranks=4, base=HYBRID)
    return run_dir


def test_each_layer_is_saved_in_its_place(saved_at_tp2_pp2, one_process):
    expected = tensors(one_process / "checkpoints/step_000004")
    found = tensors(saved_at_tp2_pp2)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, []),
        (4, ["parallel.tp=4"]),
        (6, ["parallel.tp=2"]),  # three uneven data shards of each tensor-parallel one
        (4, ["parallel.shard_within=2"]),
    ],
)
def test_another_layout_gets_the_same_weights_moments_and_next_batch(
    saved_at_tp2_pp2, one_process, tmp_path, ranks, layout
):
    def resume(name, *overrides, **options):
        run_dir = shutil.copytree(saved_at_tp2_pp2, tmp_path / name)
        train(run_dir, *layout, "train.steps=20", *overrides, ranks=ranks, base=HYBRID, **options)
        return run_dir

    # A skipped step changes nothing, so its checkpoint is whatever the ranks loaded.
    skip = {0: partial(faults.poison_gradient, {1})}
    assert_same_tensors(resume("loaded", "train.stop_at=5", faults=skip), saved_at_tp2_pp2)
    assert_follows(resume("trained", "train.stop_at=7"), one_process)


def test_the_same_layout_resumes_with_the_same_bits(saved_at_tp2_pp2, tmp_path):
    resumed = shutil.copytree(saved_at_tp2_pp2, tmp_path / "resumed")
    for run_dir in (resumed, tmp_path / "unbroken"):
        train(run_dir, *TP2_PP2, "train.steps=20", "train.stop_at=7", ranks=4, base=HYBRID)
    assert_same_run(resumed, tmp_path / "unbroken")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_small_update_to_dt_bias_survives_bf16_and_a_checkpoint(unbroken, tmp_path, ranks):
    name = "layers.0.mixer.dt_bias"
    source = open_checkpoint(unbroken)
    weights = {key: source.read(key) for key in source.weights.shapes}
    weights[name].fill_(-5)
    pieces = {"model": [(key, Piece.of(tensor)) for key, tensor in weights.items()]}
    writer = CheckpointWriter(CheckpointFolder(tmp_path), CheckpointConfig(), ALONE, pieces, {})
    writer.save(source.manifest, pieces)
    writer.wait()

    # Adam's first update is the learning rate itself, and bf16 has steps of 0.03 here.
    overrides = "train.precision=bf16", "optim.lr=1e-4", "optim.eps=1e-20", "train.stop_at=1"
    train(tmp_path / "run", *overrides, f"train.init_from={tmp_path}", ranks=ranks)
    moved = (tensors(tmp_path / "run")[name] + 5).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-4), rtol=0, atol=1e-6)
