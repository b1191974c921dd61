"""Record the kernels of some passes once, and replay them without Python.

The host takes longer to launch a small model's kernels than the GPU takes to run them.
"""

import gc
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

Action = Callable[[], object]
Work = Callable[[Tensor | None], Tensor | None]


class _Replay(NamedTuple):
    given: Tensor | None
    actions: list[Action]
    result: Tensor | None


class Recording:
    """A sequence of calls as CUDA graphs, cut wherever the host has something to do.

    The graphs share one pool of memory, which is safe because they always run in the same order.
    Every tensor that they read from outside must stay at its address.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[Work, Tensor | None]] = []
        self._replays: deque[_Replay] = deque()
        self._actions: list[Action] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def call(self, work: Work, given: Tensor | None) -> Tensor | None:
        """`work(given)`. After `record`, the calls must repeat those before it, round and round."""
        if not self._replays:
            self._calls.append((work, given))
            return work(given)
        replay = self._replays[0]
        self._replays.rotate(-1)
        if given is not None and replay.given is not None and not given.is_set_to(replay.given):
            replay.given.detach().copy_(given)
        for action in replay.actions:
            action()
        # A later graph may write there while the result is still being sent.
        return None if replay.result is None else replay.result.clone()

    def record(self) -> None:
        """Nothing runs on the device. The calls so far have compiled all that they need."""
        # The pool cannot reuse what eager passes have cached, so that is given back first.
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._replays.extend(self._record(*call) for call in self._calls)
        self._calls.clear()

    def on_host(self, action: Callable[..., object], *tensors: Tensor) -> None:
        """Call `action(*tensors)` now or, while recording, at this point of every replay."""
        if self._graph is None:
            action(*tensors)
            return
        self._end()
        self._actions.append(partial(action, *map(_borrow, tensors)))
        self._begin()

    @property
    def is_recorded(self) -> bool:
        return bool(self._replays)

    def _record(self, work: Work, given: Tensor | None) -> _Replay:
        self._actions = []
        self._begin()
        try:
            result = work(given)
        finally:
            self._end()
        return _Replay(given, self._actions, None if result is None else _borrow(result))

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and the checkpoint writer call CUDA from their own threads.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        assert graph is not None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # two cuts in a row
            graph.capture_end()
        self._actions.append(graph.replay)


def _borrow(t: Tensor) -> Tensor:
    """The memory of a tensor but not its ownership, so later graphs can reuse it."""
    address = t.detach()[None].view(torch.uint8).__cuda_array_interface__
    lender = SimpleNamespace(__cuda_array_interface__=address)
    return torch.as_tensor(lender, device=t.device).view(t.dtype)[0]
