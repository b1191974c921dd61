"""Ends a process that makes no progress, and leaves its stack behind."""

import faulthandler
import logging
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

# A launcher may kill the survivors of a dead rank without notice, so long waits are recorded early.
EARLY_DUMP_SECONDS = 15
# Time for the other ranks to leave their stacks before this process's exit disturbs them.
GRACE_SECONDS = 3


class Watchdog:
    def __init__(self, path: Path, rank: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._rank = rank
        self._file = path.open("a", buffering=1)
        self._phase: tuple[float, float, str] | None = None  # start, limit, the limit's setting
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        faulthandler.enable(self._file)  # segmentation faults and aborts

    def allow(self, seconds: float, setting: str) -> None:
        """Exit with status 1 unless this is called again within `seconds`."""
        self._phase = (time.monotonic(), seconds, setting)
        # This timer is a C thread, and so fires even if the stalled code holds the GIL.
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=self._file, exit=True)

    def dump(self, reason: str) -> None:
        """Replace the file's content with `reason` and every thread's stack."""
        with suppress(OSError):  # a full disk must not hide the reason
            self._file.truncate(0)
            print(f"{time.ctime()}: {reason}", file=self._file)
            faulthandler.dump_traceback(self._file)
            # A thread whose collective has raised has left the place where it was waiting.
            if error := _main_threads_error():
                print("\nThe main thread is handling:", file=self._file)
                traceback.print_exception(error, file=self._file)

    def close(self, keep_file: bool) -> None:
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
        self._closed.set()
        self._thread.join()
        with suppress(OSError):  # a fault of the disk must not change how the job ends
            self._file.close()
        if not keep_file:
            with suppress(OSError):  # only the last rank finds the folders empty
                self.path.unlink()
                self.path.parent.rmdir()
                self.path.parent.parent.rmdir()

    def _watch(self) -> None:
        dumped = None
        while not self._closed.wait(0.5):
            if (phase := self._phase) is None:
                continue
            start, limit, setting = phase
            waited = time.monotonic() - start
            if waited > limit:
                reason = f"Rank {self._rank} made no progress for {limit:g} s ({setting})."
                logger.error("%s Each rank's stack is in %s.", reason, self.path.parent)
                self.dump(reason)
                return
            if waited > EARLY_DUMP_SECONDS and phase != dumped:
                self.dump(f"Still within {setting}, but {waited:.0f} s since the last progress.")
                dumped = phase


def _main_threads_error() -> BaseException | None:
    """As another thread sees it."""
    main = threading.main_thread()
    if main is threading.current_thread():
        return None
    handled: Any = sys._current_exceptions()[main.ident or 0]
    return handled[1] if isinstance(handled, tuple) else handled  # a tuple in Python 3.11
