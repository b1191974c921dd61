"""Keeping a checkpoint readable while its run goes on.

A reader holds a shared lock on the manifest's checksum, and retention passes over a checkpoint that
it cannot lock. That works between the nodes of a network file system, and needs no right to write.
The reader also keeps the weights' files open, for a rollback may rename the folder and then save
other weights under the same name.
"""

import os
import resource
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM
from mamba2_megatron.locks import try_lock


class Hold:
    """A reader's claim on a checkpoint. It lasts for as long as anything refers to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)
        # Some file systems have no locks. A missing file is reported when the manifest is read.
        with suppress(OSError):
            try_lock(self._open(MANIFEST_SUM), shared=True)

    def keep_open(self, names: Iterable[str]) -> None:
        """As many as fit well within the limit on open files."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for name in list(names)[: limit // 4]:
            with suppress(FileNotFoundError):  # verification names it
                self._open(name)

    def file(self, name: str) -> os.PathLike[str]:
        """A path that leads to the file even after it is renamed or deleted."""
        if name in self._descriptors:
            return _HeldFile(f"/dev/fd/{self._descriptors[name]}", self)
        return _HeldFile(str(self._folder / name), self)

    def _open(self, name: str) -> int:
        self._descriptors[name] = os.open(self._folder / name, os.O_RDONLY)
        return self._descriptors[name]


@dataclass(frozen=True)
class _HeldFile:
    path: str
    hold: Hold  # keeps the descriptor in `path` open

    def __fspath__(self) -> str:
        return self.path


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


@contextmanager
def readers_kept_out(folder: Path) -> Iterator[bool]:
    """For retention. False if the checkpoint is being read, and so must stay."""
    with (folder / MANIFEST_SUM).open("r+b") as file:
        try:
            unread = try_lock(file.fileno())
        except OSError:  # where there are no locks, no reader has one either
            unread = True
        yield unread
