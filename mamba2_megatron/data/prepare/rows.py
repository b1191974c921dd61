"""Stream an input as blocks of rows. Parsing them is left to the workers, who share the cost."""

import io
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, BinaryIO

from zstandard import ZstdError

from mamba2_megatron.data.prepare.inputs import Input, describe, file_system
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.report import say
from mamba2_megatron.data.prepare.zstd import ZstdReader
from mamba2_megatron.errors import UserError, is_transient

LONGEST_ROW = 1 << 26  # in characters, or for Parquet in bytes
_BLOCK_CHARACTERS = 1 << 18
_TXT_DOCUMENT_CHARACTERS = 1 << 20
_PARQUET_BATCH_ROWS = 256
_PARQUET_BATCH_BYTES = 1 << 24
_PARQUET_BLOCK_BYTES = 1 << 22
_LFS_POINTER = "version https://git-lfs.github.com/spec/"


class Unread(Enum):
    """Stands in for a row that was not brought into memory."""

    TOO_LONG = 1


# A line without its end, a stretch of a .txt file, or the bytes or the null of a Parquet cell.
Row = str | bytes | Unread | None


@dataclass(frozen=True)
class Block:
    input: Input
    rows: list[tuple[int, Row]]  # each with its line or row number, from 1
    next_row: int
    bytes_read: int  # of the file so far, for the progress bar
    first_line: int  # where a row is many lines of a .txt file, the first of them

    @cached_property
    def size(self) -> int:
        # So large that the block is dealt with, and can stop the command, before more is read.
        if self.rows[-1][1] is Unread.TOO_LONG:
            return sys.maxsize
        return sum(len(row) for _, row in self.rows if isinstance(row, str | bytes))


def read_blocks(input: Input, options: Options, from_row: int = 1) -> Iterator[Block]:
    import pyarrow  # not at the top, as the workers import this module too

    row = line = 1
    try:
        with file_system(input.location).open(input.location, "rb") as file:
            for values in _values(file, input, options):
                if row == 1 and isinstance(values[0], str) and values[0].startswith(_LFS_POINTER):
                    raise UserError(
                        f"{input.location} is a Git LFS pointer, not the data. Run git lfs pull."
                    )
                rows = [
                    (number, value)
                    for number, value in enumerate(values, row)
                    if number >= from_row and (number - 1) % input.turns == input.turn
                ]
                row += len(values)
                if rows:
                    yield Block(input, rows, row, file.tell(), line)
                if input.kind == "txt" and not options.txt_lines:
                    line += values[0].count("\n")
    except (OSError, EOFError, ZstdError, pyarrow.ArrowException) as error:
        if is_transient(error):
            raise
        raise UserError(
            f"Cannot read {input.location} past row {row - 1:,}: {error}. If the file is damaged "
            "or cut short, get it again. The same command then resumes."
        ) from error
    if row == 1:
        say(f"Passed over: {input.location} (empty)")
    now = input if "://" in input.location else describe(input.location)
    if (now.size, now.version) != (input.size, input.version):
        raise UserError(
            f"{input.location} changed while the command ran. Once it is whole, the same command "
            "resumes."
        )


def find_key(keys: Iterable[str], wanted: str) -> str:
    """`wanted`, or the only key that differs from it in letter case alone."""
    keys = list(keys)
    matches = [k for k in keys if k == wanted] or [k for k in keys if k.lower() == wanted.lower()]
    if len(matches) != 1:
        raise UserError(
            f'has no field "{wanted}", but {keys!s:.200}: name the text\'s with --text-key'
        )
    return matches[0]


def _values(file: BinaryIO, input: Input, options: Options) -> Iterator[list[Any]]:
    import pyarrow

    if input.kind == "parquet":
        yield from _parquet_cells(file, input, options.text_key)
        return
    stream: Any = file
    if input.compression == "zstd":
        stream = io.BufferedReader(ZstdReader(file))
    elif input.compression:
        stream = pyarrow.CompressedInputStream(file, input.compression)
    # Bytes that are not UTF-8 pass through here, to be reported with their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        if input.kind == "txt" and not options.txt_lines:
            # A tokenizer needs far more memory than its text, so a long file is cut at line ends.
            while piece := text.read(_TXT_DOCUMENT_CHARACTERS):
                yield [piece + text.readline(_TXT_DOCUMENT_CHARACTERS)]
        else:
            yield from _lines(text)


def _lines(text: io.TextIOWrapper) -> Iterator[list[Row]]:
    while piece := text.read(_BLOCK_CHARACTERS):
        *lines, last = piece.split("\n")
        last += text.readline(LONGEST_ROW + 1 - len(last))
        if len(last) <= LONGEST_ROW or last.endswith("\n"):
            yield [*lines, last.removesuffix("\n")] if last else [*lines]
            continue
        yield [*lines, Unread.TOO_LONG]
        while last and not last.endswith("\n"):
            last = text.readline(_BLOCK_CHARACTERS)


def _parquet_cells(file: BinaryIO, input: Input, text_key: str) -> Iterator[list[Row]]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    try:
        name = find_key(table.schema_arrow.names, text_key)
    except UserError as error:
        raise UserError(f"{input.location} {error}.") from None
    column_type = table.schema_arrow.field(name).type
    if not _holds_text(column_type):
        raise UserError(
            f'{input.location} has {column_type} in its column "{name}", which is not text. Name '
            "the text's column with --text-key."
        )
    for group in range(table.num_row_groups):
        sizes = table.metadata.row_group(group)
        rows = _PARQUET_BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
        for batch in table.iter_batches(min(rows, _PARQUET_BATCH_ROWS) or 1, [group], [name]):
            # As bytes, so that a worker can report the row in which they are not UTF-8.
            cells = batch.column(0).cast(pyarrow.large_binary())
            if cells.nbytes <= _PARQUET_BLOCK_BYTES:
                yield cells.to_pylist()
                continue
            for cell in cells:  # long texts go one to a block, so that the workers share them
                too_long = cell.is_valid and cell.as_buffer().size > LONGEST_ROW
                yield [Unread.TOO_LONG if too_long else cell.as_py()]


def _holds_text(column_type: Any) -> bool:
    import pyarrow

    if pyarrow.types.is_dictionary(column_type):
        column_type = column_type.value_type
    name = str(column_type).removeprefix("large_").removesuffix("_view")
    return name in ("string", "binary", "null")
