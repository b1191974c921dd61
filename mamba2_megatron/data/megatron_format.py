"""Megatron's .bin and .idx, read and joined in memory that does not grow with the corpus.

The .bin holds the tokens of all sequences, end to end. The .idx holds a header, each sequence's
length (int32) and byte offset (int64), and each document's first sequence (int64), closed by the
number of sequences. megatron-core's own reader takes seconds to import and cannot read a .bin that
was cut into slices, as Pythia's is.
"""

import mmap
import os
import struct
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mamba2_megatron.data.corpus import Part, overlaps
from mamba2_megatron.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document edges
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SPOT_CHECKS = 16


class Index:
    """An .idx file, mapped and not loaded."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
            magic, version, self.type_code, count, edge_count = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, _VERSION) or self.type_code not in _TOKEN_TYPES:
                raise UserError(f"{path} is no Megatron index of tokens. Make it with m2m prepare.")
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        expected = _HEADER.size + 12 * count + 8 * edge_count
        if len(mapped) != expected:
            raise UserError(
                f"{path} has {len(mapped):,} bytes, but its header calls for {expected:,}. "
                "Copy or prepare it again."
            )
        self.dtype = np.dtype(_TOKEN_TYPES[self.type_code])
        self.lengths = np.frombuffer(mapped, "<i4", count, _HEADER.size)
        self.offsets = np.frombuffer(mapped, "<i8", count, _HEADER.size + 4 * count)
        edges = np.frombuffer(mapped, "<i8", edge_count, _HEADER.size + 12 * count)
        # These arrays are unaligned, so np.searchsorted would copy them whole: use bisect.
        self.first_sequences: Any = edges[: bisect_left(edges, count)]
        # Pythia's preshuffled files mark no documents: each sequence is a ready-made sample.
        self.row_length = int(self.lengths[0]) if count and edge_count < 2 else None
        if self.row_length:
            self.first_sequences = range(count)
        self.bin_size = self.end_of(count - 1) if count else 0

        ends = (self.end_of(i - 1) if i else 0 for i in self.spots())
        if any(end != self.offsets[i] for end, i in zip(ends, self.spots(), strict=True)):
            raise UserError(f"{path} is damaged: its lengths and offsets disagree. Copy it again.")

    def end_of(self, sequence: int) -> int:
        return int(self.offsets[sequence]) + int(self.lengths[sequence]) * self.dtype.itemsize

    def spots(self) -> list[int]:
        """A few sequences to check, from the first to the last."""
        count = len(self.lengths)
        return np.linspace(0, count - 1, min(count, _SPOT_CHECKS), dtype=np.int64).tolist()


class TokenFile(Part):
    """An index with its .bin, or with the byte slices that make up its .bin."""

    def __init__(self, index_path: Path, bin_paths: Sequence[Path]) -> None:
        self._files: list[BinaryIO] = []
        self._index = Index(index_path)
        # They stay open, so a run keeps its data even if the files are replaced under it.
        self._files.extend(path.open("rb", buffering=0) for path in bin_paths)
        self._edges = [0, *accumulate(os.fstat(file.fileno()).st_size for file in self._files)]
        if self._edges[-1] != self._index.bin_size:
            holder = bin_paths[0] if len(bin_paths) == 1 else f"its {len(bin_paths)} .bin slices"
            raise UserError(
                f"{index_path} describes {self._index.bin_size:,} bytes of tokens, but there are "
                f"{self._edges[-1]:,} in {holder}. A file is cut short, missing or from another "
                "corpus: copy or prepare it again."
            )
        self._width = self._index.dtype.itemsize
        self.token_count = self._index.bin_size // self._width
        self.document_count = len(self._index.first_sequences)
        self.row_length = self._index.row_length

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def read(self, start: int, stop: int) -> np.ndarray:
        data = b""
        for i, a, b in overlaps(self._edges, start * self._width, stop * self._width):
            piece = os.pread(self._files[i].fileno(), b - a, a)
            if len(piece) != b - a:
                raise UserError(f"{self._files[i].name} shrank while in use. Restore it.")
            data += piece
        return np.frombuffer(data, self._index.dtype)

    def indexed_starts(self, start: int, stop: int) -> list[int]:
        offsets, documents = self._index.offsets, self._index.first_sequences
        first, last = (
            bisect_left(documents, position * self._width, key=offsets.item)
            for position in (start, stop)
        )
        return [offsets.item(i) // self._width for i in documents[first:last]]

    def ends_documents_with(self, token: int) -> bool:
        """A spot check that the index and the tokens belong together."""
        ends = (self._index.end_of(i) // self._width for i in self._index.spots())
        return all(self.read(end - 1, end)[0] == token for end in ends)


def join_indexes(paths: Sequence[Path], out: BinaryIO) -> None:
    """Write the index of the files' tokens laid end to end, holding one of them at a time.

    Each document must be one sequence.
    """
    count = sum(len(Index(path).lengths) for path in paths)
    out.write(_HEADER.pack(_MAGIC, _VERSION, Index(paths[0]).type_code, count, count + 1))
    for index in map(Index, paths):
        out.write(index.lengths.tobytes())
    offset = 0
    for index in map(Index, paths):
        out.write((index.offsets + offset).tobytes())
        offset += index.bin_size
    document = 0
    for index in map(Index, paths):
        out.write(np.arange(document, document + len(index.lengths), dtype="<i8").tobytes())
        document += len(index.lengths)
    out.write(struct.pack("<q", count))
