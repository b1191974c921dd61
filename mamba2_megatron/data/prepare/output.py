"""Write token files so that a kill at any moment loses little and leaves nothing half made.

All work happens in PREFIX.unfinished/:

1. megatron-core's builder writes documents into a numbered segment. It keeps its index in
   memory, so segments are short. A segment counts once its bookmark, N.json, exists.
2. The segments are joined in joining/, which is then renamed ready/.
3. The files in ready/ move to their places, with PREFIX.idx last.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mamba2_megatron.data.checksums import BLOCK_BYTES, block_checksums, digest_tokens, join_digests
from mamba2_megatron.data.megatron_format import Index, join_indexes
from mamba2_megatron.data.prepare.encode import Encoded
from mamba2_megatron.data.token_files import (
    BIN,
    CHECKSUMS,
    INDEX,
    RECORD,
    TOKENIZER,
    Record,
    beside,
)
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.disk import sync

_SIDES = ("train", "valid")
_FILES = (BIN, CHECKSUMS, TOKENIZER, RECORD, INDEX)  # in the order of their appearance


@dataclass(frozen=True)
class Bookmark:
    """How far the work had come at the end of a segment."""

    settings: str  # digests of the options, and of the inputs up to and including `input`
    inputs: str
    input: int
    next_row: int
    tally: dict[str, int]  # see Record.tally


class Output:
    def __init__(self, folder: Path, train: Path, valid: Path, tokenizer: TokenizerRecord) -> None:
        self._folder = folder
        self._prefixes = {"train": train, "valid": valid}
        self._tokenizer = tokenizer
        self._segment = 0
        self._builders: dict[str, Any] = {}
        self.unsaved_documents = 0

    def resume(self, still_holds: Callable[[Bookmark], bool]) -> Bookmark | None:
        """Keep the segments up to the first whose bookmark no longer holds; return the last."""
        last = None
        self._segment = self.unsaved_documents = 0
        while (path := self._bookmark_path(self._segment)).exists():
            bookmark = _read_bookmark(path)
            if not still_holds(bookmark):
                break
            last = bookmark
            self._segment += 1
        self.discard(from_segment=self._segment)
        return last

    def discard(self, from_segment: int = 0) -> None:
        # Last first, so that the bookmarks left by a kill have no gap.
        for path in sorted(self._folder.glob("*.json"), reverse=True):
            if int(path.stem) >= from_segment:
                path.unlink()
        if from_segment == 0:
            shutil.rmtree(self._folder / "joining", ignore_errors=True)

    def holds_work(self) -> bool:
        return self._bookmark_path(0).exists() or (self._folder / "ready").exists()

    def add(self, encoded: Encoded) -> None:
        if not self._builders:
            self._builders = {side: self._new_builder(side) for side in _SIDES}
        start = 0
        for length, held_out in zip(encoded.lengths, encoded.held_out, strict=True):
            document = encoded.tokens[start : start + length]
            self._builders["valid" if held_out else "train"].add_document(document, [length])
            start += length
        self.unsaved_documents += len(encoded.lengths)

    def save(self, bookmark: Bookmark) -> None:
        """End the segment."""
        for side in _SIDES:
            prefix = self._segment_prefix(self._segment, side)
            builder = self._builders.pop(side, None) or self._new_builder(side)
            builder.finalize(str(beside(prefix, INDEX)))
            sync(beside(prefix, BIN), beside(prefix, INDEX))
        draft = self._folder / "bookmark"
        draft.write_text(json.dumps(asdict(bookmark)))
        sync(draft, self._folder)
        draft.replace(self._bookmark_path(self._segment))
        self._segment += 1
        self.unsaved_documents = 0

    def close(self) -> None:
        builders, self._builders = self._builders, {}
        for builder in builders.values():
            builder.data_file.close()

    def join(self, side: str, record: Record) -> Record:
        """Make one side's files out of its segments, and return its record with the counts."""
        joined = self._folder / "joining" / side
        joined.parent.mkdir(exist_ok=True)
        beside(joined, BIN).touch()
        segments = [self._segment_prefix(number, side) for number in range(self._segment)]
        size = tokens = documents = 0
        with beside(joined, BIN).open("r+b") as out:
            for segment in segments:
                # Each goes once it is copied, so that the disk need not hold the corpus twice.
                if beside(segment, BIN).exists():
                    out.seek(size)
                    with beside(segment, BIN).open("rb") as source:
                        shutil.copyfileobj(source, out, 1 << 22)
                    out.flush()
                    os.fsync(out.fileno())
                    beside(segment, BIN).unlink()
                index = Index(beside(segment, INDEX))
                size += index.bin_size
                tokens += index.bin_size // index.dtype.itemsize
                documents += len(index.lengths)
            out.truncate(size)
        with beside(joined, INDEX).open("wb") as out:
            join_indexes([beside(segment, INDEX) for segment in segments], out)
        digest = _write_checksums(joined)
        record = replace(record, tokens=tokens, documents=documents, digest=digest)
        beside(joined, RECORD).write_text(record.to_json())
        beside(joined, TOKENIZER).write_text(self._tokenizer.definition, encoding="utf-8")
        sync(*(beside(joined, suffix) for suffix in _FILES))
        return record

    def make_ready(self, replacing: Collection[Path]) -> None:
        """Only now that the new files are whole do the old ones go."""
        for suffix in reversed(_FILES):
            for prefix in replacing:
                beside(prefix, suffix).unlink(missing_ok=True)
        (self._folder / "joining").replace(self._folder / "ready")

    def publish(self) -> None:
        """Move ready files into place, if there are any: this run's, or a killed one's."""
        ready = self._folder / "ready"
        if not ready.exists():
            return
        for path in self._folder.glob("[0-9]*"):
            path.unlink()
        for side in reversed(_SIDES):
            for suffix in _FILES:
                if (path := beside(ready / side, suffix)).exists():
                    path.replace(beside(self._prefixes[side], suffix))
        sync(self._folder.parent)
        ready.rmdir()

    def _bookmark_path(self, segment: int) -> Path:
        return self._folder / f"{segment:08d}.json"

    def _segment_prefix(self, segment: int, side: str) -> Path:
        return self._folder / f"{segment:08d}-{side}"

    def _new_builder(self, side: str) -> Any:
        # On import it warns about each optional GPU library that is missing.
        with warnings.catch_warnings(action="ignore"):
            from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

        path = beside(self._segment_prefix(self._segment, side), BIN)
        return IndexedDatasetBuilder(str(path), DType.optimal_dtype(self._tokenizer.vocab_size))


def _read_bookmark(path: Path) -> Bookmark:
    try:
        return Bookmark(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):  # damaged, or another release's: it fits no command
        return Bookmark(settings="", inputs="", input=0, next_row=1, tally={})


def _write_checksums(prefix: Path) -> str:
    """Read the finished .bin once, for its checksums and its digest, which is returned."""
    dtype = Index(beside(prefix, INDEX)).dtype
    digest, position = join_digests([]), 0
    with beside(prefix, BIN).open("rb") as source, beside(prefix, CHECKSUMS).open("wb") as out:
        while data := source.read(8 * BLOCK_BYTES):
            out.write(block_checksums(data))
            tokens = np.frombuffer(data, dtype)
            digest = join_digests([(digest, position), (digest_tokens(tokens), len(tokens))])
            position += len(tokens)
    return digest
