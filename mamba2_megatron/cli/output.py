"""What commands say on the terminal. A terminal or a pipe that closes must not end a run."""

import io
import logging
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


def start_logging(rank: int, training: bool) -> None:
    """Rank 0 speaks for the job. The others report only their own failures."""
    progress = _Handler(sys.stdout if training else sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble = _Handler(sys.stderr)
    trouble.setLevel(logging.WARNING)
    logger = logging.getLogger("mamba2_megatron")
    logger.handlers = [progress, trouble]
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    logger.propagate = False
    # The kernels name their backend, which is worth a line only in a run's log.
    logger.getChild("kernels").setLevel(logging.NOTSET if training else logging.WARNING)


def tell(message: str) -> None:
    """Print on stderr, if anyone is still reading."""
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """For the whole of a command."""
    # After `>&-`, the next file to be opened would become the output of every C library.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks
    try:
        yield
    finally:
        # Python flushes as it exits, and if that fails, the exit status becomes 120.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                _discard(stream)


class _Handler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)
            return
        # A log file may work again later. A pipe or a terminal will not, and whatever else
        # prints there would fail too.
        with suppress(OSError):
            if not stat.S_ISREG(os.fstat(self.stream.fileno()).st_mode):
                _discard(self.stream)


def _discard(stream: TextIO) -> None:
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
