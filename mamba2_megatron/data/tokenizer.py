"""A tokenizer with all its settings, in a form that travels with token files, runs and exports."""

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mamba2_megatron.data import tokenizer_folder
from mamba2_megatron.data.special_tokens import added_around_text, without_special_tokens
from mamba2_megatron.errors import UserError

BYTES = "bytes"
BYTES_END_TOKEN = 256
SPACED_ENDINGS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class TokenizerRecord:
    """All that it takes to encode, decode, generate and export, with no network."""

    name: str
    end_token: int
    definition: str = field(repr=False)  # the text of a Hugging Face tokenizer.json
    # What transformers keeps in tokenizer_config.json and generation_config.json. Their defaults
    # are left out, and the two properties below fill them in.
    config: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    generation: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    max_positions: int | None = None  # the context length of the model that it came with

    @cached_property
    def backend(self) -> Tokenizer:
        """As transformers runs it: the text of a special token becomes that token."""
        return Tokenizer.from_str(self.definition)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def missing_ids(self) -> list[int]:
        """Gaps in the numbering, below `vocab_size`."""
        return sorted(set(range(self.vocab_size)).difference(self.backend.get_vocab().values()))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their names and settings."""
        meaning = [self.end_token, sorted(self.backend.get_vocab().items())]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]

    @cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text: its BOS token, or nothing."""
        return added_around_text(self.backend)[0]

    @cached_property
    def special_tokens(self) -> frozenset[str]:
        added = self.backend.get_added_tokens_decoder().values()
        return frozenset(token.content for token in added if token.special)

    @cached_property
    def chat_markers(self) -> frozenset[str]:
        """The special tokens that the chat template writes, literally or by a name: eos_token."""
        config = self.full_config
        template = json.dumps(config.get("chat_template") or "", ensure_ascii=False)
        named = [config[key] for key in config if key.endswith("_token") and key in template]
        return frozenset(t for t in self.special_tokens if t in template or t in named)

    @cached_property
    def unknown_token(self) -> int | None:
        """The id that stands in for text which the vocabulary cannot spell."""
        model = json.loads(self.definition)["model"]
        if model.get("unk_token"):
            return self.backend.token_to_id(model["unk_token"])
        return model.get("unk_id")

    @property
    def end_text(self) -> str:
        return str(self.backend.id_to_token(self.end_token))

    @property
    def full_config(self) -> dict[str, Any]:
        return tokenizer_folder.default_config(self.end_text) | self.config

    @property
    def full_generation(self) -> dict[str, Any]:
        return tokenizer_folder.default_generation(self.end_token) | self.generation

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end generation. The end token is among them."""
        return tokenizer_folder.as_list(self.full_generation["eos_token_id"])

    def encode(self, text: str, keep: Collection[str] = ()) -> list[int]:
        """The ids of `text`, with no start or end token. The same text always gets the same ids.

        Args:
            keep: the special tokens whose text becomes the token. That of all others is ordinary
                text, so a page that mentions "<|endoftext|>" does not end there.

        Raises:
            ValueError: the vocabulary cannot spell the text, and has no unknown token.
        """
        encoder = self._encoder(frozenset(keep))
        try:
            return encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except Exception as error:  # tokenizers raises plain Exception
            raise ValueError(f"cannot be encoded by the tokenizer {self.name} ({error})") from error

    def encode_with_start(self, text: str, keep: Collection[str] = ()) -> list[int]:
        """The ids of a document or a prompt. A start token that `text` spells is not doubled."""
        ids, start = self.encode(text, keep), self.start_tokens
        return ids if ids[: len(start)] == start else start + ids

    def count_special_tokens(self, text: str) -> int:
        """How often `text` spells out a special token, such as a chat marker."""
        return len(self._special_text.findall(text))

    def decode(self, ids: Sequence[int], *, show_special: bool = False) -> str:
        """The text of `ids`. Ids that only pad a model's vocabulary have none."""
        return self.backend.decode(ids, skip_special_tokens=not show_special)

    @cached_property
    def cleans_up(self) -> bool:
        """As in transformers 5, never for BPE, whose spaces are those of the text."""
        wanted = self.config.get("clean_up_tokenization_spaces")
        return bool(wanted) and not isinstance(self.backend.model, models.BPE)

    def clean_up(self, text: str) -> str:
        """Decoded text, without the spaces that `clean_up_tokenization_spaces` removes."""
        for spaced in SPACED_ENDINGS if self.cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def settings(self) -> dict[str, Any]:
        """What token files store as JSON beside the definition, for `stored_tokenizer`."""
        return {"config": self.config, "generation": self.generation}

    def files(self) -> dict[str, bytes]:
        """The content of a folder that `load_tokenizer` and transformers' `AutoTokenizer` read."""
        origin = {"tokenizer_class": "PreTrainedTokenizerFast", "prepared_with": self.name}
        config = origin | self.full_config
        if self.max_positions:
            config[tokenizer_folder.MAX_POSITIONS] = self.max_positions
        return {
            "tokenizer.json": self.definition.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
            "generation_config.json": json.dumps(self.full_generation, indent=2).encode(),
        }

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    def with_settings(
        self, config: dict[str, Any], generation: dict[str, Any], max_positions: int | None
    ) -> "TokenizerRecord":
        """A copy with other settings. Its end token remains the EOS, and still ends generation."""
        end = self.end_text
        stops = tokenizer_folder.as_list(generation.get("eos_token_id"))
        if self.end_token not in stops:
            stops = [*stops, self.end_token]
            generation = generation | {"eos_token_id": stops if stops[1:] else self.end_token}
        return replace(
            self,
            config=_changed(config | {"eos_token": end}, tokenizer_folder.default_config(end)),
            generation=_changed(generation, tokenizer_folder.default_generation(self.end_token)),
            max_positions=max_positions,
        )

    def _encoder(self, keep: frozenset[str]) -> Tokenizer:
        if keep not in self._encoders:
            hidden = self.special_tokens - keep
            self._encoders[keep] = without_special_tokens(self.definition, hidden)
        return self._encoders[keep]

    @cached_property
    def _encoders(self) -> dict[frozenset[str], Tokenizer]:
        return {}

    @cached_property
    def _special_text(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __getstate__(self) -> dict[str, Any]:
        # Without the cached backends, each as large as the definition.
        return {item.name: getattr(self, item.name) for item in fields(self)}


def load_tokenizer(name: str, end_token: str | None = None) -> TokenizerRecord:
    """The tokenizer `name`: `bytes`, a folder or a hub name. Only a hub name uses the network."""
    if name == BYTES:
        return _byte_tokenizer()
    folder = Path(name).expanduser()
    if not name:
        raise UserError(f"The tokenizer's name is empty. Give a hub name, a folder or {BYTES}.")
    if folder.is_file():
        raise UserError(f"The tokenizer {name} is a file. Name the folder that holds it.")
    if folder.is_dir():
        name = folder.resolve().name
    elif "/" in name and folder.parent.is_dir():  # a mistyped path must not be sent to the hub
        raise UserError(f"The tokenizer {folder.absolute()} is not a folder. Check the path.")
    else:
        folder = _download(name)
    found = tokenizer_folder.read(folder, name, end_token)
    record = TokenizerRecord(found.name, found.end_token, found.definition)
    return record.with_settings(found.config, found.generation, found.max_positions)


def stored_tokenizer(
    name: str, end_token: int, definition: str, settings: dict[str, Any] | None = None
) -> TokenizerRecord:
    """The tokenizer of token files. Sources that store the same one share one copy in memory."""
    return _one_copy(name, end_token, definition, json.dumps(settings or {}))


@lru_cache(maxsize=8)
def _one_copy(name: str, end_token: int, definition: str, settings: str) -> TokenizerRecord:
    return TokenizerRecord(name, end_token, definition, **json.loads(settings))


def _changed(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if (key, value) not in defaults.items()}


def _download(name: str) -> Path:
    try:
        return tokenizer_folder.fetch_tokenizer(name)
    except UserError as error:
        raise UserError(
            f"The tokenizer {error} Give a hub name such as EleutherAI/gpt-neox-20b, a folder that "
            f"holds tokenizer.json, or {BYTES}."
        ) from error


def _byte_tokenizer() -> TokenizerRecord:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""
    # ByteLevel spells a printable byte as itself, and the others in turn from U+0100.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return TokenizerRecord(BYTES, BYTES_END_TOKEN, tokenizer.to_str())
