"""Removing a checkpoint: in one step as others see it, and only the files that a save wrote."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from mamba2_megatron.checkpoint.files import write_file
from mamba2_megatron.checkpoint.holding import readers_kept_out
from mamba2_megatron.checkpoint.manifest import MANIFEST, MANIFEST_SUM
from mamba2_megatron.disk import sync

# Marks a step's folder that is no longer a checkpoint, and stays for the sake of others' files.
REMOVAL_NOTE = "REMOVED.txt"
NOTE_TEXT = b"This checkpoint expired (checkpoint.keep). Only files that others put here remain.\n"

# What a save writes before there is a manifest to list it.
UNLISTED_FILES = re.compile(r"(model|optimizer)-\d+\.safetensors|index\.json|tokenizer/.*")


def remove_checkpoint(path: Path) -> bool:
    """False if it is being read, and so stays."""
    if path.is_symlink():  # a checkpoint linked from another run still belongs to that run
        path.unlink()
        return True
    with readers_kept_out(path) as unread:
        if not unread:
            return False
        if set(_entries(path)) - set(_own_entries(path)):
            write_file(path / REMOVAL_NOTE, [NOTE_TEXT])
            sync(path)
        else:
            path = path.rename(path.with_name(f".{path.name}.expired"))
        (path / MANIFEST_SUM).unlink()  # so a reader that takes the lock next finds no checkpoint
    delete_own_files(path)
    return True


def delete_own_files(folder: Path) -> None:
    """And the folder, if that empties it. After a kill, a second call finishes the work."""
    if folder.is_symlink():
        folder.unlink()
        return
    # The manifest goes last, as it says what is ours.
    for name in sorted(_own_entries(folder), key=lambda name: name == MANIFEST):
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            with suppress(OSError):  # it holds others' files
                (folder / name).rmdir()
        else:
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _own_entries(folder: Path) -> list[str]:
    entries = _entries(folder)
    try:
        files = set(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (FileNotFoundError, ValueError):
        files = set(filter(UNLISTED_FILES.fullmatch, entries))
    subfolders = {str(parent) for name in files for parent in Path(name).parents}
    own = {MANIFEST, MANIFEST_SUM, *files, *subfolders}
    return [name for name in entries if name in own]


def _entries(folder: Path) -> list[str]:
    """Files and folders, each folder after what it holds. Links are not followed."""
    return [
        str(Path(parent, name).relative_to(folder))
        for parent, folders, files in os.walk(folder, topdown=False)
        for name in (*files, *folders)
    ]
