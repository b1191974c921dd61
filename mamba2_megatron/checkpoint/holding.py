"""Keeping a checkpoint readable while its run goes on.

A reader holds a shared lock on the manifest's checksum, and retention passes over a checkpoint that
it cannot lock. That works between the nodes of a network file system, and needs no right to write.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM
from mamba2_megatron.checkpoint.open_folder import OpenFolder
from mamba2_megatron.locks import try_lock


def hold_against_retention(folder: OpenFolder) -> None:
    """For as long as anything refers to `folder`."""
    # Some file systems have no locks. A missing file is reported when the manifest is read.
    with suppress(OSError):
        try_lock(folder.keep_open(MANIFEST_SUM), shared=True)


@contextmanager
def readers_kept_out(folder: Path) -> Iterator[bool]:
    """For retention. False if the checkpoint is being read, and so must stay."""
    with (folder / MANIFEST_SUM).open("r+b") as file:
        try:
            unread = try_lock(file.fileno())
        except OSError:  # where there are no locks, no reader has one either
            unread = True
        yield unread
