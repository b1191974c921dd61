"""Knowing a source of training data by its content, wherever its files are."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mamba2_megatron.data.corpus import Corpus


@dataclass(frozen=True)
class SourceRecord:
    """What checkpoints and run folders keep of a source. They store these fields by name."""

    prefix: str  # as it was last given; this and the next only help to find the files again
    prefix_from_run_dir: str | None
    tokens: int
    documents: int
    content: str  # a digest of evenly spaced stretches of the tokens
    digest: str | None = None  # of all the tokens, if `m2m prepare` recorded one
    row_length: int | None = None

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        return cls(
            prefix=corpus.name,
            prefix_from_run_dir=None,
            tokens=corpus.token_count,
            documents=corpus.document_count,
            content=corpus.survey.digest,
            digest=corpus.digest,
            row_length=corpus.row_length,
        )

    @property
    def outline(self) -> tuple[int, int, str]:
        """What is known of every source, whichever release or tool made its files."""
        return self.tokens, self.documents, self.content

    def has_same_content(self, other: Self) -> bool:
        """As far as can be told: older files and other tools' have no digest of all tokens."""
        return self.outline == other.outline and (
            self.digest == other.digest or None in (self.digest, other.digest)
        )

    def sample_count(self, seq_len: int) -> int:
        return sample_count(self.tokens, self.row_length, seq_len)


def equal_pairs(
    left: Sequence[SourceRecord], right: Sequence[SourceRecord]
) -> list[tuple[int, int]]:
    """Each index of `left` with each of `right` that has the same content. Mixes can be large."""
    by_outline = defaultdict(list)
    for j, source in enumerate(right):
        by_outline[source.outline].append(j)
    return [
        (i, j)
        for i, source in enumerate(left)
        for j in by_outline[source.outline]
        if source.has_same_content(right[j])
    ]


def match_sources(now: Sequence[SourceRecord], before: Sequence[SourceRecord]) -> dict[int, int]:
    """For each index of `now` whose content is in `before`, its index there. None is used twice."""

    def doubt(pair: tuple[int, int]) -> tuple[bool, bool]:
        new, old = now[pair[0]], before[pair[1]]
        return new.digest != old.digest, new.prefix != old.prefix

    matches: dict[int, int] = {}
    used = set()
    for i, j in sorted(equal_pairs(now, before), key=doubt):
        if i not in matches and j not in used:
            matches[i] = j
            used.add(j)
    return matches


def short_names(prefixes: Sequence[str]) -> list[str]:
    """File names, or whole prefixes if those would clash."""
    names = [Path(prefix).name for prefix in prefixes]
    return names if len(set(names)) == len(names) else list(prefixes)


def sample_stride(row_length: int | None, seq_len: int) -> int:
    """Tokens from one sample's start to the next. Ready-made samples of this length stay whole."""
    return seq_len + 1 if row_length == seq_len + 1 else seq_len


def sample_count(tokens: int, row_length: int | None, seq_len: int) -> int:
    return (tokens - seq_len - 1) // sample_stride(row_length, seq_len) + 1
