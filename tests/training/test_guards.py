import json
from functools import partial

import pytest
import torch

from tests.training import faults
from tests.training.runs import (
    assert_same_run,
    assert_same_tensors,
    column,
    rows,
    saved_steps,
    tensors,
    train,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("ranks", "value"), [(1, float("inf")), (2, float("nan"))])
def test_all_ranks_skip_a_step_that_is_not_finite_on_one(run_dir, ranks, value):
    fault = {ranks - 1: partial(faults.poison_gradient, {3}, value)}
    overrides = "checkpoint.every=1", "checkpoint.keep=null"
    assert "Step 3 was skipped" in train(run_dir, *overrides, ranks=ranks, faults=fault)
    assert [row["step"] for row in rows(run_dir) if row["skipped"]] == [3]
    assert rows(run_dir)[2]["grad_norm"] is None
    assert_same_tensors(run_dir / "checkpoints/step_000003", run_dir / "checkpoints/step_000002")
    assert column(run_dir, "loss")[-1] < column(run_dir, "loss")[2]


def test_a_resume_remembers_skipped_steps(tmp_path, run_dir):
    fault = {0: partial(faults.poison_gradient, {3})}
    train(tmp_path / "unbroken", faults=fault)
    train(run_dir, "train.stop_at=5", faults=fault)
    train(run_dir)
    assert_same_run(run_dir, tmp_path / "unbroken")


def test_only_skips_in_a_row_stop_the_run(run_dir):
    fault = {0: partial(faults.poison_gradient, {1, 2, 4, 5, 6})}
    output = train(run_dir, "guard.max_skips=3", faults=fault, expect=2)
    assert "not finite for 3 steps in a row, up to step 6" in output
    assert saved_steps(run_dir) == [2, 4]
    assert all(tensor.isfinite().all() for tensor in tensors(run_dir).values())


def test_weights_that_overflow_are_not_saved(halfway):
    overrides = "optim.lr=1e40", "run.allow_changes=[optim]", "checkpoint.every=1"
    assert "Step 5 was not saved" in train(halfway, *overrides, expect=2)
    assert saved_steps(halfway) == [2, 4]


SPIKY = "train.steps=20", "guard.spike_factor=1.5", "guard.rollback_steps=3"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_spike_rolls_back_past_its_cause_and_skips_those_batches(run_dir, ranks):
    # Step 14 is saved with the bad update in it, and step 15 shows the spike.
    fault = dict.fromkeys(range(ranks), partial(faults.wreck_weights, {14}))
    output = train(run_dir, *SPIKY, ranks=ranks, faults=fault)
    assert "at step 15. Rolled back to step 12" in output
    assert column(run_dir, "step") == list(range(1, 21))
    assert column(run_dir, "samples") == [4 * n for n in (*range(1, 13), *range(16, 24))]
    assert column(run_dir, "rollbacks") == [0] * 12 + [1] * 8
    assert max(column(run_dir, "loss")[12:]) < column(run_dir, "loss")[0]
    lines = (run_dir / "metrics.abandoned.jsonl").read_text().splitlines()
    abandoned = [json.loads(line) for line in lines]
    assert [row["step"] for row in abandoned] == [13, 14, 15]
    assert abandoned[-1]["loss"] > 1.5 * abandoned[0]["loss"]
    wrecked = tensors(run_dir / "checkpoints/set_aside/step_000014.rolled_back")
    assert torch.all(wrecked["norm_f.weight"] < 0)
    assert torch.all(tensors(run_dir)["norm_f.weight"] > 0)


def test_rollbacks_are_bounded_and_can_reach_the_start(run_dir):
    fault = {0: partial(faults.wreck_weights, {11, 23})}
    output = train(
        run_dir, *SPIKY, "checkpoint.every=99", "guard.max_rollbacks=1", faults=fault, expect=2
    )
    assert output.count("Rolled back to step 0") == 1
    assert "The run has diverged" in output
    assert f"at step {rows(run_dir)[-1]['step']}, after 1 rollbacks" in output
