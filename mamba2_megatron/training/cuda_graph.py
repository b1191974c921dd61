"""Record the kernels of some passes once, and replay them without Python.

The host takes longer to launch a small model's kernels than the GPU takes to run them.
"""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Action = Callable[[], object]
Work = Callable[[Tensor | None], Tensor | None]


class GraphBackend(Protocol):
    """All that touches CUDA. The tests put a CPU's in its place, to check the order of events."""

    def recording(self) -> AbstractContextManager[None]:
        """Around all the graphs that share one pool of memory."""

    def begin(self) -> None:
        """From now on, kernels are captured and do not run."""

    def end(self) -> Action:
        """Return what replays the kernels since `begin`."""

    def borrow(self, t: Tensor) -> Tensor:
        """The memory of a tensor but not its ownership, so that later graphs can reuse it."""


class CudaGraphs:
    @contextmanager
    def recording(self) -> Iterator[None]:
        # The pool cannot reuse what eager passes have cached, so that is given back first.
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and the checkpoint writer call CUDA from their own threads.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Action:
        graph = self._graph
        del self._graph  # or it would keep the pool alive
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # two cuts in a row
            graph.capture_end()
        return graph.replay

    def borrow(self, t: Tensor) -> Tensor:
        address = t.detach()[None].view(torch.uint8).__cuda_array_interface__
        lender = SimpleNamespace(__cuda_array_interface__=address)
        return torch.as_tensor(lender, device=t.device).view(t.dtype)[0]


class _Replay(NamedTuple):
    given: Tensor | None
    actions: list[Action]
    result: Tensor | None


class SegmentedCudaGraph:
    """A sequence of calls as CUDA graphs, cut wherever something must run eagerly.

    The graphs share one pool of memory, which is safe because they always run in the same order.
    Every tensor that they read from outside must stay at its address.
    """

    def __init__(self, backend: GraphBackend) -> None:
        self._backend = backend
        self._calls: list[tuple[Work, Tensor | None]] = []
        self._replays: deque[_Replay] = deque()
        self._actions: list[Action] | None = None  # of the call that is being recorded

    @property
    def is_recorded(self) -> bool:
        return bool(self._replays)

    def reset(self) -> None:
        self._calls.clear()
        self._replays.clear()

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
        with self._backend.recording():
            self._replays.extend(self._record(*call) for call in self._calls)
        self._calls.clear()

    def run_eagerly(self, action: Callable[..., object], *tensors: Tensor) -> None:
        """Call `action(*tensors)` now or, while recording, at this point of every replay."""
        if self._actions is None:
            action(*tensors)
            return
        self._actions.append(self._backend.end())
        self._actions.append(partial(action, *map(self._backend.borrow, tensors)))
        self._backend.begin()

    def _record(self, work: Work, given: Tensor | None) -> _Replay:
        actions = self._actions = []
        self._backend.begin()
        try:
            result = work(given)
        finally:
            self._actions = None
            actions.append(self._backend.end())
        return _Replay(given, actions, None if result is None else self._backend.borrow(result))
