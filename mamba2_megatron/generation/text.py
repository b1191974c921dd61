"""Generation from text to text."""

from collections.abc import Iterator, Sequence

from tokenizers.decoders import DecodeStream

from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.generation.sampling import Sampling
from mamba2_megatron.generation.stream import stream_tokens
from mamba2_megatron.model.language_model import LanguageModel


def stream_text(
    model: LanguageModel,
    tokenizer: TokenizerRecord,
    prompts: Sequence[str],
    max_new_tokens: int,
    sampling: Sampling,
    max_prompt_tokens: int | None = None,
) -> Iterator[tuple[int, str | None]]:
    """Yield (row, new text) as it comes, and (row, None) at the end of each row."""
    # In training, a document follows the end of the last. So an empty prompt starts one.
    encoded = [tokenizer.encode(prompt) or [tokenizer.end_token] for prompt in prompts]
    if max_prompt_tokens:
        encoded = [ids[-max_prompt_tokens:] for ids in encoded]
    texts = {row: _Text(tokenizer, ids) for row, ids in enumerate(encoded)}

    def finish(rows: list[int]) -> Iterator[tuple[int, str | None]]:
        for row in rows:
            yield row, texts.pop(row).rest()
            yield row, None

    limits = {"end_token": tokenizer.end_token, "vocab_size": tokenizer.vocab_size}
    for step in stream_tokens(model, encoded, max_new_tokens, sampling, **limits):
        yield from finish([row for row in texts if row not in step])
        for row, token in step.items():
            if piece := texts[row].add(token):
                yield row, piece
    yield from finish(list(texts))


class _Text:
    """A token's text can depend on the one before, and a character can take several tokens."""

    def __init__(self, tokenizer: TokenizerRecord, prompt: list[int]) -> None:
        # The stream would take a last U+FFFD for half a character, and repeat the prompt.
        context = [] if tokenizer.decode(prompt).endswith("\ufffd") else prompt
        self._tokenizer, self._stream = tokenizer, DecodeStream(context, skip_special_tokens=True)
        self._held: list[int] = []

    def add(self, token: int) -> str | None:
        piece = self._stream.step(self._tokenizer.backend, token)
        self._held = [] if piece else [*self._held, token]
        return piece

    def rest(self) -> str:
        """Tokens that still wait for the end of their character."""
        return self._tokenizer.decode(self._held)
