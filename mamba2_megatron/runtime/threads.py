"""CPU threads for a rank that has real work for them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

logger = logging.getLogger(__name__)


@contextmanager
def using_share_of_cores() -> Iterator[None]:
    """In place of the one thread that torchrun and slurm/train.sbatch give each rank by default."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE")  # that torchrun started on these cores
    granted = os.environ.get("SLURM_CPUS_PER_TASK")
    before = torch.get_num_threads()
    if before == 1 and (ranks or granted):
        usable = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, min(usable, int(granted or usable)) // int(ranks or 1)))
    logger.info("Each rank uses %d CPU thread(s).", torch.get_num_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)
