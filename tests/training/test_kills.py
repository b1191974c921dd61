"""Jobs that are killed, signalled or stalled."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial

import pytest

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.runtime.watchdog import Watchdog
from tests import forked
from tests.training import faults
from tests.training.runs import (
    CPU_ENV,
    PATIENCE,
    SMALL,
    Launched,
    assert_same_run,
    rows,
    saved_steps,
    torchrun,
    train,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_sigkill_at_20_moments_changes_no_bit(tmp_path, run_dir):
    overrides = "train.steps=120", "checkpoint.keep=1", "model.pattern=M*-"
    train(tmp_path / "unbroken", *overrides)
    rng, inside_a_save = random.Random(0), 0
    for moment in range(20):
        if moment % 2:
            fault = partial(
                faults.send_signal, rng.randint(1, 4), signal.SIGKILL, rng.random() / 50
            )
        else:
            fault = partial(faults.kill_inside_save, rng.randint(1, 32))
        had_one = bool(saved_steps(run_dir))
        train(run_dir, *overrides, faults={0: fault}, expect=-signal.SIGKILL)
        inside_a_save += any(run_dir.glob("checkpoints/.step_*"))
        assert saved_steps(run_dir) or not had_one
        for path in run_dir.glob("checkpoints/step_*"):
            Checkpoint(path).verify()
    assert inside_a_save >= 5
    train(run_dir, *overrides)
    assert_same_run(run_dir, tmp_path / "unbroken")


@pytest.fixture(scope="module")
def unbroken_pair(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("pair")
    train(run_dir, "train.steps=40", ranks=2)
    return run_dir


def test_a_dead_rank_ends_the_job_even_inside_a_save(unbroken_pair, run_dir):
    for dead, operation in ((1, 8), (0, 30)):
        fault = {dead: partial(faults.kill_inside_save, operation)}
        outcome = Launched(run_dir, "train.steps=40", ranks=2, faults=fault).wait()
        assert (outcome.statuses[dead], outcome.statuses[1 - dead]) == (-signal.SIGKILL, 1)
        stack = max(run_dir.glob(f"stacks/*/rank_0000{1 - dead}.txt"))
        assert "trainer.py" in stack.read_text()
    train(run_dir, "train.steps=40", ranks=2)
    assert_same_run(run_dir, unbroken_pair)


def dump_while_unwinding(path):
    def all_reduce_with_a_dead_rank():
        raise ConnectionResetError

    watchdog = Watchdog(path, rank=1)
    try:
        all_reduce_with_a_dead_rank()
    except ConnectionResetError:
        listener = threading.Thread(target=watchdog.dump, args=["Lost touch."])
        listener.start()
        listener.join()
    watchdog.close(keep_file=True)


def test_a_stack_shows_the_collective_that_has_just_raised(tmp_path):
    forked.start(dump_while_unwinding, tmp_path / "stack").join()
    assert "in all_reduce_with_a_dead_rank" in (tmp_path / "stack").read_text()


def test_a_signal_to_one_rank_stops_all_at_the_same_step(run_dir):
    train(run_dir, ranks=2, faults={1: partial(faults.send_signal, 3, signal.SIGUSR1)}, expect=75)
    assert saved_steps(run_dir) == [2, 3]


def test_a_full_disk_on_one_rank_fails_the_save_for_all(halfway):
    full = {1: partial(faults.limit_file_size, 100_000)}
    output = train(halfway, ranks=2, faults=full, expect=2)
    assert output.count("Rank 1 could not save step 6") == 1
    assert sorted(path.name for path in halfway.glob("checkpoints/*")) == [
        "step_000002",
        "step_000004",
    ]


def test_a_run_folder_that_the_nodes_do_not_share_is_found_at_the_first_save(tmp_path):
    disks = {rank: partial(os.chdir, tempfile.mkdtemp(dir=tmp_path)) for rank in range(2)}
    assert "not shared by all nodes" in train("run", ranks=2, faults=disks, expect=2)
    assert not list(tmp_path.glob("*/run/checkpoints/step_*"))


def test_damage_that_only_one_rank_reads_turns_all_back(halfway):
    (halfway / "checkpoints/step_000004/optimizer-00000.safetensors").write_bytes(b"")
    output = train(halfway, "train.stop_at=3", ranks=2)
    assert output.count("step_000004 is damaged") == 1
    assert saved_steps(halfway) == [2, 3]


def test_sigterm_and_sigusr1_to_torchrun_save_and_stop(unbroken_pair, run_dir):
    overrides = *SMALL, "train.steps=40", "checkpoint.every=1000", f"run.dir={run_dir}"
    for number, options in (
        (signal.SIGTERM, []),
        (signal.SIGUSR1, ["--signals-to-handle=SIGTERM,SIGUSR1"]),
        (signal.SIGUSR1, []),  # this kills torchrun itself, and orphans the ranks
    ):
        before = len(rows(run_dir))
        command = [*torchrun(2, *options), *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=os.environ | CPU_ENV, **pipes) as launcher:
            try:
                wait_until(lambda before=before: len(rows(run_dir)) > before)
            finally:
                launcher.send_signal(number)
            output, _ = launcher.communicate(timeout=PATIENCE)  # until the ranks close the pipe
        assert f"Stopped after step {len(rows(run_dir))}." in output
        assert saved_steps(run_dir)[-1] == len(rows(run_dir))
    train(run_dir, "train.steps=40", ranks=2)
    assert_same_run(run_dir, unbroken_pair)


@pytest.mark.parametrize("holding_the_gil", [False, True])
def test_a_stalled_rank_ends_the_job_and_every_rank_leaves_its_stack(run_dir, holding_the_gil):
    fault = {1: partial(faults.stall, 3, holding_the_gil)}
    output = train(run_dir, "guard.step_timeout=4", ranks=2, faults=fault, expect=1)
    assert "made no progress for 4 s (guard.step_timeout)" in output
    waiting, stalled = (path.read_text() for path in sorted(run_dir.glob("stacks/*/rank_*.txt")))
    assert "stalled_here" in stalled
    assert "stalled_here" not in waiting
    assert "_take_step" in waiting


def test_a_crash_on_one_rank_is_printed_once_and_ends_all(run_dir):
    output = train(
        run_dir, "train.global_batch=3", ranks=3, faults={2: partial(faults.crash, 2)}, expect=1
    )
    assert "Rank 2 on node2 failed" in output
    assert output.count("Traceback") == 1
    assert "ZeroDivisionError" in output
    assert ["trainer.py" in path.read_text() for path in run_dir.glob("stacks/*/*")] == [True] * 3


def test_a_node_that_never_joins_is_named(run_dir):
    env = CPU_ENV | {"M2M_NODES": "node0\nnode1"}
    outcome = Launched(
        run_dir, "guard.join_timeout=2", ranks=2, faults={1: sys.exit}, env=env
    ).wait()
    assert outcome.statuses[0] == 1
    assert (
        "Ranks [1] did not join within 2 s (guard.join_timeout). They are on node1."
        in outcome.output
    )


def test_a_node_with_a_broken_network_is_named(run_dir):
    fault = {1: partial(faults.set_environment, GLOO_SOCKET_IFNAME="absent0")}
    output = train(run_dir, "guard.join_timeout=15", ranks=2, faults=fault, expect=1)
    assert "cannot take part:\n  node1 (rank 1): " in output
    assert "node0" not in output
