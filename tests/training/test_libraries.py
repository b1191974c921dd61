"""Whole runs that ask for DeepSpeed, Apex or Transformer Engine."""

import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from mamba2_megatron import load_model
from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import check_changes
from tests.training import faults
from tests.training.runs import SMALL, assert_same_run, column, rows, tensors, train, untimed

DEEPSPEED = "parallel.engine=deepspeed"
ZERO_3 = DEEPSPEED, "parallel.zero_stage=3"


@pytest.fixture(scope="module")
def under_zero_3(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("zero")
    output = train(run_dir, *ZERO_3, "checkpoint.keep=null", ranks=2)
    assert "under DeepSpeed's ZeRO 3" in output
    assert "warning" not in output.lower()
    return run_dir


def assert_follows(run_dir, expected):
    for row, theirs in zip(rows(run_dir), rows(expected), strict=True):
        assert untimed(row) == pytest.approx(untimed(theirs), rel=1e-4)
    torch.testing.assert_close(tensors(run_dir), tensors(expected), rtol=1e-3, atol=1e-4)


def cut_after_step_4(source, run_dir):
    shutil.copytree(source, run_dir, ignore=shutil.ignore_patterns("step_000006", "step_000008"))


@pytest.mark.slow
def test_a_deepspeed_run_has_the_default_engines_rows_and_checkpoints(under_zero_3, unbroken):
    assert_follows(under_zero_3, unbroken)


@pytest.mark.slow
def test_a_deepspeed_run_resumes_with_the_same_bits(under_zero_3, run_dir):
    cut_after_step_4(under_zero_3, run_dir)
    train(run_dir, *ZERO_3, ranks=2)
    assert_same_run(run_dir, under_zero_3)


@pytest.mark.slow
def test_a_run_moves_between_engines_and_rank_counts(under_zero_3, unbroken, run_dir):
    cut_after_step_4(under_zero_3, run_dir)
    train(run_dir, "parallel.tp=2", "train.stop_at=6", ranks=2)
    assert "Resuming" in train(run_dir, DEEPSPEED, "parallel.offload_optimizer=true")
    assert_follows(run_dir, unbroken)


@pytest.mark.slow
def test_a_deepspeed_run_exports(under_zero_3, tmp_path):
    assert main(["export", str(under_zero_3), str(tmp_path / "out")]) == 0
    tokens = torch.arange(20)[None]
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(logits, load_model(under_zero_3)(tokens), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_under_deepspeed_the_guards_skip_and_roll_back(run_dir):
    guards = "train.steps=16", "guard.spike_factor=1.5", "guard.rollback_steps=3"
    fault = {0: partial(faults.scale_zero_losses, {2: float("nan"), 15: 10})}
    output = train(run_dir, DEEPSPEED, *guards, faults=fault)
    assert "Step 2 was skipped" in output
    assert "at step 15. Rolled back to step 12" in output
    assert column(run_dir, "samples") == [4 * n for n in (*range(1, 13), *range(16, 20))]
    assert open_checkpoint(run_dir).manifest.state["updates"] == 15


@pytest.mark.parametrize(
    ("setting", "package", "advice"),
    [
        (DEEPSPEED, "deepspeed", "pip install 'deepspeed"),
        ("optim.backend=apex", "apex", "The `apex` on PyPI is another project"),
        ("optim.backend=transformer_engine", "transformer_engine", "'transformer_engine[pytorch]'"),
    ],
)
def test_a_missing_library_is_one_message_on_how_to_install_it(run_dir, setting, package, advice):
    absent = dict.fromkeys([0, 1], partial(faults.uninstall, package))
    output = train(run_dir, setting, ranks=2, faults=absent, expect=2)
    assert output.count(advice) == 1
    assert "Traceback" not in output
    assert not run_dir.exists()


@pytest.mark.parametrize(
    "setting", ["tp=2", "cp=2", "pp=2", "sp=true", "shard_within=2", "keep_gathered=false"]
)
def test_deepspeed_refuses_each_axis_by_name(setting):
    message = f"deepspeed does not support parallel.{setting}. .* set parallel.engine=torch"
    with pytest.raises(UserError, match=message):
        load_config([DEEPSPEED, f"parallel.{setting}"]).for_ranks(4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["parallel.zero_stage=2"], "torch does not support parallel.zero_stage=2"),
        (["parallel.offload_optimizer=true"], "set parallel.engine=deepspeed"),
        ([DEEPSPEED, "parallel.zero_stage=0"], "must be 1, 2 or 3"),
        ([DEEPSPEED, "train.precision=fp8"], "fp8 needs parallel.engine=torch"),
        ([DEEPSPEED, "train.global_batch=6"], "No other layout works"),
        ([DEEPSPEED, "parallel.offload_optimizer=true", "optim.backend=apex"], "only on a GPU"),
        (["optim.backend=te"], "one of torch, apex, transformer_engine"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides).for_ranks(4)


def test_another_backend_is_the_same_run(unbroken):
    saved = open_checkpoint(unbroken).manifest
    check_changes(saved, load_config([*SMALL, "optim.backend=apex"]), saved.data)
    with pytest.raises(UserError, match=r"optim\.eps was"):
        check_changes(saved, load_config([*SMALL, "optim.eps=1e-6"]), saved.data)
