"""What holds a step up: the wait for data, the slowest rank, and how full the GPUs are."""

import logging

import torch

from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.training.metrics import Row

logger = logging.getLogger(__name__)

# A rank is named when it has been the slowest, by this share of a step, for so many in a row.
SLOW_SHARE = 0.1
SLOW_STEPS = 10
REMINDER_STEPS = 1000


class Pace:
    """Every figure is a maximum over the ranks, so one small reduction finds them all."""

    def __init__(self, runtime: DistributedRuntime) -> None:
        self._runtime = runtime
        self._suspect = 0
        self._slow_steps = 0
        self._named_at: dict[int, int] = {}  # the step, by rank

    def own_figures(self, data_wait: float, passes: float, elapsed: float) -> list[int]:
        """From this rank's seconds: waiting for data, computing, and in the whole step."""
        runtime = self._runtime
        on_gpu = runtime.device.type == "cuda"
        work = _microseconds(data_wait + passes)
        return [
            _microseconds(data_wait),
            # What the allocator holds. It counts a CUDA graph's memory as free between replays.
            torch.cuda.max_memory_reserved(runtime.device) if on_gpu else 0,
            work * runtime.size + runtime.rank,  # so that the largest also says whose it is
            -work,
            _microseconds(elapsed),
        ]

    def row(self, step: int, largest: list[int]) -> Row:
        """From the largest of each of the ranks' `own_figures`. Collective."""
        data_wait, memory, slowest, negated_least, elapsed = largest
        row: Row = {"data_wait_s": data_wait / 1e6}
        if memory:
            row["peak_memory_gib"] = memory / 2**30
        if self._runtime.size > 1:
            most, rank = divmod(slowest, self._runtime.size)
            lag = most + negated_least
            row |= {"slowest_rank": rank, "slowest_rank_lag_s": lag / 1e6}
            self._name_if_it_stays_slow(step, rank, lag / 1e6, elapsed / 1e6, data_wait / 1e6)
        return row

    def _name_if_it_stays_slow(
        self, step: int, rank: int, lag: float, elapsed: float, data_wait: float
    ) -> None:
        before = self._slow_steps if rank == self._suspect else 0
        self._suspect = rank
        self._slow_steps = before + 1 if lag > SLOW_SHARE * elapsed else 0
        is_news = step >= self._named_at.get(rank, -REMINDER_STEPS) + REMINDER_STEPS
        if self._slow_steps >= SLOW_STEPS and is_news:
            self._named_at[rank] = step
            logger.warning(
                "Rank %d on %s has been the slowest for %d steps. At step %d, its own work took "
                "%.3g s longer than the fastest rank's, in a step of %.3g s.%s",
                rank,
                self._runtime.node_of(rank),
                self._slow_steps,
                step,
                lag,
                elapsed,
                f" The wait for data took {data_wait:.3g} s." * (data_wait > lag / 2),
            )


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
