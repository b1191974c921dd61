"""Record a micro-batch's kernels once, and replay them without Python.

The host takes longer to launch a small model's kernels than the GPU takes to run them.
"""

import gc
import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

Action = Callable[[], object]


class Recording:
    """CUDA graphs, cut wherever the host has something to do between two kernels.

    The graphs share one pool of memory, which is safe because they always run in the same order.
    Every tensor that they read from outside must stay at its address.
    """

    def __init__(self) -> None:
        self._actions: list[Action] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def record(self, work: Action) -> None:
        """Nothing runs on the device. `work` must have run before, so that it is compiled."""
        # The pool cannot reuse what eager passes have cached, so that is given back first.
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._begin()
            try:
                work()
            finally:
                self._end()

    def on_host(self, action: Callable[..., object], *tensors: Tensor) -> None:
        """Call `action(*tensors)` now or, while recording, at this point of every replay."""
        if self._graph is None:
            action(*tensors)
            return
        self._end()
        self._actions.append(partial(action, *map(_borrow, tensors)))
        self._begin()

    def replay(self) -> None:
        for action in self._actions:
            action()

    @property
    def is_recorded(self) -> bool:
        return bool(self._actions)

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
    address = t.detach().view(torch.uint8).__cuda_array_interface__
    lender = SimpleNamespace(__cuda_array_interface__=address)
    return torch.as_tensor(lender, device=t.device).view(t.dtype)
