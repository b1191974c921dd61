"""Rows for TensorBoard, with `run.tensorboard`."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mamba2_megatron.config.extras import require_extra
from mamba2_megatron.training.metrics import Row

logger = logging.getLogger(__name__)

TENSORBOARD_FOLDER = "tensorboard"


class TensorBoardLog:
    """A row is one event, where `SummaryWriter` would spend one on each number."""

    def __init__(self, folder: Path) -> None:
        require_extra("tensorboard", "run.tensorboard")
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        # Absolute, or it could be read as a URL.
        self._writer = EventFileWriter(str(folder.absolute()), max_queue_size=1000, flush_secs=10)
        self._has_failed = False

    def log(self, row: Row) -> None:
        values = [{"tag": key, "simple_value": row[key]} for key in row if key != "step"]
        self._add(row["step"], summary={"value": values})

    def rewind(self, step: int) -> None:
        """TensorBoard then leaves out what has been logged for later steps, in any file."""
        self._add(step + 1, session_log={"status": "START"})

    def flush(self) -> None:
        self._attempt(self._writer.flush)

    def close(self) -> None:
        self._attempt(self._writer.close)

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step, **content)
        self._attempt(partial(self._writer.add_event, event))

    def _attempt(self, write: Callable[[], None]) -> None:
        """One fault ends the writer's thread for good, and that is not worth a run."""
        try:
            if not self._has_failed:
                write()
        except OSError as error:
            self._has_failed = True
            logger.warning("TensorBoard gets no more rows until the next launch: %s", error)
