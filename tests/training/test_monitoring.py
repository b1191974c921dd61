"""Real runs: what they record, and planted faults found as docs/monitoring.md says."""

import json
import re
import shlex
import shutil
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest

from mamba2_megatron.cli.main import main
from mamba2_megatron.model.layers.mamba2 import Mamba2
from mamba2_megatron.plotting.comparison import compare
from mamba2_megatron.plotting.figure import draw
from mamba2_megatron.plotting.history import read_histories
from mamba2_megatron.training.tensorboard_log import TensorBoardLog
from tests.data.helpers import load, write_with_megatron
from tests.docs.pages import ROOT
from tests.training import faults
from tests.training.runs import assert_same_run, column, rows, train, wait_until

pytestmark = pytest.mark.slow

PAGE = " ".join((ROOT / "docs/monitoring.md").read_text().split())


def quoted(words):
    """Words that the page tells its reader to look for."""
    assert words in PAGE
    return words.strip("`")


def stats(run_dir):
    return rows(run_dir, "stats.jsonl")


def inspect_as_told(log, capsys):
    command = log.partition(quoted("`To see its batch:`"))[2].splitlines()[1]
    program, *arguments = shlex.split(command)
    capsys.readouterr()
    assert program == "m2m" and main([*arguments, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_batch_of_junk_is_found(tmp_path, capsys):
    prefix, run_dir = tmp_path / "text", tmp_path / "my run"
    tokens = np.arange(20_000) % 7
    write_with_megatron(prefix, [tokens])
    mixture = load([str(prefix)], seq_len=32).mixture
    planted = {}
    for _, sample in mixture.locate(range(4 * 33, 4 * 34)):
        inside = slice(32 * sample + 1, 32 * sample + 32)
        tokens[inside] = planted[sample] = np.random.default_rng(sample).integers(100, 200, 31)
    write_with_megatron(prefix, [tokens])

    settings = "train.steps=36", "run.stats_every=10", "checkpoint.every=0"
    log = train(run_dir, f"data.train=[{prefix}]", *settings)
    assert log.count("To see its batch") == 1
    assert quoted("`No layer's weights or output`") in log
    found = {sample["sample"]: sample["tokens"][1:-1] for sample in inspect_as_told(log, capsys)}
    assert found == {sample: junk.tolist() for sample, junk in planted.items()}
    assert [row["step"] for row in stats(run_dir)] == [10, 20, 30, 34]


def test_a_rate_that_is_too_high_is_found(tmp_path):
    def is_too_high(rate):
        run_dir = tmp_path / str(rate)
        train(run_dir, f"optim.lr={rate}", "train.steps=30", "run.stats_every=2")
        first, *_, last = stats(run_dir)
        growth = [last[key] / first[key] for key in first if key.startswith("weight_norm/")]
        return statistics.median(growth) > 3, statistics.mean(column(run_dir, "loss")[-5:])

    quoted("`weight_norm` has more than tripled in most layers")
    (sound, sound_loss), (high, high_loss) = is_too_high(0.006), is_too_high(1.0)
    assert high and not sound and high_loss > sound_loss


def slow_down_the_layers():
    forward = Mamba2.forward
    Mamba2.forward = lambda *arguments: time.sleep(0.1) or forward(*arguments)


def test_a_slow_rank_is_named_though_the_others_wait_for_it_in_every_layer(run_dir):
    settings = "parallel.tp=2", "train.steps=13", "train.micro_batch=4", "checkpoint.every=0"
    log = train(run_dir, *settings, ranks=2, faults={1: slow_down_the_layers})
    pattern = rf"Rank (\d+) on (\w+) {quoted('`has been the slowest`')}"
    assert re.findall(pattern, log) == [("1", "node1")]
    lag = statistics.median(column(run_dir, "slowest_rank_lag_s"))
    assert lag > 0.1 > statistics.median(column(run_dir, "data_wait_s"))


def test_sources_and_statistics_are_those_of_one_process_and_change_nothing(tmp_path):
    for name, period in ("a", 5), ("b", 50):
        write_with_megatron(tmp_path / name, [np.arange(2000) % period])
    mix = f"data.train=[3,{tmp_path / 'a'},1,{tmp_path / 'b'}]", "train.global_batch=12"
    train(tmp_path / "plain", *mix, "run.stats_every=0")
    train(tmp_path / "one", *mix, "run.stats_every=4")
    train(tmp_path / "three", *mix, "run.stats_every=4", ranks=3)
    assert_same_run(tmp_path / "one", tmp_path / "plain")
    assert not (tmp_path / "plain/stats.jsonl").exists()
    assert stats(tmp_path / "three") == [
        pytest.approx(r, rel=1e-3) for r in stats(tmp_path / "one")
    ]
    for row in rows(tmp_path / "three"):
        assert row["loss"] == pytest.approx(0.75 * row["train_loss/a"] + 0.25 * row["train_loss/b"])
        assert row["train_loss/a"] < row["train_loss/b"] or row["step"] < 4


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A phase after step 6, a rollback from 19 to 16, a crash at 21, and a resume from 20."""
    run_dir = tmp_path_factory.mktemp("eventful")
    settings = ["train.steps=24", "run.stats_every=3", "run.tensorboard=true"]
    settings += "guard.spike_factor=1.5", "guard.rollback_steps=3"
    settings += ["train.phases=[{at_tokens: 768, global_batch: 2}]"]
    fault = {0: partial(faults.wreck_weights, {20})}  # with the phase's two trial steps
    log = train(run_dir, *settings, "train.stop_at=21", faults=fault)
    (run_dir / "checkpoints/step_000021").rename(run_dir / "lost")
    train(run_dir, *settings)
    return run_dir, log


def test_a_rollback_names_the_layer_and_its_undone_batch(eventful, capsys):
    run_dir, log = eventful
    assert "at step 19. Rolled back to step 16" in log
    assert "The first layer that went wrong is norm_f: its weight_norm is 20" in log
    assert {sample["step"] for sample in inspect_as_told(log, capsys)} == {19}
    assert [row["step"] for row in stats(run_dir)] == [*range(3, 25, 3)]
    assert [row["step"] for row in rows(run_dir, "stats.abandoned.jsonl")] == [18, 19, 21]


def test_tensorboard_reads_the_run_as_it_now_stands(eventful):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    run_dir, _ = eventful
    reader = EventAccumulator(str(run_dir / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    expected = {}
    by_step = {row["step"]: row for row in stats(run_dir)}
    for row in rows(run_dir):
        row |= by_step.get(row["step"], {})
        for key in row.keys() - {"step"}:
            expected.setdefault(key, []).extend([row["step"], float(row[key])])
    assert {"loss", "state_rms/layers.1"} < set(reader.Tags()["tensors"]) == set(expected)
    for key, points in expected.items():
        events = reader.Tensors(key)
        found = [x for event in events for x in (event.step, event.tensor_proto.float_val[0])]
        assert found == pytest.approx(points), key


def test_the_plot_draws_each_layer_and_marks_what_happened(eventful):
    run_dir, _ = eventful
    comparison = compare(read_histories([run_dir]), None)
    assert comparison.runs[0].marks == {"phase": [6], "resume": [20], "rollback": [16]}
    axes, _colour_bar = draw(comparison, ["layers"], statistics=["dt_max"]).axes
    drawn = axes.collections[0].get_array().tolist()
    assert drawn == [[row[f"dt_max/layers.{n}"] for row in stats(run_dir)] for n in (0, 1)]
    assert sorted(line.get_xdata()[0] for line in axes.lines) == [6.5, 16.5, 20.5]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_in_tensorboards_folder_is_only_a_warning(tmp_path):
    log = TensorBoardLog(tmp_path / "events")
    log.flush()
    shutil.rmtree(tmp_path / "events")
    with mock.patch("mamba2_megatron.training.tensorboard_log.logger") as logger:
        wait_until(lambda: log.log({"step": 1, "loss": 1.0}) or logger.warning.called)
        log.flush()
        log.close()
    logger.warning.assert_called_once()


def test_tensorboard_without_its_library_is_refused(run_dir):
    fault = {0: partial(faults.uninstall, "tensorboard")}
    assert "[tensorboard]" in train(run_dir, "run.tensorboard=true", faults=fault, expect=2)
    assert not run_dir.exists()
