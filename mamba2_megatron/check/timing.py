"""Timing an operation on a busy machine, in a bounded time."""

import time
from collections.abc import Callable

import torch

from mamba2_megatron.check.team import Team, synchronize

BURST_SECONDS = 0.004  # of calls in a row, which hides the cost of launching them on a GPU
MOST_CALLS_IN_A_BURST = 20
BUDGET_SECONDS = 0.3
FEWEST_BURSTS = 3
MOST_BURSTS = 10


def seconds_per_call(action: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        action()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def best_seconds(
    action: Callable[[], object],
    device: torch.device,
    team: Team | None = None,
    after_burst: Callable[[], object] = lambda: None,
) -> float:
    """The time of a call in the fastest of several bursts. Call `action` once before, to warm up.

    `team` has the ranks that take part, which must all make the same number of calls.
    """
    once = seconds_per_call(action, device)
    if team:
        once = team.decide("seconds", once, max)
    calls = 1  # on a CPU, the shorter a burst is, the more likely it is to run undisturbed
    if device.type == "cuda":
        calls = min(max(int(BURST_SECONDS / once), 1), MOST_CALLS_IN_A_BURST)
    bursts = min(max(int(BUDGET_SECONDS / (once * calls)), FEWEST_BURSTS), MOST_BURSTS)
    times = []
    for _ in range(bursts):
        times.append(seconds_per_call(action, device, calls))
        after_burst()
    return min(times)
