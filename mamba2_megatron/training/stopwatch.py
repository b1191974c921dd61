"""The time that a rank spends on its own work, without the time that it waits for other ranks.

Every rank takes as long over a step as the slowest does, so only this can tell which that is.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.training.cuda_graph import GraphBackend, SegmentedCudaGraph, Work

# Each span costs a GPU two events. A step with more spans times every n-th, and takes turns.
MOST_TIMED_SPANS = 32


class Stopwatch:
    """Times the spans between collectives: on a GPU by its stream's clock, with no wait.

    It runs only between `begin` and `seconds`, and only if there are other `ranks` to compare with.
    """

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device = device
        self._is_wanted = ranks > 1
        self._in_step = False
        self._steps = 0
        self._spans = 0
        self._stride = 1
        self._marks: list[Any] = []  # the start and the end of each span that is timed
        self.is_running = False

    def begin(self) -> None:
        if self._device.type == "cuda":
            self._stride = max(1, math.ceil(self._spans / MOST_TIMED_SPANS))
        self._in_step = self._is_wanted
        self._steps += 1
        self._spans = 0
        self._marks = []
        self.is_running = False
        self.resume()

    def resume(self, *_: object) -> None:
        """It ignores arguments, so that it can be a module's hook. So does `pause`."""
        if self._in_step and not self.is_running:
            self.is_running = True
            self._spans += 1
            self._mark()

    def pause(self, *_: object) -> None:
        if self.is_running:
            self.is_running = False
            self._mark()

    def seconds(self) -> float:
        """Call once the device has finished the step's passes."""
        self._in_step = False
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._device.type == "cuda":
            return self._stride * sum(start.elapsed_time(end) for start, end in spans) / 1000
        return sum(end - start for start, end in spans)

    def _mark(self) -> None:
        if self._device.type != "cuda":
            self._marks.append(time.perf_counter())
        elif (self._spans + self._steps) % self._stride == 0:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()


class TimedGraph(SegmentedCudaGraph):
    """Runs the stopwatch in the passes, except in what they run eagerly, as every collective is."""

    def __init__(self, backend: GraphBackend, stopwatch: Stopwatch) -> None:
        super().__init__(backend)
        self._stopwatch = stopwatch

    def call(self, work: Work, given: Tensor | None) -> Tensor | None:
        self._stopwatch.resume()
        result = super().call(work, given)
        self._stopwatch.pause()
        return result

    def run_eagerly(self, action: Callable[..., object], *tensors: Tensor) -> None:
        super().run_eagerly(partial(_run_paused, self._stopwatch, action), *tensors)


def _run_paused(stopwatch: Stopwatch, action: Callable[..., object], *tensors: Tensor) -> None:
    was_running = stopwatch.is_running
    stopwatch.pause()
    action(*tensors)
    if was_running:
        stopwatch.resume()
