"""The tokenizer that made a corpus, in a form that travels with token files and runs."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mamba2_megatron.errors import UserError
from mamba2_megatron.hub import fetch

BYTES = "bytes"
BYTES_END_TOKEN = 256


@dataclass(frozen=True)
class TokenizerRecord:
    """All that it takes to encode, decode and export, with no network."""

    name: str
    end_token: int
    definition: str = field(repr=False)  # the text of a Hugging Face tokenizer.json

    @cached_property
    def backend(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.definition)
        # A text that mentions "<|endoftext|>" does not end there.
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their names."""
        meaning = [self.end_token, sorted(self.backend.get_vocab().items())]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no end token."""
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, without end tokens and ids that only pad a model's vocabulary."""
        return self.backend.decode(ids)

    def files(self) -> dict[str, bytes]:
        """The content of a folder that `load_tokenizer` and transformers' `AutoTokenizer` read."""
        end = self.backend.id_to_token(self.end_token)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "prepared_with": self.name,
            "bos_token": end,  # in training, a document follows the end of the last
            "eos_token": end,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        return {
            "tokenizer.json": self.definition.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    def __getstate__(self) -> dict[str, Any]:
        # Without the backend, which would come out of a pickle with its setting lost.
        return asdict(self)


def load_tokenizer(name: str, end_token: str | None = None) -> TokenizerRecord:
    """The tokenizer `name`: `bytes`, a folder or a hub name. Only a hub name uses the network."""
    if name == BYTES:
        return _byte_tokenizer()
    folder = Path(name).expanduser()
    if folder.is_file():
        raise UserError(f"The tokenizer {name} is a file. Name the folder that holds it.")
    if folder.is_dir():
        name = folder.resolve().name
    else:
        folder = _download(name)
    try:
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        # Documents are tokenised whole and get nothing but the end token, here and after export.
        definition.update(truncation=None, padding=None, post_processor=None)
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        settings: dict[str, Any] = {}
        for file in ("config.json", "special_tokens_map.json", "tokenizer_config.json"):
            if (folder / file).exists():
                settings |= json.loads((folder / file).read_bytes())
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(
            f"Cannot read the tokenizer in {folder}: {error}. It needs the tokenizer.json that "
            "transformers' save_pretrained writes."
        ) from error

    end = end_token or settings.get("eos_token")
    if isinstance(end, dict):
        end = end["content"]
    if end is None and isinstance(settings.get("eos_token_id"), int):
        end = tokenizer.id_to_token(settings["eos_token_id"])
    if end is None or (end_id := tokenizer.token_to_id(end)) is None:
        problem = "names no end token" if end is None else f"has no token {end!r}"
        raise UserError(f"The tokenizer {name} {problem}. Name one of its tokens with --end-token.")
    tokenizer.add_special_tokens([end])
    name = settings.get("prepared_with", name)
    return TokenizerRecord(name, end_id, tokenizer.to_str())


def _download(name: str) -> Path:
    files = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
    try:
        return fetch(name, *files)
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
