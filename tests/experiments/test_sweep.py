import os
import shlex
import signal
import subprocess
import sys

import pytest

from mamba2_megatron.cli.main import main
from tests.training.runs import CPU_ENV, PATIENCE, rows, saved_steps, wait_until

M2M = sys.executable, "-m", "mamba2_megatron"
BRIEF = "data.seq_len=16", "train.global_batch=2", "train.valid_samples=2"


def sweep(folder, *arguments):
    command = *M2M, "sweep", *arguments
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(command, cwd=folder, env=os.environ | CPU_ENV, **options)


def finish(process):
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return process.returncode, output


def test_show_prints_commands_that_keep_awkward_text_whole(capsys):
    folder = "/my runs; $(oops)"
    launcher = "env -u 'a b'"
    arguments = "scaling/*_125m", "train.seed=1", f"run.dir={folder}", "--launcher", launcher
    assert main(["sweep", *arguments, "--show"]) == 0
    assert [shlex.split(line) for line in capsys.readouterr().out.splitlines()] == [
        ["env", "-u", "a b", f"experiment=scaling/{n}", "train.seed=1", f"run.dir={folder}/{n}"]
        for n in ("mamba2_125m", "transformerpp_125m")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scalng"], "Choose from: attention, block, heads, maps, miniature, scaling."),
        (["block/x*"], "block has: parallel,"),
        (["block", "experiment=pile_130m"], "use m2m train"),
        (["block/parallel", "run.dir="], "run.dir is empty"),
        (["block/parallel*", "parallel.tp=2"], "block/parallel: A model with model.ablation"),
        (["block", "--launcher", "no-such-program"], "does not start with a program"),
        (["block", "--launcher", "env 'x"], "No closing quotation"),
        (["block/parallel"], "data/pile-gpt2"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PILE_GPT2", raising=False)
    assert main(["sweep", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failed_run_is_reported_and_does_not_stop_the_next(tmp_path):
    launcher = """sh -c 'echo "$0" >> launched; test "$0" != experiment=miniature/mamba2_d32'"""
    status, output = finish(sweep(tmp_path, "miniature/*_d32", "--launcher", launcher))
    assert status == 2
    assert "1 of 2 failed: miniature/mamba2_d32." in output
    assert len((tmp_path / "launched").read_text().splitlines()) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_signal_saves_and_stops_the_sweep_which_then_goes_on_and_plots(tmp_path, capsys):
    arguments = "miniature/*_d32", *BRIEF, "train.steps=150"
    first, second = (tmp_path / f"runs/miniature/{n}_d32" for n in ("mamba2", "transformerpp"))
    process = sweep(tmp_path, *arguments)
    wait_until(lambda: rows(first) or process.poll() is not None)
    process.send_signal(signal.SIGTERM)
    status, output = finish(process)
    assert status == 75, output
    assert saved_steps(first) == [len(rows(first))]
    assert not second.exists()

    status, output = finish(sweep(tmp_path, *arguments))
    assert status == 0, output
    assert saved_steps(first)[-1] == saved_steps(second)[-1] == 150
    assert main(["plot", str(first.parent), "--output", str(tmp_path / "both.png")]) == 0
    assert capsys.readouterr().out.count("150/150") == 2
