"""Turn blocks of rows into tokens, on a pool of worker processes."""

import multiprocessing
import os
import signal
import threading
from array import array
from collections import Counter, deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import numpy as np

from mamba2_megatron.data.prepare.long_texts import encode_in_pieces
from mamba2_megatron.data.prepare.options import Options
from mamba2_megatron.data.prepare.rows import Block
from mamba2_megatron.data.prepare.texts import BadRow, bad_row, read_texts
from mamba2_megatron.data.tokenizer import BYTES, TokenizerRecord
from mamba2_megatron.errors import UserError

_ENCODE_WHOLE_BYTES = 1 << 21
# What may wait for each worker.
_WAITING_BLOCKS = 8
_WAITING_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray  # of all documents, each closed by the end token
    lengths: list[int]
    held_out: list[bool]
    bad_rows: list[str]  # a report for each
    tally: Counter[str]  # see Record.tally


@dataclass(frozen=True)
class Encoder:
    tokenizer: TokenizerRecord
    options: Options

    def __call__(self, block: Block) -> Encoded:
        tokens = array("i")
        lengths, held_out, bad_rows = [], [], []
        empty_texts = special_tokens = 0
        for number, text in read_texts(block, self.options):
            if isinstance(text, BadRow):
                bad_rows.append(text.report)
                continue
            data = text.encode()
            start = len(tokens)
            try:
                self._add_document(text, data, tokens)
            except ValueError as error:
                bad_rows.append(bad_row(block, number, error).report)
                del tokens[start:]
                continue
            if len(tokens) == start:
                empty_texts += 1
                continue
            lengths.append(len(tokens) - start)
            held_out.append(self._is_held_out(data))
            special_tokens += self.tokenizer.count_special_tokens(text)

        ids = np.frombuffer(tokens, np.intc)
        tally = Counter(
            bad_rows=len(bad_rows),
            empty_texts=empty_texts,
            special_tokens=special_tokens,
            unknown_tokens=self._count_unknown(ids, len(lengths)),
            inner_end_tokens=int(np.count_nonzero(ids == self.tokenizer.end_token)) - len(lengths),
        )
        return Encoded(ids, lengths, held_out, bad_rows, tally)

    def _add_document(self, text: str, data: bytes, tokens: array) -> None:
        """Append the start token if the tokenizer has one, the text's ids and the end token."""
        if not text:
            return
        tokenizer, start = self.tokenizer, len(tokens)
        keep = tokenizer.special_tokens if self.options.keep_special_tokens else ()
        if self.options.tokenizer == BYTES and not keep:
            # Widens each byte to 32 bits, with less overhead for a short text than NumPy has.
            tokens.frombytes(data.decode("latin-1").encode("utf-32-le"))
        elif len(data) <= _ENCODE_WHOLE_BYTES:
            tokens.fromlist(tokenizer.encode_with_start(text, keep))
        else:
            first = partial(tokenizer.encode_with_start, keep=keep)
            for ids in encode_in_pieces(text, first, partial(tokenizer.encode, keep=keep)):
                tokens.fromlist(ids)
        has_text = len(tokens) > start + len(tokenizer.start_tokens)
        if not (keep and has_text and tokens[-1] == tokenizer.end_token):  # unless it spells one
            tokens.append(tokenizer.end_token)

    def _count_unknown(self, ids: np.ndarray, documents: int) -> int:
        unknown = self.tokenizer.unknown_token
        if unknown is None:
            return 0
        # Some tokenizers use one token for the unknown, the start and the end.
        around = [*self.tokenizer.start_tokens, self.tokenizer.end_token].count(unknown)
        return int(np.count_nonzero(ids == unknown)) - around * documents

    def _is_held_out(self, data: bytes) -> bool:
        """By content, so that copies of a text fall on one side, however the work is split."""
        if not self.options.valid_share:
            return False
        digest = blake2b(data, digest_size=8).digest()
        return int.from_bytes(digest, "little") < self.options.valid_share * 2**64


def encode_in_parallel(
    blocks: Iterable[Block], encoder: Encoder
) -> Generator[tuple[Block, Encoded], None, None]:
    """Results come in order, and only a few blocks for each worker are in memory."""
    workers = encoder.options.workers
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,)
    )
    waiting: deque[tuple[Block, Future[Encoded]]] = deque()
    size = 0
    try:
        for block in blocks:
            waiting.append((block, pool.submit(_encode, block)))
            size += block.size
            while len(waiting) > workers * _WAITING_BLOCKS or size > workers * _WAITING_CHARACTERS:
                oldest, result = waiting.popleft()
                size -= oldest.size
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
