"""How `launch/torchrun.sh`, and so `m2m train --ranks`, ends."""

import os
import signal
import subprocess
import sys

import pytest

from tests.training.runs import CPU_ENV, PATIENCE, ROOT, SMALL, rows, saved_steps, wait_until

pytestmark = pytest.mark.slow


def launch(run_dir, *overrides, ranks="2"):
    env = os.environ | CPU_ENV | {"RANKS": ranks, "PYTHON": sys.executable}
    del env["OMP_NUM_THREADS"]  # as most users have it, which torchrun would remark on
    command = [ROOT / "launch/torchrun.sh", *SMALL, f"run.dir={run_dir}", *overrides]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=env, **pipes)


@pytest.mark.parametrize(
    ("ranks", "mistake", "message"),
    [
        ("2", "optim.l=1", "no setting optim.l"),  # found by the launcher
        ("2", "optim.lr=-1", "optim.lr"),  # found by each rank
        ("", "optim.lr=1", "RANKS=2"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run_dir, ranks, mistake, message):
    with launch(run_dir, mistake, ranks=ranks) as launcher:
        [line] = launcher.communicate(timeout=PATIENCE)[0].splitlines()
    assert message in line
    assert launcher.returncode == 2


def test_ctrl_c_saves_and_ends_without_a_traceback(run_dir):
    with launch(run_dir, "train.steps=9999", "checkpoint.every=9999") as launcher:
        try:
            wait_until(lambda: rows(run_dir))
        finally:
            launcher.send_signal(signal.SIGINT)
        output, _ = launcher.communicate(timeout=PATIENCE)
    assert "Waiting for the ranks" in output
    assert output.endswith(f"Stopped after step {saved_steps(run_dir)[-1]}.\n")
    assert launcher.returncode == 130


def test_a_rank_that_is_killed_is_still_reported(run_dir):
    with launch(run_dir, "train.steps=9999", ranks="1") as launcher:
        try:
            wait_until(lambda: rows(run_dir))
            os.kill(int((run_dir / ".lock").read_text().split()[1]), signal.SIGKILL)
            output, _ = launcher.communicate(timeout=PATIENCE)
        finally:
            launcher.terminate()
    assert "SIGKILL" in output
    assert launcher.returncode == 1
