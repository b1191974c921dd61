"""Generation from text to text."""

import re
from collections.abc import Iterator, Sequence

from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.generation.sampling import Sampling
from mamba2_megatron.generation.stream import stream_tokens
from mamba2_megatron.model.language_model import LanguageModel

FALLBACK_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# A space, and what may grow into one of the endings before which `clean_up` removes it.
MAY_BE_CLEANED = re.compile(r" [ 'nrv]*\Z")


def encode_prompt(tokenizer: TokenizerRecord, prompt: str) -> list[int]:
    """With the tokenizer's start token and chat markers. Other special tokens are ordinary text."""
    # In training, a document follows the end of the last. So an empty prompt starts one.
    return tokenizer.encode_with_start(prompt, tokenizer.chat_markers) or [tokenizer.end_token]


def stream_text(
    model: LanguageModel,
    tokenizer: TokenizerRecord,
    prompts: Sequence[str | list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    max_prompt_tokens: int | None = None,
    *,
    stop_strings: Sequence[str] = (),
) -> Iterator[tuple[int, str | None]]:
    """Yield (row, new text) as it comes, and (row, None) at the end of each row."""
    encoded = [encode_prompt(tokenizer, p) if isinstance(p, str) else p for p in prompts]
    if max_prompt_tokens:
        encoded = [ids[-max_prompt_tokens:] for ids in encoded]
    texts = [_Text(tokenizer, ids) for ids in encoded]
    tokens = stream_until(model, tokenizer, encoded, max_new_tokens, sampling, stop_strings)
    for row, token in tokens:
        if token is None:
            yield row, texts[row].rest()
            yield row, None
        elif piece := texts[row].add(token):
            yield row, piece


def stream_until(
    model: LanguageModel,
    tokenizer: TokenizerRecord,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stop_strings: Sequence[str],
) -> Iterator[tuple[int, int | None]]:
    """Yield (row, token) as it comes, and (row, None) at the end of each row.

    A row ends before a stop token, or after the token that completes a stop string. That string
    may be the text of a special token.
    """
    steps = stream_tokens(
        model,
        prompts,
        max_new_tokens,
        sampling,
        end_token=tokenizer.stop_tokens,
        vocab_size=tokenizer.vocab_size,
        missing_ids=tokenizer.missing_ids,
    )
    # Enough tokens to hold any stop string, at a byte for each, and the token before it.
    reach = max((len(stop.encode()) + 1 for stop in stop_strings), default=1)
    latest: dict[int, list[int]] = {row: [] for row in range(len(prompts))}
    for step in steps:
        for row in list(latest):
            if row in step:
                yield row, step[row]
                latest[row] = [*latest[row], step[row]][-reach:]
            if row not in step or _holds_any(tokenizer, latest[row], stop_strings):
                del latest[row]
                yield row, None
        if not latest:
            return
    for row in latest:
        yield row, None


def _holds_any(tokenizer: TokenizerRecord, ids: list[int], strings: Sequence[str]) -> bool:
    # Fallback bytes decode only as a whole run, so try each start of the first character too.
    starts = range(min(len(ids), 4) if strings else 0)
    texts = [tokenizer.decode(ids[start:], show_special=True) for start in starts]
    return any(string in text for string in strings for text in texts)


class _Text:
    """Decodes token by token, and holds back text that a later token may still change."""

    def __init__(self, tokenizer: TokenizerRecord, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # A token's leading space depends on whether any text came before it.
        whole = (id_ for id_ in reversed(prompt) if self._is_text(id_) and self._is_whole([id_]))
        self._context = [] if (last := next(whole, None)) is None else [last]
        self._held_tokens: list[int] = []
        self._held_text = ""

    def add(self, token: int) -> str:
        if not self._is_text(token):
            return ""
        self._held_tokens.append(token)
        if not self._is_whole(self._held_tokens):
            return ""
        text = self._held_text + self._decode_held()
        doubtful = MAY_BE_CLEANED.search(text) if self._tokenizer.cleans_up else None
        cut = doubtful.start() if doubtful else len(text)
        self._held_text = text[cut:]
        return self._tokenizer.clean_up(text[:cut])

    def rest(self) -> str:
        return self._tokenizer.clean_up(self._held_text + self._decode_held())

    def _decode_held(self) -> str:
        before = self._tokenizer.decode(self._context)
        text = self._tokenizer.decode(self._context + self._held_tokens)
        self._context, self._held_tokens = self._held_tokens, []
        return text[len(before) :]

    def _is_text(self, token: int) -> bool:
        name = self._tokenizer.backend.id_to_token(token)
        return name is not None and name not in self._tokenizer.special_tokens

    def _is_whole(self, ids: list[int]) -> bool:
        """Not if it ends inside a character, or in fallback bytes, which the next may spoil."""
        if FALLBACK_BYTE.fullmatch(self._tokenizer.backend.id_to_token(ids[-1]) or ""):
            return False
        return not self._tokenizer.decode(ids[-4:]).endswith("\ufffd")
