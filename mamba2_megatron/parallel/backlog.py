"""Weight gradients that wait for a collective to run beside."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class Backlog:
    """Matmuls that nothing later in the backward pass reads. They are launched oldest first."""

    def __init__(self, enabled: bool = False) -> None:
        self._enabled = enabled
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_open = False

    def __len__(self) -> int:
        return len(self._waiting)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Around a backward pass. Outside it, nothing waits."""
        self._is_open = self._enabled
        try:
            yield
            self.launch()
        finally:
            self._is_open = False
            self._waiting.clear()

    def add(self, matmul: Callable[[], None]) -> None:
        if self._is_open:
            self._waiting.append(matmul)
        else:
            matmul()

    @torch.no_grad()
    def launch(self, *, leaving: int = 0) -> None:
        while len(self._waiting) > leaving:
            self._waiting.popleft()()
