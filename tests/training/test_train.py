import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy

from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import flops_per_token
from tests.data.helpers import write_with_megatron
from tests.training.runs import (
    CPU_ENV,
    ROOT,
    SMALL,
    column,
    rows,
    saved_steps,
    tensors,
    train,
    wait_until,
)

pytestmark = pytest.mark.slow


def mean_loss(model, tokens):
    return cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def test_the_run_is_a_textbook_loop_with_the_papers_recipe(unbroken):
    config = load_config(SMALL)
    data = TrainingData(config.data, seed=0, vocab_size=config.model.vocab_size)
    model = LanguageModel(config.model)
    model.load_stored({part.name: part.initial(0) for part in model.param_specs})
    exempt = {part.parameter for part in model.param_specs if part.role == "recurrence"}
    assert {"A_log", "D", "dt_bias"} <= {name.rpartition(".")[2] for name in exempt}
    groups = [
        {"params": [parameter], "weight_decay": 0 if name in exempt else 0.1}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    assert column(unbroken, "step") == list(range(1, 9))
    for step, row in enumerate(rows(unbroken)):
        loss = mean_loss(model, data.read(range(4 * step, 4 * step + 4)).tokens)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        lr = 1e-5 + (6e-3 - 1e-5) * (1 + math.cos(math.pi * step / 7)) / 2
        expected = pytest.approx((loss.item(), norm.item(), lr), rel=1e-4)
        assert (row["loss"], row["grad_norm"], row["lr"]) == expected
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    [(name, source)] = data.validation.items()
    expected = mean_loss(model, source.read(range(6)).tokens).item()
    assert row[f"valid_loss/{name}"] == pytest.approx(expected, rel=1e-4)


def test_accumulation_changes_nothing_and_every_0_saves_nothing(unbroken, run_dir):
    train(run_dir, "train.micro_batch=1", "checkpoint.every=0")
    for key in ("loss", "grad_norm"):
        assert column(run_dir, key) == pytest.approx(column(unbroken, key), rel=1e-4)
    assert {path.name for path in run_dir.glob("[!.]*")} == {
        "config.yaml",
        "data_order.json",
        "metrics.jsonl",
        "run.json",
    }


def test_config_yaml_holds_the_settings_as_they_were_resolved(unbroken):
    saved = yaml.safe_load((unbroken / "config.yaml").read_text())["train"]
    assert (saved["precision"], saved["micro_batch"], saved["steps"]) == ("fp32", 4, 8)


def test_progress_validation_by_source_and_a_trace(tmp_path, run_dir):
    for name, token in (("seen", 7), ("unseen", 9)):
        write_with_megatron(tmp_path / name, [[token] * 200])
    write_with_megatron(tmp_path / "learnt", [[7] * 201])
    output = train(
        run_dir,
        f"data.train=[{tmp_path}/learnt]",
        f"data.valid=[{tmp_path}/seen,{tmp_path}/unseen]",
        "train.valid_every=5",
        "run.peak_tflops=0.01",
        "run.profile_steps=[3]",
    )
    assert [row["step"] for row in rows(run_dir) if "valid_loss/seen" in row] == [5, 8]
    last = rows(run_dir)[-1]
    assert last["valid_loss/seen"] < last["valid_loss/unseen"]
    flops = flops_per_token(load_config(SMALL).model, 32)
    assert last["mfu"] == pytest.approx(last["tokens_per_s"] * flops / 1e10)
    [line] = [line for line in output.splitlines() if line.startswith("step 8/8")]
    assert f"loss {last['loss']:.4f}" in line
    assert all(word in line for word in ("tokens/s", "MFU", "%", "0:00:00 left"))
    [trace] = (run_dir / "traces").iterdir()
    assert trace.name == "step_000003.json"
    assert any("adamw" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def test_checkpoints_come_by_time_and_as_milestones(run_dir):
    train(
        run_dir, "checkpoint.every=99", "checkpoint.every_minutes=1e-9", "checkpoint.keep_every=3"
    )
    assert saved_steps(run_dir) == [3, 6, 7, 8]


def test_init_from_takes_the_architecture_and_weights_and_is_then_not_needed(halfway, tmp_path):
    new, weights = tmp_path / "new", tensors(halfway)
    overrides = f"train.init_from={halfway}", "optim.lr=0"
    train(new, *overrides, "train.stop_at=1", base=SMALL[1:])
    shutil.rmtree(halfway)
    train(new, *overrides, "train.stop_at=2", base=SMALL[1:])
    assert column(new, "samples") == [4, 8]
    assert tensors(new).keys() == weights.keys()
    assert all(torch.equal(t, weights[name]) for name, t in tensors(new).items() if "/" not in name)


def test_init_from_is_not_ignored_by_a_run_that_began_without_it(unbroken, halfway):
    assert "train.init_from was None" in train(halfway, f"train.init_from={unbroken}", expect=2)


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "stats.jsonl", "data_order.json"])
def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert "would be overwritten" in train(tmp_path, expect=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_no_new_run_starts_inside_a_checkpoint(halfway):
    assert "To resume, name the folder" in train(halfway / "checkpoints/step_000004", expect=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bad_data_gets_one_message_and_no_traceback(tmp_path, run_dir, ranks):
    write_with_megatron(tmp_path / "wide", [[5] * 99 + [9999] + [5] * 99])
    for prefix, message in (("absent", "absent.idx does not exist"), ("wide", "9999")):
        output = train(run_dir, f"data.train=[{tmp_path / prefix}]", ranks=ranks, expect=2)
        assert message in output
        assert output.count("error:") == 1
        assert "Traceback" not in output
    assert not rows(run_dir)


def test_wandb_gets_every_row_offline_under_one_id(run_dir):
    pytest.importorskip("wandb")
    overrides = "run.wandb.project=test", "run.wandb.offline=true"
    env = CPU_ENV | {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": run_dir / "cache"}
    train(run_dir, *overrides, "train.stop_at=4", env=env)
    train(run_dir, *overrides, env=env)
    logs = list(run_dir.glob("wandb/offline-run-*/run-*.wandb"))
    assert {log.name for log in logs} == {
        f"run-{json.loads((run_dir / 'run.json').read_text())['id']}.wandb"
    }
    recorded = b"".join(log.read_bytes() for log in logs)
    assert all(repr(loss).encode() in recorded for loss in column(run_dir, "loss"))


@pytest.mark.parametrize(
    ("steps", "loss"), [(50, 2.6), pytest.param(300, 2.3, marks=pytest.mark.exhaustive)]
)
def test_train_py_needs_no_arguments_and_its_loss_falls(tmp_path, steps, loss):
    run_dir = tmp_path / "runs/tiny"
    command = [sys.executable, ROOT / "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | CPU_ENV) as process:
        wait_until(lambda: len(rows(run_dir)) >= steps or process.poll() is not None)
        if steps < 300:
            process.terminate()
    assert process.returncode == (75 if steps < 300 else 0)
    losses = column(run_dir, "loss")
    assert losses[0] > 5
    assert sum(losses[steps - 10 : steps]) / 10 < loss
