"""The tokenizer of a model, which joins its data's tokenizer to the settings it came with."""

import logging
from pathlib import Path

from mamba2_megatron.data.tokenizer import TokenizerRecord, load_tokenizer
from mamba2_megatron.data.tokenizer_folder import holds_tokenizer, read_model_settings
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


def saved_tokenizer(folder: Path | None) -> TokenizerRecord | None:
    """The one in a source's `tokenizer_folder`, if it has any."""
    return load_tokenizer(str(folder)) if folder and holds_tokenizer(folder) else None


def named_tokenizer(name: str, folder: Path | None) -> TokenizerRecord:
    """The tokenizer `name`, in place of the one in `folder`, whose settings fill its gaps."""
    named = load_tokenizer(name)
    try:
        learnt = saved_tokenizer(folder)
    except UserError:  # a reason to name another
        learnt = None
    if learnt and not _extends(named, learnt):
        raise UserError(
            f"The model learnt the tokenizer {learnt.name}, and {named.name} gives its ids to "
            "other text, so the results would be nonsense. Leave out --tokenizer. If the model's "
            "own is the wrong one, export the model, delete tokenizer.json there, and use that."
        )
    joined = _with_model_settings(named, learnt, folder)
    config = joined.full_config | named.full_config
    generation = joined.full_generation | named.generation
    return joined.with_settings(config, generation, joined.max_positions)


def disagreement(learnt: TokenizerRecord, data: TokenizerRecord) -> str | None:
    """How token files differ from what a model learnt, as a clause. None if they suit it."""
    if learnt.fingerprint != data.fingerprint:
        clause = f"learnt the tokenizer {learnt.name}, and the data has {data.name}"
        if _same_vocabulary(learnt, data):
            clause += f", which ends documents with {data.end_text} and not {learnt.end_text}"
        return clause
    if learnt.start_tokens != data.start_tokens:
        theirs, ours = (
            tokenizer.decode(tokenizer.start_tokens, show_special=True) or "no start token"
            for tokenizer in (learnt, data)
        )
        return f"learnt texts that begin with {theirs}, and the data's begin with {ours}"
    return None


def inherit(
    tokenizer: TokenizerRecord | None, learnt: TokenizerRecord | None, folder: Path | None = None
) -> TokenizerRecord | None:
    """What a run saves: its data's `tokenizer`, with the settings of the model that it continues.

    Args:
        learnt: that model's tokenizer. Its settings win, and the data's fill the gaps.
        folder: that model's `tokenizer_folder`, for a model with settings but no tokenizer.
    """
    if tokenizer is None:
        return learnt
    joined = _with_model_settings(tokenizer, learnt, folder)
    if tokenizer.config.get("chat_template") not in (None, joined.config.get("chat_template")):
        logger.warning(
            "The model keeps its own chat template, which differs from that of the data's "
            "tokenizer. To change it, give m2m export a --tokenizer."
        )
    return joined


def _with_model_settings(
    tokenizer: TokenizerRecord, learnt: TokenizerRecord | None, folder: Path | None
) -> TokenizerRecord:
    config, generation = tokenizer.full_config, tokenizer.full_generation
    if learnt and _same_vocabulary(learnt, tokenizer):
        kept = {key: value for key, value in learnt.full_config.items() if value is not None}
        kept["bos_token"] = learnt.full_config["bos_token"]
        if learnt.start_tokens != tokenizer.start_tokens:
            kept = {key: value for key, value in kept.items() if "bos_token" not in key}
        generation |= learnt.full_generation
        return tokenizer.with_settings(config | kept, generation, learnt.max_positions)
    if learnt:
        settings, max_positions = learnt.generation, learnt.max_positions
    else:
        settings, max_positions = read_model_settings(folder) if folder else ({}, None)
    # Ids mean nothing in another vocabulary, but settings such as the temperature do.
    generation |= {key: value for key, value in settings.items() if not _holds_ids(key)}
    return tokenizer.with_settings(config, generation, max_positions)


def _same_vocabulary(first: TokenizerRecord, second: TokenizerRecord) -> bool:
    return first.backend.get_vocab() == second.backend.get_vocab()


def _extends(tokenizer: TokenizerRecord, learnt: TokenizerRecord) -> bool:
    """Tokens may be added, and added ones renamed, as spare ones are for a new chat template."""
    added = learnt.backend.get_added_tokens_decoder()
    ids = tokenizer.backend.get_vocab()
    return all(
        id_ in added or ids.get(token) == id_ for token, id_ in learnt.backend.get_vocab().items()
    )


def _holds_ids(generation_setting: str) -> bool:
    return generation_setting.endswith(("_id", "_ids", "suppress_tokens", "sequence_bias"))
