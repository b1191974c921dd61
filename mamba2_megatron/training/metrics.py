"""The run folder's files of rows, each of which describes the run as it now stands."""

import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mamba2_megatron.checkpoint.files import replace_file
from mamba2_megatron.errors import with_retries

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"  # a row for each step
STATS_FILE = "stats.jsonl"  # per-layer statistics
RESUMES_FILE = "resumes.jsonl"  # the steps that launches went on from
ROW_FILES = METRICS_FILE, STATS_FILE, RESUMES_FILE

Row = dict[str, Any]


class MetricsFile:
    def __init__(self, run_dir: Path, name: str = METRICS_FILE) -> None:
        self._path = run_dir / name

    def append(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        lost = (key for key, x in row.items() if isinstance(x, float) and not math.isfinite(x))
        row = row | dict.fromkeys(lost)
        with self._open() as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")  # by a kill, or a write that failed
            file.write(b"\n" * is_torn + json.dumps(row).encode() + b"\n")

    def sync(self) -> None:
        """Call before a save, so that no checkpoint is ahead of the rows on disk."""
        if self._path.exists():
            with self._open() as file:
                os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Later steps will be taken again. Their old rows move to NAME.abandoned.jsonl."""
        if not self._path.exists():
            return
        lines = self._path.read_bytes().splitlines()
        rows = [(_step_of(line), line + b"\n") for line in lines if line.strip()]
        kept = [line for its_step, line in rows if its_step <= step]
        dropped = [line for its_step, line in rows if its_step > step]
        if dropped:
            abandoned = self._path.with_suffix(".abandoned.jsonl")
            with abandoned.open("ab") as file:
                file.writelines(dropped)
            logger.info("Moved %d rows after step %d to %s.", len(dropped), step, abandoned)
        replace_file(self._path, b"".join(kept))

    def _open(self) -> BinaryIO:
        return with_retries(lambda: self._path.open("a+b"), f"open {self._path}")


def read_rows(run_dir: Path, name: str = METRICS_FILE) -> Iterator[Row]:
    """The whole rows of a run, which may be writing another even now."""
    path = run_dir / name
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:  # a kill or a full disk cut it short
        return None
    return row if isinstance(row, dict) and "step" in row else None


def _step_of(line: bytes) -> float:
    row = _parse(line)
    return row["step"] if row else math.inf
