"""Sources interleaved by weight, each from its own place, and going on from one mix to another."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np

from mamba2_megatron.data.cursor import Cursor, convert_length
from mamba2_megatron.data.order import mix, mix_counts
from mamba2_megatron.data.source import SourceRecord, match_sources, short_names

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mixture:
    """Which source, and which of its samples, fills each of a run's samples from `first_sample` on.

    Checkpoints and run folders store these fields by name.
    """

    first_sample: int
    weights: tuple[int, ...]
    cursors: tuple[Cursor, ...]  # one for each weight, as they stand at `first_sample`
    dropped: tuple[Cursor, ...] = ()  # sources of earlier mixtures, in case they come back

    @classmethod
    def from_start(
        cls, sources: Sequence[SourceRecord], weights: Sequence[int], seq_len: int, seed: int
    ) -> Self:
        cursors = (Cursor(source, seq_len, i, ((0, seed),)) for i, source in enumerate(sources))
        return cls(0, tuple(weights), tuple(cursors))

    @property
    def seq_len(self) -> int:
        return self.cursors[0].seq_len

    @property
    def sources(self) -> list[SourceRecord]:
        return [cursor.source for cursor in self.cursors]

    @property
    def names(self) -> list[str]:
        return short_names([source.prefix for source in self.sources])

    def locate(self, samples: Iterable[int]) -> Iterator[tuple[int, int]]:
        """For each of the run's `samples`: an index into `cursors`, and a sample of that source."""
        before = mix_counts(self.first_sample, self.weights)
        for sample in samples:
            index, taken = mix(sample, self.weights)
            cursor = self.cursors[index]
            yield index, cursor.sample_at(cursor.position + taken - before[index])

    def advanced_to(self, sample: int) -> Self:
        """The same order, as it stands once the run has read up to `sample`."""
        counts = zip(
            self.cursors,
            mix_counts(self.first_sample, self.weights),
            mix_counts(sample, self.weights),
            strict=True,
        )
        cursors = (replace(c, position=c.position + after - before) for c, before, after in counts)
        return replace(self, first_sample=sample, cursors=tuple(cursors))

    def epochs(self, with_dropped: bool = False) -> dict[str, float]:
        """How many times each source has been read, before `first_sample`."""
        cursors = (*self.dropped, *self.cursors) if with_dropped else self.cursors
        names = short_names([cursor.source.prefix for cursor in cursors])
        return {name: cursor.epochs for name, cursor in zip(names, cursors, strict=True)}

    def with_sources(self, sources: Sequence[SourceRecord]) -> Self:
        """The same order, with newer records of the same sources."""
        pairs = zip(self.cursors, sources, strict=True)
        return replace(self, cursors=tuple(replace(c, source=source) for c, source in pairs))

    def changed_to(self, wanted: Self) -> Self:
        """The sources, weights, length and seed of `wanted`, each source going on from here.

        Logs what that means for text that was read already.
        """
        known = (*self.cursors, *self.dropped)
        matches = match_sources(wanted.sources, [cursor.source for cursor in known])
        kept = set(matches.values())
        dropped = tuple(cursor for j, cursor in enumerate(known) if j not in kept)
        cursors = [
            _go_on(known[matches[i]], cursor) if i in matches else _begin(cursor, dropped)
            for i, cursor in enumerate(wanted.cursors)
        ]
        weights = wanted.weights
        by_old_index = {j: weights[i] for i, j in matches.items()}
        if len(matches) == len(cursors) and by_old_index == dict(enumerate(self.weights)):
            # Listing the same mixture in another order must not interleave it differently.
            cursors = [cursors[i] for i in sorted(matches, key=matches.__getitem__)]
            weights = self.weights
        first_sample = convert_length(self.first_sample, self.seq_len, wanted.seq_len)
        return type(self)(first_sample, weights, tuple(cursors), dropped)


def _go_on(before: Cursor, wanted: Cursor) -> Cursor:
    source = replace(wanted.source, digest=wanted.source.digest or before.source.digest)
    before = replace(before, source=source)
    if share_read := before.epochs % 1:
        if before.seq_len != wanted.seq_len:
            logger.warning(
                "%s was read in samples of %d tokens, and is cut and shuffled anew for %d. Until "
                "its epoch ends, about %s of the text will repeat what this epoch has read.",
                source.prefix,
                before.seq_len,
                wanted.seq_len,
                _percent(share_read),
            )
        elif before.seed != wanted.seed:
            logger.info(
                "The new seed shuffles only the unread samples of %s, so 0%% will repeat.",
                source.prefix,
            )
    return before.with_seq_len(wanted.seq_len).with_seed(wanted.seed)


def _begin(new: Cursor, dropped: Sequence[Cursor]) -> Cursor:
    replaced = [c for c in dropped if c.source.prefix == new.source.prefix and c.position]
    if not replaced:
        return new
    logger.warning(
        "%s holds other tokens than before, so it is read from the start, as a new source. Of any "
        "text that it has kept, about %s will repeat.",
        new.source.prefix,
        _percent(min(sum(cursor.epochs for cursor in replaced), 1)),
    )
    # After a small edit, the old shuffle would bring back the very samples that were read.
    used = {cursor.stream for cursor in replaced}
    return replace(new, stream=next(stream for stream in count(new.stream) if stream not in used))


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 3, fractional=False, trim="-") + "%"
