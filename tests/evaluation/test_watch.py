"""`m2m eval --watch`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.holding import readers_kept_out
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.evaluation import backlog, watch
from mamba2_megatron.plotting.comparison import compare
from mamba2_megatron.plotting.figure import draw
from mamba2_megatron.plotting.history import read_histories
from mamba2_megatron.training.scores import read_scores
from tests.data.helpers import write_with_megatron
from tests.evaluation.test_eval import write_tasks
from tests.training.runs import PATIENCE, rows, saved_steps, train, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished")
    train(run_dir, "checkpoint.keep=4", "run.tensorboard=true")
    return run_dir


@pytest.fixture
def run_dir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def scored(run_dir):
    return rows(run_dir, "scores.jsonl")


def step_as_loss(checkpoint):
    return {"data": {"x": {"loss": checkpoint.manifest.step}}, "tasks": {}}


def test_the_scores_are_those_of_m2m_eval_and_join_the_curves(run_dir, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for step in 2, 4:
        shutil.rmtree(CheckpointFolder(run_dir).of_step(step))
    write_with_megatron(tmp_path / "held", [np.arange(200) % 50])
    options = ["--data", str(tmp_path / "held"), "--include-path", str(write_tasks(tmp_path))]
    options += ["--tasks", "choice"]
    for _ in range(2):  # the second finds nothing to do
        assert main(["eval", str(run_dir), "--watch", *options]) == 0
    assert [row["step"] for row in scored(run_dir)] == [6, 8]

    output, source = tmp_path / "alone.json", CheckpointFolder(run_dir).of_step(6)
    assert main(["eval", str(source), *options, "--output", str(output)]) == 0
    alone, (first, last) = json.loads(output.read_text()), scored(run_dir)
    assert first["eval_loss/held"] == alone["data"][options[1]]["loss"] != last["eval_loss/held"]
    assert first["acc/choice"] == alone["tasks"]["choice"]["acc,none"]

    comparison = compare(read_histories([run_dir]), "held (eval)")
    losses, tasks = draw(comparison, ["loss", "scores"]).axes
    assert list(losses.lines[1].get_ydata()) == [row["eval_loss/held"] for row in (first, last)]
    assert tasks.lines[0].get_xydata()[0].tolist() == [6 * 128, first["acc/choice"]]
    events = EventAccumulator(str(run_dir / "tensorboard/eval")).Reload().Scalars("eval_loss/held")
    assert [event.step for event in events] == [6, 8]


def test_retention_spares_checkpoints_that_appear_while_another_is_scored(run_dir, tmp_path):
    folder, may_finish = CheckpointFolder(run_dir), Event()
    later = {step: folder.of_step(step).rename(tmp_path / str(step)) for step in (4, 6, 8)}
    held = []

    def slowly(checkpoint):
        held.append(checkpoint.manifest.step)
        assert may_finish.wait(PATIENCE)
        return step_as_loss(checkpoint)

    def is_held(step):
        with readers_kept_out(folder.of_step(step)) as unread:
            return not unread

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch.watch, run_dir, slowly, {})
        try:
            wait_until(lambda: held or watching.done())
            for step, path in later.items():
                path.rename(folder.of_step(step))
            wait_until(lambda: is_held(8))
            folder.prune(CheckpointConfig(keep=1))
            assert saved_steps(run_dir) == [2, 4, 6, 8]
        finally:
            may_finish.set()
        watching.result()
    assert [row["eval_loss/x"] for row in scored(run_dir)] == [2, 4, 6, 8]
    folder.prune(CheckpointConfig(keep=1))
    assert saved_steps(run_dir) == [8]


def test_a_watcher_that_falls_behind_lets_checkpoints_go(run_dir, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MOST_HELD", 2)
    monkeypatch.setattr(watch.logger.parent, "propagate", True)

    def while_retention_runs(checkpoint):
        CheckpointFolder(run_dir).prune(CheckpointConfig(keep=1))
        return step_as_loss(checkpoint)

    watch.watch(run_dir, while_retention_runs, {})
    assert [row["step"] for row in scored(run_dir)] == [2, 4, 8]
    assert "Step 6 was removed or rolled back before it could be scored" in caplog.text


def test_a_checkpoint_that_had_to_wait_for_a_place_is_held_in_its_turn(run_dir, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_HELD", 2)

    def with_retention_from_step_4(checkpoint):
        if checkpoint.manifest.step >= 4:
            CheckpointFolder(run_dir).prune(CheckpointConfig(keep=1))
        return step_as_loss(checkpoint)

    watch.watch(run_dir, with_retention_from_step_4, {})
    assert [row["step"] for row in scored(run_dir)] == [2, 4, 6, 8]


def test_a_damaged_checkpoint_is_passed_over_and_undone_scores_are_not_drawn(run_dir):
    weights = CheckpointFolder(run_dir).of_step(4) / "model-00000.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    watch.watch(run_dir, step_as_loss, {})
    assert [row["step"] for row in scored(run_dir)] == [2, 6, 8]
    assert read_scores(run_dir, {2: 0, 6: 1}) == {"eval_loss/x": {2: 2}}


def test_mistakes_are_refused_at_once(run_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(watch, "START_PATIENCE_SECONDS", 0)
    write_with_megatron(tmp_path / "held", [np.arange(200) % 50])
    for arguments, said in (
        ([run_dir, "--data", "missing"], "missing"),
        ([run_dir, "--data", tmp_path / "held", "--output", "x.json"], "Leave out --output"),
        ([run_dir / "checkpoints/step_000002", "--data", tmp_path / "held"], "is no run folder"),
        ([tmp_path / "queued", "--data", tmp_path / "held"], "No run has started in"),
    ):
        assert main(["eval", "--watch", *map(str, arguments)]) == 2
        assert said in capsys.readouterr().err
