"""The checkpoints of a live run that are yet to be scored, kept from its retention meanwhile."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM, DamagedCheckpoint
from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.errors import TransientError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# A watcher that falls behind must not fill the run's disk.
MOST_HELD = 8


class Saved(NamedTuple):
    """After a rollback, a step may be saved again under the same name."""

    step: int
    checksum: str  # of its manifest


class Backlog:
    """A context manager. A thread looks for new checkpoints, also while one is being scored."""

    def __init__(self, run_dir: Path, scored: set[Saved]) -> None:
        self.folder = CheckpointFolder(run_dir)
        self._done = scored
        self._waiting: dict[Saved, Checkpoint | None] = {}  # None if it is not held
        self._at_risk: set[Saved] = set()  # those that retention may remove, for want of a place
        self._settled: set[int] = set()  # steps that were done, as of the last listing
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="backlog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._waiting.clear()

    def oldest(self) -> Saved | None:
        with self._lock:
            self._look()
            return min(self._waiting, default=None)

    def finish(self, saved: Saved) -> None:
        with self._lock:
            self._done.add(saved)
            self._waiting.pop(saved, None)
            self._at_risk.discard(saved)
            while self._at_risk and self._has_room():
                self._at_risk.remove(oldest := min(self._at_risk))
                if self.is_current(oldest):
                    self._waiting[oldest] = self._hold(oldest)

    def is_current(self, saved: Saved) -> bool:
        """False once retention has removed it, or a rollback has set it aside."""
        return self._saved_at(saved.step) == saved

    def _poll(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            # `oldest` reports a fault that lasts.
            with self._lock, suppress(OSError, TransientError):
                self._look()

    def _look(self) -> None:
        steps = self.folder.steps()
        # A run may keep thousands. Only the newest can have been replaced since the last look.
        self._settled &= set(steps[MOST_HELD:])
        for step in reversed([step for step in steps if step not in self._settled]):
            saved = self._saved_at(step)
            if saved in self._done or saved in self._waiting:
                self._settled.add(step)
            elif saved:
                self._waiting[saved] = self._hold(saved)

    def _saved_at(self, step: int) -> Saved | None:
        try:
            text = (self.folder.of_step(step) / MANIFEST_SUM).read_text(errors="replace")
        except FileNotFoundError:
            return None
        return Saved(step, text.partition(" ")[0])

    def _has_room(self) -> bool:
        return sum(held is not None for held in self._waiting.values()) < MOST_HELD

    def _hold(self, saved: Saved) -> Checkpoint | None:
        try:
            checkpoint = Checkpoint(self.folder.of_step(saved.step), hold=True)
        except DamagedCheckpoint:  # which is reported when its turn comes
            return None
        retention = CheckpointConfig(**checkpoint.manifest.config["checkpoint"])
        if retention.keep is None or retention.is_milestone(saved.step):
            return None
        if self._has_room():
            return checkpoint
        if not self._at_risk:
            logger.warning(
                "%d checkpoints are waiting to be scored, so retention may remove step %d and "
                "later ones before their turn. To keep up, use --limit, or fewer tasks.",
                MOST_HELD,
                saved.step,
            )
        self._at_risk.add(saved)
        return None
