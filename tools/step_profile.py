"""Where a GPU's time goes in one step: compute, communication that nothing hides, and idling."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.profiler import ProfilerActivity, profile

Interval = tuple[float, float]  # in microseconds

TRANSFER_KERNEL = "emulated_transfer"
LAUNCH_GAP = 10  # microseconds. A shorter pause belongs to the launch of the next kernel


def profile_step(take_step: Callable[[], object], trace: Path | None = None) -> dict[str, float]:
    """The profiler slows the host, so the idle time is an upper bound."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        take_step()
    with TemporaryDirectory() as folder:
        path = trace or Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    compute: list[Interval] = []
    transfers: list[Interval] = []
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kind = transfers if event["name"] == TRANSFER_KERNEL else compute
            kind.append((event["ts"], event["ts"] + event["dur"]))
    return divide(compute, transfers)


def divide(compute: list[Interval], transfers: list[Interval]) -> dict[str, float]:
    """In seconds. The first three add up to the time from the first kernel to the last."""
    starts, ends = zip(*compute, *transfers, strict=True)
    computing, busy = _covered(compute), _covered(compute + transfers)
    return {
        "compute_s": computing / 1e6,
        "exposed_communication_s": (busy - computing) / 1e6,
        "idle_s": (max(ends) - min(starts) - busy) / 1e6,
        "all_communication_s": sum(end - start for start, end in transfers) / 1e6,
    }


def _covered(intervals: Iterable[Interval]) -> float:
    total, reached = 0.0, -float("inf")
    for start, end in sorted(intervals):
        if end > reached:
            total += end - (reached if start - reached < LAUNCH_GAP else start)
            reached = end
    return total
