"""Reading the files of one folder, each opened once, and only when it is first needed."""

import os
import resource
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mamba2_megatron.errors import TransientError, with_retries


class OpenFolder:
    """Any thread may read. The files are closed when nothing refers to this object any more.

    Names are looked up in the folder that `path` led to at first. A rollback may rename that, and
    then save other weights under its old name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._files: dict[str, int] = {}
        self._lock = threading.Lock()
        self._to_close = [self._folder]
        weakref.finalize(self, _close_all, self._to_close)

    def keep_open(self, name: str) -> int:
        """A descriptor of the caller's own, which stays open however many files there are."""
        descriptor = os.open(name, os.O_RDONLY, dir_fd=self._folder)
        self._to_close.append(descriptor)
        return descriptor

    @contextmanager
    def descriptor(self, name: str) -> Iterator[int]:
        """It stays open afterwards, unless the process has used half of those that it may have."""
        with self._lock:
            descriptor = self._files[name] if name in self._files else self._open(name)
            is_kept = name in self._files
        try:
            yield descriptor
        except OSError:
            with self._lock:  # a stale handle stays stale, so the next try needs a new one
                self._files.pop(name, None)
            raise
        finally:
            if not is_kept:
                os.close(descriptor)

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` with the file's bytes from `start` on. A passing fault is retried."""
        try:
            with_retries(partial(self._read_into, name, start, buffer), f"read {self.path}/{name}")
        except (FileNotFoundError, EOFError):
            raise TransientError(
                f"{self.path / name} is missing or cut short. If it was not removed just now, "
                "look for a fault in this node or its file system."
            ) from None

    def read(self, name: str, start: int, size: int) -> bytearray:
        content = bytearray(size)
        self.read_into(name, start, memoryview(content))
        return content

    def _read_into(self, name: str, start: int, buffer: memoryview) -> None:
        with self.descriptor(name) as descriptor:
            done = 0
            while done < len(buffer):  # one call reads at most 2 GB
                count = os.preadv(descriptor, [buffer[done : done + 2**30]], start + done)
                if count == 0:
                    raise EOFError
                done += count

    def _open(self, name: str) -> int:
        try:
            descriptor = os.open(name, os.O_RDONLY, dir_fd=self._folder)
        except OSError as error:
            error.filename = str(self.path / name)
            raise
        # A new descriptor has the lowest free number, so that many are in use.
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit == resource.RLIM_INFINITY or descriptor < limit // 2:
            self._files[name] = descriptor
            self._to_close.append(descriptor)
        return descriptor


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
