"""Turn blocks of rows into tokens, on a pool of worker processes."""

import json
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np

from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.rows import Block, find_key
from mamba2_megatron.data.tokenizer import BYTES, TokenizerRecord
from mamba2_megatron.errors import UserError


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray  # of all documents, each closed by the end token
    lengths: list[int]
    held_out: list[bool]
    bad_rows: list[str]  # a report for each


@dataclass(frozen=True)
class Encoder:
    tokenizer: TokenizerRecord
    options: Options

    def __call__(self, block: Block) -> Encoded:
        tokens: list[int] = []
        lengths, held_out, bad_rows = [], [], []
        for number, row in block.rows:
            try:
                text = self._text(row, block.input.kind)
                data = text.encode()
            except (ValueError, RecursionError) as error:
                bad_rows.append(self._report(block, number, error))
                continue
            if text:
                ids = data if self.options.tokenizer == BYTES else self.tokenizer.encode(text)
                tokens.extend(ids)
                tokens.append(self.tokenizer.end_token)
                lengths.append(len(ids) + 1)
                held_out.append(self._is_held_out(data))
        return Encoded(np.array(tokens, np.int32), lengths, held_out, bad_rows)

    def _text(self, row: Any, kind: str) -> str:
        if kind != "parquet":
            row.encode()  # fails on bytes that were not UTF-8
            if "\0" in row:
                raise ValueError("holds zero bytes, as UTF-16 does: save the file as UTF-8")
            row = row.removeprefix("\ufeff")  # left inside when files are concatenated
            if not row.strip():
                return ""
        if kind == "txt":
            return row.removesuffix("\n") if self.options.txt_lines else row
        if kind == "jsonl":
            fields = json.loads(row)
            if not isinstance(fields, dict):
                raise ValueError('is no JSON object: write one {"text": ...} on each line')
            row = fields[find_key(fields, self.options.text_key)]
        if not isinstance(row, str):
            raise ValueError(f'has {row!r:.40} as its "{self.options.text_key}", which is not text')
        return row

    def _is_held_out(self, data: bytes) -> bool:
        """By content, so that copies of a text fall on one side, however the work is split."""
        digest = blake2b(data, digest_size=8).digest()
        return int.from_bytes(digest, "little") < self.options.valid_share * 2**64

    def _report(self, block: Block, number: int, error: Exception) -> str:
        problem = str(error)
        if isinstance(error, UnicodeError):
            problem = "is not valid Unicode text: save it as UTF-8"
        elif isinstance(error, json.JSONDecodeError):
            where = f"{error.msg}, column {error.pos + 1}"
            problem = f"is not one whole JSON object, as each line must be ({where})"
        if block.input.kind == "txt" and not self.options.txt_lines:
            before = error.object[: error.start] if isinstance(error, UnicodeEncodeError) else ""
            number = block.first_line + before.count("\n")
        unit = "row" if block.input.kind == "parquet" else "line"
        return f"{block.input.location}, {unit} {number} {problem}."


def encode_in_parallel(
    blocks: Iterable[Block], encoder: Encoder
) -> Generator[tuple[Block, Encoded], None, None]:
    """Results come in order, and only a few blocks for each worker are in memory."""
    workers = encoder.options.workers
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,)
    )
    waiting: deque[tuple[Block, Future[Encoded]]] = deque()
    try:
        for block in blocks:
            waiting.append((block, pool.submit(_encode, block)))
            if len(waiting) > 8 * workers:
                oldest, result = waiting.popleft()
                yield oldest, result.result()
        for block, result in waiting:
            yield block, result.result()
    except BrokenProcessPool as error:
        raise UserError(
            "A worker was killed, most often for lack of memory. Run the same command with fewer "
            "--workers to resume."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


_encoder: Encoder  # set once in each worker, as loading a tokenizer is slower than using it


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(block: Block) -> Encoded:
    return _encoder(block)
