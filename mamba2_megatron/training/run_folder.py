"""The run folder: claiming it, and the files that describe the run."""

import errno
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import yaml

from mamba2_megatron import locks
from mamba2_megatron.checkpoint.files import replace_file
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError, is_transient, with_retries
from mamba2_megatron.training.metrics import ROW_FILES
from mamba2_megatron.training.order_file import ORDER_FILE

FORMAT_VERSION = 2
RECORD = "run.json"

NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextmanager
def claim(config: Config) -> Iterator[str]:
    """Create or reopen the run folder, keep other jobs out of it, and give the run's lasting id."""
    path = Path(config.run.dir)
    with ExitStack() as held:
        try:
            _refuse_other_folders(path)
            with_retries(partial(_make_writable_folder, path), f"write in {path}")
            if config.run.lock:
                with_retries(lambda: held.enter_context(_lock(config)), f"lock {path}")
        except OSError as error:
            if is_transient(error):
                raise
            if error.errno in NO_LOCKS:
                raise UserError(
                    f"Cannot lock run.dir={path}: {error.strerror}. Use a file system with flock, "
                    "or set run.lock=false and make sure that only one job uses the folder."
                ) from None
            raise UserError(f"Cannot write to run.dir={path}: {error.strerror}.") from None
        if not (path / RECORD).exists():
            _write_record(path, uuid.uuid4().hex[:16])
        yield read_id(path / RECORD)


def write_config(path: Path, config: Config, parents: Sequence[dict[str, Any]] = ()) -> None:
    """Call once a launch is sure to train. From then on the folder is of this release's format."""
    _write_record(path, read_id(path / RECORD), parents)
    _replace(path / "config.yaml", config.to_yaml())


def read_settings(path: Path) -> dict[str, Any]:
    """Those of the run's last launch."""
    file = path / "config.yaml"
    try:
        settings = yaml.safe_load(with_retries(file.read_bytes, f"read {file}"))
    except (FileNotFoundError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the run's settings from {file}: {error}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"Cannot read the run's settings from {file}: it holds none.")
    return settings


def require_same_run(path: Path, run_id: str) -> None:
    """The lock cannot keep a folder from being deleted, or a new run from taking its name."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if read_id(path / RECORD) == run_id:
            return
    raise UserError(
        f"run.dir={path} was deleted, moved or replaced while the job ran, so the job has stopped. "
        "If it was moved, set run.dir to its new place to resume."
    )


def read_id(record: Path) -> str:
    try:
        content = json.loads(with_retries(record.read_bytes, f"read {record}"))
        version, run_id = content["format_version"], content["id"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{record} does not describe a run. Choose another run.dir.") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{record} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mamba2-megatron."
        )
    return run_id


def _lock(config: Config) -> AbstractContextManager[None]:
    path = Path(config.run.dir)
    advice = "Stop that job, or choose another run.dir."
    return locks.exclusive(path / ".lock", f"run.dir={path}", advice, config.guard.join_timeout)


def _refuse_other_folders(path: Path) -> None:
    if (path / RECORD).exists():
        return
    if any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        raise UserError(
            f"run.dir={path} is a checkpoint or an export, not a run folder. To resume, name the "
            "folder that holds checkpoints/. To start from these weights, use train.init_from."
        )
    for name in ("config.yaml", ORDER_FILE, *ROW_FILES):
        if (path / name).exists():
            raise UserError(
                f"run.dir={path} is not a run folder (it has no {RECORD}), and its {name} would be "
                "overwritten. Choose another run.dir."
            )


def _make_writable_folder(path: Path) -> None:
    """A refusal should come now, and not at the first save in half an hour."""
    path.mkdir(parents=True, exist_ok=True)
    for folder in (path, CheckpointFolder(path).path):
        if folder.exists():
            TemporaryFile(dir=folder).close()


def _write_record(path: Path, run_id: str, parents: Sequence[dict[str, Any]] = ()) -> None:
    record = {"format_version": FORMAT_VERSION, "id": run_id}
    _replace(path / RECORD, json.dumps(record | ({"parents": parents} if parents else {})))


def _replace(path: Path, text: str) -> None:
    with_retries(partial(replace_file, path, text.encode()), f"write {path}")
