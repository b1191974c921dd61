"""What checkpoints need to know of the processes that save and load them together."""

from collections.abc import Callable
from typing import Any, Protocol


class RankGroup(Protocol):
    rank: int
    size: int

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's JSON-able value, by rank. Safe to call beside training, from a thread."""

    def decide(self, topic: str, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls its `judge` on what `gather` would return, and all get only the answer."""


class _Alone:
    rank = 0
    size = 1

    def gather(self, topic: str, value: Any) -> list[Any]:
        return [value]

    def decide(self, topic: str, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        return judge([value])


ALONE: RankGroup = _Alone()
