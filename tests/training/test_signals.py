"""Terminals and pipes that close, and the handlers that training installs."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from mamba2_megatron.cli.main import main
from mamba2_megatron.runtime.signals import on_stop_signal
from tests.training import faults
from tests.training.runs import (
    CPU_ENV,
    PATIENCE,
    ROOT,
    SMALL,
    rows,
    saved_steps,
    train,
    wait_until,
)

ENDLESS = *SMALL, "train.steps=99999", "checkpoint.every=99999", "run.log_every=1"


@contextmanager
def job(run_dir, *options, before=(), **streams):
    """`m2m train` in a process group of its own, as a shell starts it, once it has taken a step."""
    command = [*before, sys.executable, ROOT / "train.py", *options, *ENDLESS, f"run.dir={run_dir}"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT} | streams
    with subprocess.Popen(command, env=os.environ | CPU_ENV, process_group=0, **streams) as process:
        try:
            wait_until(lambda: rows(run_dir) or process.poll() is not None)
            yield process
        finally:
            process.terminate()


def goes_on(process, run_dir):
    goal = len(rows(run_dir)) + 10
    wait_until(lambda: len(rows(run_dir)) > goal or process.poll() is not None)
    return process.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [([], 75), (["--ranks=1"], 130)])
def test_ctrl_c_saves_when_the_reader_of_the_output_has_gone(run_dir, monkeypatch, options, status):
    # torchrun kills ranks that outlast this. On torch 2.11 it is always 30 s.
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    with job(run_dir, *options, stdout=subprocess.PIPE) as process:
        process.stdout.close()  # as when the same Ctrl-C ends `| tee`
        assert goes_on(process, run_dir)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE) == status
    assert saved_steps(run_dir) == [len(rows(run_dir))]


def break_output(descriptor):
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, descriptor)


def close_terminal():
    controller, terminal = os.openpty()
    os.dup2(terminal, 1)
    os.close(controller)


def fill_the_logs_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [partial(break_output, 1), close_terminal, fill_the_logs_disk])
def test_an_output_that_cannot_be_written_costs_nothing_and_prints_nothing(run_dir, fault):
    assert train(run_dir, faults={0: fault}) == ""
    assert saved_steps(run_dir)[-1] == 8


@pytest.mark.slow
def test_a_hangup_saves_and_stops(run_dir):
    expect_it = partial(
        signal.signal, signal.SIGHUP, signal.SIG_DFL
    )  # the tests may be under nohup
    fault = partial(faults.several, expect_it, partial(faults.send_signal, 3, signal.SIGHUP))
    train(run_dir, faults={0: fault}, expect=75)
    assert saved_steps(run_dir) == [2, 3]


@pytest.mark.slow
def test_under_nohup_the_launcher_and_its_ranks_outlive_a_hangup(run_dir):
    with job(run_dir, "--ranks=2", before=["nohup"]) as process:
        os.killpg(process.pid, signal.SIGHUP)
        os.kill(int((run_dir / ".lock").read_text().split()[1]), signal.SIGHUP)
        assert goes_on(process, run_dir)
        assert not saved_steps(run_dir)
    assert saved_steps(run_dir) == [len(rows(run_dir))]


@pytest.mark.parametrize(("override", "status"), [("train.stop_at=1", 0), ("data.train=absent", 2)])
def test_training_leaves_the_process_as_it_found_it(run_dir, override, status):
    def handlers():
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    before = handlers()
    arguments = *SMALL, "train.deterministic=true", f"run.dir={run_dir}", override
    assert main(["train", *arguments]) == status
    assert handlers() == before
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_forked_during_training_still_obeys_sigterm():
    with on_stop_signal(lambda _: None):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
