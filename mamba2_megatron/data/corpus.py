"""A corpus: documents laid end to end as one stream of tokens, wherever they are stored."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from mamba2_megatron.data.tokenizer import TokenizerRecord

_PROBES = 128
_PROBE_TOKENS = 32_768


class Part(ABC):
    """A stretch of whole documents. Positions count tokens from its start."""

    token_count: int
    document_count: int
    row_length: int | None = None  # set if it holds ready-made samples in place of documents

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...

    def indexed_starts(self, start: int, stop: int) -> list[int]:
        """Where its index, if it has one, says that documents begin."""
        return []

    def check_unchanged(self) -> None:
        """Raise UserError if what holds its tokens has changed since it was opened."""
        return


@dataclass(frozen=True)
class Survey:
    """What evenly spaced stretches of a corpus hold. They cover all of a small one."""

    digest: str
    lowest_id: int
    highest_id: int


class Corpus:
    def __init__(
        self,
        name: str,
        parts: Sequence[Part],
        tokenizer: TokenizerRecord | None,
        digest: str | None = None,
        end_token_marks_documents: bool = True,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.digest = digest  # of all its tokens, if `m2m prepare` recorded one
        # False if the end token also occurs within documents, as after each turn of a chat.
        self.end_token_marks_documents = end_token_marks_documents
        self.token_count = sum(part.token_count for part in parts)
        self.document_count = sum(part.document_count for part in parts)
        self.row_length = parts[0].row_length
        self._parts = parts
        self._edges = [0, *accumulate(part.token_count for part in parts)]

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop`, as int64."""
        pieces = [self._parts[i].read(a, b) for i, a, b in overlaps(self._edges, start, stop)]
        return np.concatenate(pieces, dtype=np.int64)

    def indexed_starts(self, start: int, stop: int) -> list[int]:
        """Where the index says that documents begin, counted from `start`."""
        return [
            self._edges[i] + position - start
            for i, a, b in overlaps(self._edges, start, stop)
            for position in self._parts[i].indexed_starts(a, b)
        ]

    def check_unchanged(self) -> None:
        """Raise UserError if one of its files was rewritten, or replaced by other content."""
        for part in self._parts:
            part.check_unchanged()

    @cached_property
    def survey(self) -> Survey:
        digest, lowest, highest = hashlib.sha256(), [], []
        for start, stop in spread(self.token_count, _PROBES, _PROBE_TOKENS):
            tokens = self.read(start, stop)
            digest.update(tokens.astype("<i4").tobytes())
            lowest.append(int(tokens.min()))
            highest.append(int(tokens.max()))
        return Survey(digest.hexdigest()[:16], min(lowest), max(highest))


def spread(size: int, count: int, length: int) -> list[tuple[int, int]]:
    """The start and stop of at most `count` stretches of `length`, evenly spaced over `size`."""
    step = max(length, -(-size // count))
    return [(start, min(start + length, size)) for start in range(0, size, step)]


def overlaps(edges: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range where pieces meet, piece i being `edges[i]` up to `edges[i + 1]`.

    Yields each piece's number, and the start and stop within it.
    """
    while start < stop:
        i = bisect_right(edges, start) - 1
        end = min(stop, edges[i + 1])
        yield i, start - edges[i], end - edges[i]
        start = end
