"""A dead node's lock is simulated by one that this process holds, with no heartbeat."""

import fcntl
import socket
from contextlib import contextmanager

import pytest

from mamba2_megatron import locks
from mamba2_megatron.errors import TransientError, UserError


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    return tmp_path / "lock"


def take(path, patience=60):
    return locks.exclusive(path, "The folder", "Choose another.", patience)


@contextmanager
def left_by(path, holder):
    path.write_text(holder)
    with path.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@pytest.mark.parametrize("node", [socket.gethostname(), "another"])
def test_a_living_holder_is_named_and_the_lock_is_free_after_it(path, monkeypatch, node):
    with take(path):
        monkeypatch.setattr(socket, "gethostname", lambda: node)
        with pytest.raises(UserError, match=r"in use by process \d+ on .*job 7.*Choose another"):
            take(path).__enter__()
    with take(path):
        assert f" on {node}," in path.read_text()


@pytest.mark.parametrize(
    "holder", ["process 1 on dead", f"process 1 on {socket.gethostname()}, Slurm job 7, restart 0"]
)
def test_a_dead_nodes_lock_is_waited_for_and_then_worth_a_requeue(path, monkeypatch, holder):
    with left_by(path, holder) as file:
        with pytest.raises(TransientError, match="still locked"):
            take(path, patience=0.05).__enter__()
        monkeypatch.setattr(locks.time, "sleep", lambda _: file.close())  # its lease ends
        with take(path):
            assert path.read_text().endswith("restart 1")
