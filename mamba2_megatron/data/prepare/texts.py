"""From a row to its text, or to a report of where and why the row is bad."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.rows import LONGEST_ROW, Block, Row, Unread, find_key

_ONE_TO_A_LINE = 'write one {"text": ...} on each line'
_UTF16 = re.compile("^\udcff\udcfe|^\udcfe\udcff|([^\0]\0){4}")  # its BOM, or every other byte zero


@dataclass(frozen=True)
class BadRow:
    report: str


def read_texts(block: Block, options: Options) -> Iterator[tuple[int, str | BadRow]]:
    """Each with its line or row. A text may be empty; a blank line between rows gives nothing."""
    kind = block.input.kind
    for number, row in block.rows:
        if kind == "txt" and not options.txt_lines:
            yield from ((block.first_line, text) for text in _txt_document(str(row), block))
            continue
        try:
            text = _cell(row, options) if kind == "parquet" else _line(row, kind, options)
        except ValueError as error:
            yield number, bad_row(block, number, error)
        else:
            if text is not None:
                yield number, text


def _txt_document(text: str, block: Block) -> Iterator[str | BadRow]:
    """A bad line goes alone, and the lines around it stay one document."""
    try:
        _check_characters(text)
    except ValueError:
        lines = text.split("\n")
        kept = []
        for i, line in enumerate(lines):
            try:
                _check_characters(line)
                kept.append(line + "\n" if i + 1 < len(lines) else line)
            except ValueError as error:
                yield bad_row(block, block.first_line + i, error)
        text = "".join(kept)
    text = text.removeprefix("\ufeff")
    yield text if text.strip() else ""


def _line(row: Row, kind: str, options: Options) -> str | None:
    if not isinstance(row, str):
        raise _too_long("characters")
    _check_characters(row)
    row = row.removeprefix("\ufeff")  # left inside when files are concatenated
    if not row or row.isspace():
        return None
    return row if kind == "txt" else _json_text(row, options.text_key)


def _json_text(line: str, text_key: str) -> str:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        if line.lstrip().startswith("["):
            raise ValueError(
                f"begins a JSON array: {_ONE_TO_A_LINE}, as `jq -c '.[]'` does"
            ) from None
        where = f"{error.msg}, column {error.pos + 1}"
        raise ValueError(f"is not one whole JSON object, as each line must be ({where})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is JSON that Python cannot read ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError(f"is no JSON object: {_ONE_TO_A_LINE}")
    text = fields[text_key if text_key in fields else find_key(fields, text_key)]
    if not isinstance(text, str):
        raise _not_text(text, text_key)
    if (i := _first_surrogate(text)) is not None:
        raise ValueError(
            f"is not valid Unicode: its text has the escape \\u{ord(text[i]):x}, which is half of "
            "a surrogate pair, as when an emoji is cut in two"
        )
    return text


def _cell(row: Row, options: Options) -> str:
    if row is Unread.TOO_LONG:
        raise _too_long("bytes")
    if not isinstance(row, bytes):
        raise _not_text(row, options.text_key)
    try:
        return row.decode()
    except UnicodeDecodeError as error:
        raise _not_utf8(row[error.start], f"byte {error.start + 1:,}") from None


def _check_characters(line: str) -> None:
    """`line` was decoded with surrogateescape, which turns each bad byte into a surrogate."""
    if "\0" in line:
        if _UTF16.search(line):
            raise ValueError("holds zero bytes, as UTF-16 does: save the file as UTF-8")
        column = line.index("\0") + 1
        raise ValueError(f"holds a zero byte (NUL) at column {column:,}, as a damaged file may")
    if (i := _first_surrogate(line)) is not None:
        raise _not_utf8(ord(line[i]) & 0xFF, f"column {i + 1:,}")


def _first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _not_utf8(byte: int, where: str) -> ValueError:
    return ValueError(f"is not valid Unicode text (0x{byte:02X} at {where}): save it as UTF-8")


def _not_text(value: object, text_key: str) -> ValueError:
    return ValueError(f'has {value!r:.40} as its "{text_key}", which is not text')


def _too_long(unit: str) -> ValueError:
    return ValueError(f"is longer than the limit of {LONGEST_ROW:,} {unit}: split it into rows")


def bad_row(block: Block, number: int, error: ValueError) -> BadRow:
    unit = "row" if block.input.kind == "parquet" else "line"
    return BadRow(f"{block.input.location}, {unit} {number} {error}.")
