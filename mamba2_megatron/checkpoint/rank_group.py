"""What checkpoints need to know of the processes that save and load them together."""

from typing import Any, Protocol


class RankGroup(Protocol):
    rank: int
    size: int

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's JSON-able value, by rank. Safe to call beside training, from a thread."""


class _Alone:
    rank = 0
    size = 1

    def gather(self, topic: str, value: Any) -> list[Any]:
        return [value]


ALONE: RankGroup = _Alone()
