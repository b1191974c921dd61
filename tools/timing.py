"""How the benchmarks measure."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module

import torch
from torch.profiler import ProfilerActivity, profile


def kernel_ms(call: Callable[[], object], repeats: int) -> dict[str, float]:
    """The mean time that one call spends in each kernel, longest first. Warm up before."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    totals: Counter[str] = Counter()
    for event in trace.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            totals[event.name] += event.device_time
    return {name: micros / 1000 / repeats for name, micros in totals.most_common()}


def wall_ms(call: Callable[[], object], repeats: int, rounds: int = 3) -> float:
    """The time of one call among several queued back to back: the median of a few rounds."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000 / repeats)
    return statistics.median(times)


def machine(*libraries: str) -> dict[str, str]:
    """The card and the versions that a figure depends on."""
    versions = {name: import_module(name).__version__ for name in ("torch", "triton", *libraries)}
    return {"gpu": torch.cuda.get_device_name(), **versions}
