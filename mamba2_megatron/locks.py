"""File locks. The kernel drops one when its process ends, however it ends."""

import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mamba2_megatron.errors import TransientError, UserError

logger = logging.getLogger(__name__)

# A file server keeps the lock of a node that has died until its lease ends: 90 s on NFS 4. To be
# told from such a node, a living holder touches the lock file this often.
HEARTBEAT_SECONDS = 5.0
POLL_SECONDS = 0.5


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """False if another holds it. On NFS, only a file that is open for writing locks exclusively."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def exclusive(path: Path, what: str, advice: str, patience: float = 300) -> Iterator[None]:
    """Keep other jobs out of `what`, by the lock file `path`, which is made if need be.

    If a living job has it, this is a UserError that ends with `advice`. The lock of a job that has
    died is waited for, and after `patience` seconds it is a TransientError.
    """
    with path.open("a+") as file:
        if not try_lock(file.fileno()):
            _wait_for_dead_holder(file, path, what, advice, patience)
        file.truncate(0)
        file.write(_this_process())
        file.flush()
        done = threading.Event()
        heart = threading.Thread(target=_beat, args=(file, done), name="lock", daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()


def _wait_for_dead_holder(file: IO, path: Path, what: str, advice: str, patience: float) -> None:
    holder, last_beat = _read_holder(path)
    in_use = UserError(f"{what} is in use by {holder or 'another job'}. {advice}")
    # A requeued job may find its own earlier processes, which Slurm is about to end.
    ending = _is_earlier_try(holder)
    on_this_node = not holder or holder.partition(",")[0].endswith(f" on {socket.gethostname()}")
    if on_this_node and not ending:
        raise in_use
    logger.warning("%s is locked by %s. Waiting to see whether that has ended.", what, holder)
    deadline = time.monotonic() + patience
    while not try_lock(file.fileno()):
        if _read_holder(path)[1] != last_beat and not ending:
            raise in_use
        if time.monotonic() > deadline:
            raise TransientError(
                f"{what} is still locked after {patience:g} s by {holder}, which seems to have "
                f"died. Try again later, or if you are sure that it has, delete {path}."
            )
        time.sleep(POLL_SECONDS)


def _read_holder(path: Path) -> tuple[str, int]:
    """Its name and last heartbeat. Opening the file makes NFS ask the server, not its cache."""
    with path.open(errors="replace") as file:
        return file.read().strip(), os.fstat(file.fileno()).st_mtime_ns


def _beat(file: IO, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):  # the job's own reads and writes will report the fault
            os.utime(file.fileno())


def _this_process() -> str:
    name = f"process {os.getpid()} on {socket.gethostname()}"
    if job := os.environ.get("SLURM_JOB_ID"):
        name += f", Slurm job {job}, restart {os.environ.get('SLURM_RESTART_COUNT', 0)}"
    return name


def _is_earlier_try(holder: str) -> bool:
    theirs = holder.split(", ")[1:]
    ours = _this_process().split(", ")[1:]
    return theirs[:1] == ours[:1] and theirs != ours
