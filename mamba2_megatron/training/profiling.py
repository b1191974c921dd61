"""A profiler trace of one step, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

logger = logging.getLogger(__name__)


@contextmanager
def trace(run_dir: Path, step: int) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    path = run_dir / "traces" / f"step_{step:06d}.json"
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    logger.info("Wrote a trace of step %d to %s.", step, path)
