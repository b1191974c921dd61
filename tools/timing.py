"""How the benchmarks measure."""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.profiler import ProfilerActivity, profile

NOT_FINITE = "A loss or a gradient is not finite. A GPU is faster on NaNs, so the times are void."


def require(parser: argparse.ArgumentParser, *modules: str) -> None:
    """A GPU, and those modules."""
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if missing := [name for name in modules if not find_spec(name)]:
        parser.error(f"this needs {', '.join(missing)}. See --help")


def require_finite(results: Iterable[torch.Tensor | float]) -> None:
    if not all(torch.as_tensor(result).isfinite().all() for result in results):
        sys.exit(NOT_FINITE)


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
