"""Megatron's .bin and .idx, read and joined in memory that does not grow with the corpus.

The .bin holds the tokens of all sequences, end to end. The .idx holds a header, each sequence's
length (int32) and byte offset (int64), and each document's first sequence (int64), closed by the
number of sequences. megatron-core's own reader takes seconds to import and cannot read a .bin that
was cut into slices, as Pythia's is.
"""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mamba2_megatron.data.checksums import BLOCK_BYTES, CHECKSUM_TYPE, block_checksums
from mamba2_megatron.data.corpus import Part, overlaps, spread
from mamba2_megatron.data.watched_file import WatchedFile
from mamba2_megatron.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document edges
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SPOT_CHECKS = 16
# What is read again of a file that has a new time. It covers all of one with up to 2**25 tokens.
_RECHECK_STRETCHES = 32
_RECHECK_STRETCH_TOKENS = 1 << 20


class _Column:
    """An array of integers in a file, read when it is indexed."""

    def __init__(self, file: WatchedFile, offset: int, dtype: str, count: int) -> None:
        self._file = file
        self._offset = offset
        self._dtype = np.dtype(dtype)
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, i: int) -> int:
        return int.from_bytes(self._bytes(i, i + 1), "little", signed=True)

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self._bytes(start, stop), self._dtype)

    def _bytes(self, start: int, stop: int) -> bytes:
        width = self._dtype.itemsize
        return self._file.read(self._offset + start * width, self._offset + stop * width)


class Index:
    """An .idx file, of which only the entries that are asked for are read."""

    def __init__(self, path: Path) -> None:
        self.file = file = WatchedFile(path)
        header = file.read(0, min(_HEADER.size, file.size)).ljust(_HEADER.size, b"\xff")
        magic, version, self.type_code, count, edge_count = _HEADER.unpack(header)
        if (magic, version) != (_MAGIC, _VERSION) or self.type_code not in _TOKEN_TYPES:
            raise UserError(f"{path} is no Megatron index of tokens. Make it with m2m prepare.")
        expected = _HEADER.size + 12 * count + 8 * edge_count
        if file.size != expected:
            raise UserError(
                f"{path} has {file.size:,} bytes, but its header calls for {expected:,}. "
                "Copy or prepare it again."
            )
        self.dtype = np.dtype(_TOKEN_TYPES[self.type_code])
        self.lengths = _Column(file, _HEADER.size, "<i4", count)
        self.offsets = _Column(file, _HEADER.size + 4 * count, "<i8", count)
        self._first_sequences = _Column(file, _HEADER.size + 12 * count, "<i8", edge_count)
        # Pythia's preshuffled files mark no documents: each sequence is a ready-made sample.
        self.row_length = self.lengths[0] if count and edge_count < 2 else None
        self.document_count = count if self.row_length else self._documents_before(count)
        self.bin_size = self.end_of(count - 1) if count else 0

        ends = (self.end_of(i - 1) if i else 0 for i in self.spots())
        if any(end != self.offsets[i] for end, i in zip(ends, self.spots(), strict=True)):
            raise UserError(f"{path} is damaged: its lengths and offsets disagree. Copy it again.")

    def document_offsets(self, start: int, stop: int) -> list[int]:
        """The bytes of the .bin, from `start` up to `stop`, at which documents begin."""
        first = bisect_left(self.offsets, start)
        last = _bisect_near(self.offsets, stop, first)
        offsets = self.offsets.read(first, last)
        if self.row_length:
            return offsets.tolist()
        first_document = self._documents_before(first)
        last_document = _bisect_near(self._first_sequences, last, first_document)
        return offsets[self._first_sequences.read(first_document, last_document) - first].tolist()

    def _documents_before(self, sequence: int) -> int:
        edges = self._first_sequences
        # In most files each document is one sequence, which spares the search.
        if 0 < sequence < len(edges) and edges[sequence - 1] < sequence <= edges[sequence]:
            return sequence
        return bisect_left(edges, sequence)

    def end_of(self, sequence: int) -> int:
        return self.offsets[sequence] + self.lengths[sequence] * self.dtype.itemsize

    def spots(self) -> list[int]:
        """A few sequences to check, from the first to the last."""
        count = len(self.lengths)
        return np.linspace(0, count - 1, min(count, _SPOT_CHECKS), dtype=np.int64).tolist()


def _bisect_near(column: _Column, value: int, start: int) -> int:
    """`bisect_left`, in few reads when the answer lies just after `start`."""
    reach = 1
    while start + reach < len(column) and column[start + reach] < value:
        reach *= 2
    return bisect_left(column, value, start, min(start + reach, len(column)))


class TokenFile(Part):
    """An index with its .bin, or with the byte slices that make up its .bin.

    With checksums, which verify every read, its files may be touched or replaced by copies while
    in use. The record is only watched: its digest tells a new preparation, with new checksums,
    from a copy.
    """

    def __init__(
        self,
        index_path: Path,
        bin_paths: Sequence[Path],
        checksums_path: Path | None = None,
        record_path: Path | None = None,
    ) -> None:
        self._index = Index(index_path)
        self._bins = [WatchedFile(path) for path in bin_paths]
        self._edges = [0, *accumulate(file.size for file in self._bins)]
        size = self._index.bin_size
        if self._edges[-1] != size:
            holder = bin_paths[0] if len(bin_paths) == 1 else f"its {len(bin_paths)} .bin slices"
            raise UserError(
                f"{index_path} describes {size:,} bytes of tokens, but there are "
                f"{self._edges[-1]:,} in {holder}. A file is cut short, missing or from another "
                "corpus: copy or prepare it again."
            )
        self._checksums = WatchedFile(checksums_path) if checksums_path else None
        if self._checksums and self._checksums.size != _checksum_bytes(size):
            raise UserError(
                f"{checksums_path} is cut short or from another corpus. Copy it again with "
                f"{bin_paths[0].name}."
            )
        self._width = self._index.dtype.itemsize
        self.token_count = size // self._width
        self.document_count = self._index.document_count
        self.row_length = self._index.row_length

        self._record = WatchedFile(record_path) if checksums_path and record_path else None
        companions = [file for file in (self._index.file, self._checksums, self._record) if file]
        self._files = [*self._bins, *companions]
        for file in self._files:
            file.may_be_touched = self._checksums is not None
        self._samples = {file: file.sample_checksum() for file in companions if file.may_be_touched}

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop = start * self._width, stop * self._width
        if self._checksums is None:
            return np.frombuffer(self._bytes(start, stop), self._index.dtype)
        first = start - start % BLOCK_BYTES
        last = min(stop + -stop % BLOCK_BYTES, self._index.bin_size)
        blocks = self._bytes(first, last)
        recorded = self._checksums.read(_checksum_bytes(first), _checksum_bytes(last))
        if block_checksums(blocks) != recorded:
            raise UserError(
                f"{self._bins[0].path} has changed since it was prepared: bytes {first:,} to "
                f"{last:,} do not match {self._checksums.path.name}. Copy both again, or run "
                "m2m prepare with --overwrite."
            )
        return np.frombuffer(blocks[start - first : stop - first], self._index.dtype)

    def _bytes(self, start: int, stop: int) -> bytes:
        return b"".join(self._bins[i].read(a, b) for i, a, b in overlaps(self._edges, start, stop))

    def indexed_starts(self, start: int, stop: int) -> list[int]:
        offsets = self._index.document_offsets(start * self._width, stop * self._width)
        return [offset // self._width for offset in offsets]

    def check_unchanged(self) -> None:
        if not any(file.was_touched() for file in self._files):
            return
        # Opened anew, because the descriptors here still lead to any file that was replaced.
        try:
            again = TokenFile(
                self._index.file.path,
                [file.path for file in self._bins],
                self._checksums.path if self._checksums else None,
                self._record.path if self._record else None,
            )
        except OSError as error:
            raise UserError(f"Cannot read {error.filename} any more: {error.strerror}.") from error
        pairs = list(zip(self._files, again._files, strict=True))
        for file, now in pairs:
            if file.size != now.size or self._samples.get(file) != again._samples.get(now):
                raise file.rewritten()
        for start, stop in spread(self.token_count, _RECHECK_STRETCHES, _RECHECK_STRETCH_TOKENS):
            again.read(start, stop)
        for file, now in pairs:
            file.modified = now.modified

    def ends_documents_with(self, token: int) -> bool:
        """A spot check that the index and the tokens belong together."""
        ends = map(self._index.end_of, self._index.spots())
        expected = np.array(token).astype(self._index.dtype).tobytes()
        return all(self._bytes(end - self._width, end) == expected for end in ends)


def _checksum_bytes(token_bytes: int) -> int:
    return -(-token_bytes // BLOCK_BYTES) * CHECKSUM_TYPE.itemsize


def join_indexes(paths: Sequence[Path], out: BinaryIO) -> None:
    """Write the index of the files' tokens laid end to end, holding one of them at a time.

    Each document must be one sequence.
    """
    count = sum(len(Index(path).lengths) for path in paths)
    out.write(_HEADER.pack(_MAGIC, _VERSION, Index(paths[0]).type_code, count, count + 1))
    for index in map(Index, paths):
        out.write(index.lengths.read(0, len(index.lengths)).tobytes())
    offset = 0
    for index in map(Index, paths):
        out.write((index.offsets.read(0, len(index.offsets)) + offset).tobytes())
        offset += index.bin_size
    document = 0
    for index in map(Index, paths):
        out.write(np.arange(document, document + len(index.lengths), dtype="<i8").tobytes())
        document += len(index.lengths)
    out.write(struct.pack("<q", count))
