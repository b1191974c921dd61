"""Tokenise a long text a piece at a time, as a tokenizer needs over 100 bytes for each of its own.

The ids are those of the whole text. Each piece is encoded after the characters that precede it,
whose ids are then dropped, so that the tokenizer does not treat it as the start of a text. And it
ends only where a trial shows that no token reaches across.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

_PIECE_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 1 << 10
_WORD_END = re.compile(r"(?<=\S)\s")

Encode = Callable[[str], list[int]]


def encode_in_pieces(text: str, encode_first: Encode, encode: Encode) -> Iterator[list[int]]:
    """`encode_first` is for the first piece, which alone gets the start token."""
    start = context_ids = 0
    while True:
        stop, next_start, next_context_ids = _cut(text, start + _PIECE_CHARACTERS, encode)
        yield (encode if start else encode_first)(text[start:stop])[context_ids:]
        if stop == len(text):
            return
        start, context_ids = next_start, next_context_ids


def _cut(text: str, near: int, encode: Encode) -> tuple[int, int, int]:
    """Where a piece ends, where the next one's context begins, and the ids in that context."""
    if near + 2 * _CONTEXT_CHARACTERS >= len(text):
        return len(text), len(text), 0
    word_ends = _WORD_END.finditer(text, near, near + _CONTEXT_CHARACTERS)
    # Chinese and DNA have no spaces, so any place may have to do.
    for cut in chain((match.start() for match in islice(word_ends, 16)), range(near, near + 64)):
        start = cut - _CONTEXT_CHARACTERS
        context = encode(text[start:cut])
        if encode(text[start : cut + _CONTEXT_CHARACTERS])[: len(context)] == context:
            return cut, start, len(context)
    return near, near, 0  # within a token longer than the search: it is split, and no text is lost
