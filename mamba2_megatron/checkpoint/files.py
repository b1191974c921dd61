"""Writing files so that they survive a power cut, and checking them afterwards."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from mamba2_megatron.checkpoint.open_folder import OpenFolder
from mamba2_megatron.disk import sync


class FileRecord(TypedDict):
    bytes: int
    sha256: str


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> FileRecord:
    """The checksum is of what was in memory, so a fault on the way to the disk shows later."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return FileRecord(bytes=file.tell(), sha256=digest.hexdigest())


def replace_file(path: Path, content: bytes) -> None:
    """Readers find the old content or the new, never a mixture."""
    draft = path.with_name(f".{path.name}.draft")
    write_file(draft, [content])
    draft.replace(path)
    sync(path.parent)


def find_fault(folder: Path | OpenFolder, name: str, record: FileRecord) -> str | None:
    """How a file differs from its record, if it does."""
    try:
        files = folder if isinstance(folder, OpenFolder) else OpenFolder(folder)
        with files.descriptor(name) as descriptor, open(descriptor, "rb", closefd=False) as file:
            size = os.fstat(descriptor).st_size
            if size != record["bytes"]:
                return f"{name} has {size:,} bytes instead of {record['bytes']:,}"
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != record["sha256"]:
                return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    return None
