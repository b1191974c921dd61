"""The run folder: claiming it, and the files that describe the run."""

import fcntl
import json
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mamba2_megatron.checkpoint.files import replace_file
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError

FORMAT_VERSION = 1


@contextmanager
def claim(path: Path, lock: bool) -> Iterator[str]:
    """Create or reopen a run folder, keep other jobs out of it, and give the run's lasting id."""
    record = path / "run.json"
    weights = [*path.glob("model*.safetensors"), *path.glob("pytorch_model*.bin")]
    if weights and not record.exists():
        raise UserError(
            f"run.dir={path} is a checkpoint or an export, not a run folder. To resume, name the "
            "folder that holds checkpoints/. To start from these weights, use train.init_from."
        )
    for name in ("config.yaml", "metrics.jsonl"):
        if (path / name).exists() and not record.exists():
            raise UserError(
                f"run.dir={path} is not a run folder (it has no run.json), and its {name} would be "
                "overwritten. Choose another run.dir."
            )
    try:
        path.mkdir(parents=True, exist_ok=True)
        holder = (path / ".lock").open("a+")
    except OSError as error:
        raise UserError(f"Cannot write to run.dir={path}: {error.strerror}.") from None
    with holder:
        if lock:
            _lock(holder, path)
        if not record.exists():
            content = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:16]}
            replace_file(record, json.dumps(content).encode())
        yield read_id(record)


def write_config(path: Path, config: Config) -> None:
    replace_file(path / "config.yaml", config.to_yaml().encode())


def _lock(holder: TextIO, path: Path) -> None:
    """The kernel drops this lock when its process ends, however it ends."""
    try:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder.seek(0)
        raise UserError(
            f"run.dir={path} is in use by {holder.read() or 'another job'}. Stop that job, or "
            "choose another run.dir."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot lock run.dir={path}: {error.strerror}. Use a file system that supports flock, "
            "or set run.lock=false and make sure that only one job uses the folder."
        ) from None
    holder.truncate(0)
    holder.write(f"process {os.getpid()} on {socket.gethostname()}")
    holder.flush()


def read_id(record: Path) -> str:
    try:
        content = json.loads(record.read_bytes())
        version, run_id = content["format_version"], content["id"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{record} does not describe a run. Choose another run.dir.") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{record} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mamba2-megatron."
        )
    return run_id
