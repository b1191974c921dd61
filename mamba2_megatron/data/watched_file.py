"""A file that a run reads for weeks: it must not change, and its file system may falter."""

import os
import resource
import zlib
from pathlib import Path

from mamba2_megatron.data.corpus import spread
from mamba2_megatron.errors import UserError, with_retries

_SAMPLE_STRETCHES = 16
_SAMPLE_STRETCH_BYTES = 1 << 12


class WatchedFile:
    """Reads by position, tries again after a transient fault, and notices when the file changes.

    It is read and not mapped, because a fault in a mapped file kills the process with SIGBUS.
    """

    _descriptor: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        status = with_retries(self.path.stat, f"open {path}")
        self.size = status.st_size
        self.modified = status.st_mtime_ns
        # Set by an owner that can tell by the content whether a new time means a change.
        self.may_be_touched = False

    def read(self, start: int, stop: int) -> bytes:
        try:
            data = with_retries(lambda: self._read_once(start, stop), f"read {self.path}")
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) != stop - start:
            raise UserError(f"{self.path} shrank while in use. Restore it.")
        return data

    def sample_checksum(self) -> int:
        """Of evenly spaced stretches, which cover all of a small file."""
        stretches = spread(self.size, _SAMPLE_STRETCHES, _SAMPLE_STRETCH_BYTES)
        return zlib.crc32(b"".join(self.read(start, stop) for start, stop in stretches))

    def was_touched(self) -> bool:
        """Whether it has a new time, which raises unless it `may_be_touched`. A new size raises."""
        try:
            status = with_retries(self.path.stat, f"check {self.path}")
        except OSError as error:
            if self._descriptor is None:
                raise UserError(f"Cannot read {self.path} any more: {error.strerror}.") from error
            status = os.fstat(self._descriptor)  # it has moved, and is still open here
        self._compare(status)
        return status.st_mtime_ns != self.modified

    def rewritten(self) -> UserError:
        return UserError(
            f"{self.path} was rewritten or replaced while in use. Put the earlier file back."
        )

    def close(self) -> None:
        """The next read opens it again."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_descriptor": None}  # a copy opens the file for itself

    def _read_once(self, start: int, stop: int) -> bytes:
        if self._descriptor is not None:
            try:
                return os.pread(self._descriptor, stop - start, start)
            except OSError:
                self.close()  # a stale handle stays stale
                raise
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._compare(os.fstat(descriptor))
            data = os.pread(descriptor, stop - start, start)
            if _can_spare(descriptor):
                self._descriptor = descriptor
            return data
        finally:
            if self._descriptor != descriptor:
                os.close(descriptor)

    def _compare(self, status: os.stat_result) -> None:
        # Not the inode, which some network file systems number anew for a file that is unchanged.
        if status.st_size != self.size:
            raise self.rewritten()
        if status.st_mtime_ns != self.modified and not self.may_be_touched:
            raise UserError(
                f"{self.path} was rewritten, replaced or touched while in use, and has no "
                "checksums to tell which. Put the earlier file back, or start again if its content "
                "is the same. To keep it from being purged, use touch -a."
            )


def _can_spare(descriptor: int) -> bool:
    """Token files stay open only within a quarter of `ulimit -n`. The rest open for each read.

    A new descriptor has the lowest free number, which therefore says how many are in use.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or descriptor < limit // 4
