"""Knowing a source of training data by its content, wherever its files are."""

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

    def has_same_content(self, other: Self) -> bool:
        """As far as can be told: older files and other tools' have no digest of all tokens."""
        return (
            self.tokens == other.tokens
            and self.documents == other.documents
            and self.content == other.content
            and (self.digest == other.digest or None in (self.digest, other.digest))
        )

    def sample_count(self, seq_len: int) -> int:
        return sample_count(self.tokens, self.row_length, seq_len)


def match_sources(now: Sequence[SourceRecord], before: Sequence[SourceRecord]) -> dict[int, int]:
    """For each index of `now` whose content is in `before`, its index there. None is used twice."""
    pairs = [
        (new.digest != old.digest, new.prefix != old.prefix, i, j)  # the surest matches sort first
        for i, new in enumerate(now)
        for j, old in enumerate(before)
        if new.has_same_content(old)
    ]
    matches: dict[int, int] = {}
    for _, _, i, j in sorted(pairs):
        if i not in matches and j not in matches.values():
            matches[i] = j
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
