"""How many micro-batches a pipeline rank holds at once, under the trainer's own schedule."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.parallel.pipeline_schedule import receive_slots, schedule


class InFlight(NamedTuple):
    counts: np.ndarray  # (moments, the rank's stages): forward passes that await their backward
    receive_buffers: int


def in_flight(work: Workload, rank: Rank) -> InFlight:
    """After four laps, more micro-batches only repeat the schedule."""
    pp = work.layout.pp
    return _in_flight(rank.index, pp, work.layout.interleave, min(work.micro_batches, 4 * pp))


@lru_cache(maxsize=4096)  # a search asks for the same few, many times
def _in_flight(rank: int, pp: int, interleave: int, micro_batches: int) -> InFlight:
    ticks = schedule(rank, pp, interleave, micro_batches)
    counts, moments = [0] * interleave, set()
    for tick in ticks:
        for each, change in zip(tick, (1, -1), strict=True):
            if each:
                counts[each.stage // pp] += change
                moments.add(tuple(counts))
    return InFlight(np.array(list(moments)), len(set(receive_slots(ticks).values())))
