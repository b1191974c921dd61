"""Stream an input as blocks of rows. Parsing them is left to the workers, who share the cost."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from mamba2_megatron.data.prepare.inputs import Input, file_system
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.errors import UserError

_BLOCK_CHARACTERS = 1 << 18
_BLOCK_ROWS = 256
_TXT_DOCUMENT_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Block:
    input: Input
    rows: list[tuple[int, Any]]  # each with its line or row number, from 1
    next_row: int
    bytes_read: int  # of the file so far, for the progress bar
    first_line: int  # where a row is many lines of a .txt file, the first of them


def read_blocks(input: Input, options: Options, from_row: int = 1) -> Iterator[Block]:
    import pyarrow  # not at the top, as the workers import this module too

    row = line = 1
    try:
        with file_system(input.location).open(input.location, "rb") as file:
            for values in _values(file, input, options):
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
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(
            f"Cannot read {input.location} past row {row - 1:,}: {error}. If the file is damaged "
            "or cut short, get it again. The same command then resumes."
        ) from error


def find_key(keys: Iterable[str], wanted: str) -> str:
    """`wanted`, or the only key that differs from it in letter case alone."""
    keys = list(keys)
    matches = [wanted] if wanted in keys else [k for k in keys if k.lower() == wanted.lower()]
    if len(matches) != 1:
        raise UserError(f'has no field "{wanted}", but {keys}: name the text\'s with --text-key')
    return matches[0]


def _values(file: BinaryIO, input: Input, options: Options) -> Iterator[list[Any]]:
    import pyarrow.parquet

    if input.kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        try:
            column = find_key(table.schema_arrow.names, options.text_key)
        except UserError as error:
            raise UserError(f"{input.location} {error}.") from None
        for batch in table.iter_batches(_BLOCK_ROWS, columns=[column]):
            yield batch.column(0).to_pylist()
        return

    # Unlike zstandard's reader, pyarrow's raises an error when the stream is cut short.
    stream = pyarrow.CompressedInputStream(file, input.compression) if input.compression else file
    # Bytes that are not UTF-8 pass through here, to be reported with their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        if input.kind == "txt" and not options.txt_lines:
            # A tokenizer needs far more memory than its text, so a long file is cut at line ends.
            while piece := text.read(_TXT_DOCUMENT_CHARACTERS):
                yield [piece + text.readline(_TXT_DOCUMENT_CHARACTERS)]
        else:
            while lines := text.readlines(_BLOCK_CHARACTERS):
                yield lines
