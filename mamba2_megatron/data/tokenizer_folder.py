"""Reading a tokenizer and its settings from the files that transformers saves."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from mamba2_megatron.data.special_tokens import added_around_text
from mamba2_megatron.errors import TransientError, UserError, is_transient
from mamba2_megatron.hub import fetch, read_json

logger = logging.getLogger(__name__)

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "config.json",
)
OTHER_KINDS = {
    "tokenizer.model": "a SentencePiece or tiktoken model",
    "spiece.model": "a SentencePiece model",
    "sentencepiece.bpe.model": "a SentencePiece model",
    "tekken.json": "a Tekken tokenizer",
    "*.tiktoken": "a tiktoken vocabulary",
    "vocab.json": "a BPE vocabulary",
    "vocab.txt": "a WordPiece vocabulary",
}
MAX_POSITIONS = "max_position_embeddings"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Older models keep these in config.json.
SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
# An export suppresses the ids from this one on, as they only pad its vocabulary.
FIRST_PADDING = "first_padding_token"
# These classes run tokenizer.json as it is, and have no settings of their own.
PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Entries that describe the files or the program that saved them, and are no settings.
NOT_SETTINGS = {
    *("tokenizer_class", "auto_map", "prepared_with", "added_tokens_decoder", MAX_POSITIONS),
    *("name_or_path", "backend", "is_local", "local_files_only"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
    *("cache_implementation", "cache_config"),  # these belong to one class of model
}


@dataclass(frozen=True)
class Found:
    name: str
    end_token: int
    definition: str
    config: dict[str, Any]
    generation: dict[str, Any]
    max_positions: int | None


def default_config(end: str) -> dict[str, Any]:
    return {
        "bos_token": end,  # in training, a document follows the end of the last
        "eos_token": end,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }


def default_generation(end_token: int | None) -> dict[str, Any]:
    return dict.fromkeys(TOKEN_IDS, end_token)


def as_list(ids: int | list[int] | None) -> list[int]:
    """transformers takes one id, several or none in the same setting."""
    return [ids] if isinstance(ids, int) else list(ids or [])


def fetch_tokenizer(name: str, *others: str) -> Path:
    """The cache's folder for a hub model, with its settings, its tokenizer and these `others`."""
    folder = fetch(name, *FILES, *others)
    if not (folder / "tokenizer.json").exists():
        fetch(name, *OTHER_KINDS)  # so that a tokenizer of another kind is refused by name
    return folder


def holds_tokenizer(folder: Path) -> bool:
    """Of any kind, including those that `read` refuses."""
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", *OTHER_KINDS))


def read(folder: Path, name: str, end_token: str | None) -> Found:
    """tokenizer.json alone decides the ids, so they do not depend on transformers' version."""
    tokenizer = _read_definition(folder, name)
    model = _read_json(folder / "config.json")
    saved = _read_json(folder / "tokenizer_config.json")
    generation, max_positions = read_model_settings(folder)
    try:
        _add_listed_tokens(tokenizer, saved.get("added_tokens_decoder") or {})
        config = _read_config(folder, saved)
        if (saved.get("tokenizer_class") or model.get("model_type")) not in (None, *PLAIN_CLASSES):
            config = _class_defaults(folder, name, tokenizer) | config
        start, after = added_around_text(tokenizer)
        candidates = [*as_list(generation.get("eos_token_id")), *after[-1:]]
        end = end_token or config.get("eos_token") or _first_token(tokenizer, candidates)
        if end is None or (end_id := tokenizer.token_to_id(end)) is None:
            problem = "names no end token" if end is None else f"has no token {end!r}"
            raise UserError(
                f"The tokenizer {name} {problem}. Name one of its tokens with m2m prepare's "
                "--end-token, or as eos_token in tokenizer_config.json."
            )
        _mark_special(tokenizer, [end, *_named_tokens(config)])
        if config.get("add_bos_token") and not start:
            logger.warning(
                "The tokenizer %s sets add_bos_token, but its tokenizer.json adds none. As in "
                "transformers 5, that file is followed. To change it, set add_bos_token = True on "
                "the tokenizer in transformers, and save it.",
                name,
            )
        _agree_on_added_tokens(tokenizer, config, start, after)
        config.setdefault("bos_token", _first_token(tokenizer, start))
        for role in ("bos_token", "pad_token"):
            if config.get(role) and (id_ := tokenizer.token_to_id(config[role])) is not None:
                generation.setdefault(f"{role}_id", id_)
    except UserError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, OSError) as error:
        if is_transient(error):
            raise TransientError(f"Cannot read {folder}: {error}") from error
        raise UserError(
            f"The settings of the tokenizer in {folder} are not as transformers saves them "
            f"({type(error).__name__}: {error})."
        ) from error
    name = saved.get("prepared_with", name)
    return Found(name, end_id, tokenizer.to_str(), config, generation, max_positions)


def read_model_settings(folder: Path) -> tuple[dict[str, Any], int | None]:
    """The generation settings and the context length of the model in `folder`."""
    model = _read_json(folder / "config.json")
    stated = _settings_in(_read_json(folder / "generation_config.json"))
    stated = stated or {key: model.get(key) for key in SAMPLING}
    if model.get("is_encoder_decoder"):  # how to translate or summarise, as in T5 and BART
        stated = {key: stated.get(key) for key in TOKEN_IDS}
    pairs = [*((key, model.get(key)) for key in TOKEN_IDS), *stated.items()]
    generation = {key: value for key, value in pairs if value is not None}
    for key in (*TOKEN_IDS, "suppress_tokens"):
        ids = generation.get(key, [])
        if not all(type(id_) is int for id_ in (ids if isinstance(ids, list) else [ids])):
            raise UserError(f"{folder}: {key} is {ids!r}. It must be a token id, or a list of ids.")
    if type(first_padding := generation.pop(FIRST_PADDING, None)) is int:
        # Tokens may have been added there since, and the next export finds its own padding.
        suppressed = as_list(generation.pop("suppress_tokens", None))
        if chosen := [id_ for id_ in suppressed if id_ < first_padding]:
            generation["suppress_tokens"] = chosen
    saved = _read_json(folder / "tokenizer_config.json")
    max_positions = model.get(MAX_POSITIONS) or saved.get(MAX_POSITIONS)
    if max_positions is not None and not (type(max_positions) is int and max_positions > 0):
        raise UserError(f"{folder}: {MAX_POSITIONS} is {max_positions!r}. It must be 1 or more.")
    return generation, max_positions


def _read_json(path: Path) -> dict[str, Any]:
    """Empty, if there is no such file."""
    return read_json(path) if path.exists() else {}


def _read_definition(folder: Path, name: str) -> Tokenizer:
    if not (path := folder / "tokenizer.json").exists():
        kinds = [
            f"{file.name}, {kind}"
            for pattern, kind in OTHER_KINDS.items()
            for file in folder.glob(pattern)
        ]
        raise UserError(
            f"The tokenizer {name} has no tokenizer.json{f', only {kinds[0]}' if kinds else ''}. "
            "Convert it with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained("
            "FOLDER) writes one."
        )
    definition = _read_json(path)
    try:
        # A text is tokenised whole, and in the same way every time.
        definition.update(truncation=None, padding=None)
        for sampling in ("dropout", "alpha", "nbest_size"):
            definition["model"].pop(sampling, None)
        return Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(
            f"Cannot read {path}: {error}. It must be as transformers' save_pretrained writes it."
        ) from error


def _settings_in(saved: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in saved.items() if k not in NOT_SETTINGS and not k.endswith("_file")}


def _read_config(folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """All of it in one dictionary, which both transformers 4 and 5 read."""
    config = _settings_in(saved)
    if "added_tokens_decoder" not in saved:  # the older layout, in which this file decides
        config |= _read_json(folder / "special_tokens_map.json")
    if isinstance(config.get("extra_special_tokens"), list):  # version 5's name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    for key, value in config.items():
        if key.endswith("_token"):
            config[key] = _text_of(value)
        elif key == "additional_special_tokens":
            config[key] = [_text_of(token) for token in value or []]

    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    templates = [{"name": k, "template": path.read_text("utf-8-sig")} for k, path in paths.items()]
    if templates:
        only_default = list(paths) == ["default"]
        config["chat_template"] = templates[0]["template"] if only_default else templates
    return config


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _class_defaults(folder: Path, name: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """What the files leave to the tokenizer's class, such as BERT's [PAD] and GPT-2's BOS."""
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        sample = "The quick brown Fox"
        their_ids = theirs.encode(sample)
    except Exception as error:  # a class may fail in any way, and one with its own code must
        reason = str(error).strip().partition("\n")[0]
        logger.warning(
            "transformers cannot load the class of the tokenizer %s, so only what its files say "
            "is used. (%s)",
            name,
            reason,
        )
        return {}
    if their_ids != (ours := tokenizer.encode(sample).ids):
        logger.warning(
            "The tokenizer %s contradicts itself: %r is %s by its tokenizer.json, which is used, "
            "and %s by its class in transformers. To follow the class, load it there and save it.",
            *(name, sample, ours, their_ids),
        )
    defaults: dict[str, Any] = {
        role: token
        for role, token in theirs.special_tokens_map.items()
        if isinstance(token, str) and tokenizer.token_to_id(token) is not None
    }
    return defaults | {key: getattr(theirs, key) for key in ("padding_side", "truncation_side")}


def _add_listed_tokens(tokenizer: Tokenizer, listed: dict[str, dict[str, Any]]) -> None:
    """Some tokenizers list added tokens in tokenizer_config.json alone."""
    for id_, token in sorted(listed.items(), key=lambda item: int(item[0])):
        if tokenizer.id_to_token(int(id_)) is None:
            tokenizer.add_tokens([AddedToken(**token)])


def _first_token(tokenizer: Tokenizer, ids: list[int]) -> str | None:
    return tokenizer.id_to_token(ids[0]) if ids else None


def _named_tokens(config: dict[str, Any]) -> list[str]:
    named = [value for key, value in config.items() if key.endswith("_token")]
    return [t for t in named + config.get("additional_special_tokens", []) if isinstance(t, str)]


def _mark_special(tokenizer: Tokenizer, tokens: list[str]) -> None:
    added = tokenizer.get_added_tokens_decoder()
    for token in tokens:
        id_ = tokenizer.token_to_id(token)
        if id_ is not None and not (id_ in added and added[id_].special):
            tokenizer.add_special_tokens([token])


def _agree_on_added_tokens(
    tokenizer: Tokenizer, config: dict[str, Any], start: list[int], after: list[int]
) -> None:
    """Keep the start tokens, but add nothing after a text: a closed prompt cannot be continued."""
    if after:
        names = [tokenizer.id_to_token(id_) for id_ in start]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[*names, "$A"],
            pair=[*names, "$A", "$B:1"],
            special_tokens=list(zip(names, start, strict=True)),
        )
    # Other programs, and transformers 4, read these settings and not the definition.
    actual = {"add_bos_token": bool(start), "add_eos_token": False}
    config |= {key: value for key, value in actual.items() if key in config}
    prefix_space = getattr(tokenizer.pre_tokenizer, "add_prefix_space", None)
    if prefix_space or (prefix_space is False and "add_prefix_space" in config):
        config["add_prefix_space"] = prefix_space
