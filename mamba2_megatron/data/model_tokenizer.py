"""The tokenizer of a model, which joins its data's tokenizer to the settings it came with."""

import logging
from pathlib import Path

from mamba2_megatron.data.tokenizer import TokenizerRecord, load_tokenizer
from mamba2_megatron.data.tokenizer_folder import holds_tokenizer, read_model_settings

logger = logging.getLogger(__name__)


def saved_tokenizer(folder: Path | None) -> TokenizerRecord | None:
    """The one in a source's `tokenizer_folder`, if it has any."""
    return load_tokenizer(str(folder)) if folder and holds_tokenizer(folder) else None


def disagreement(learnt: TokenizerRecord, data: TokenizerRecord) -> str | None:
    """How token files differ from what a model learnt, as a clause. None if they suit it."""
    if learnt.fingerprint != data.fingerprint:
        clause = f"learnt the tokenizer {learnt.name}, and the data has {data.name}"
        if _same_vocabulary(learnt, data):
            ends = [tokenizer.full_config["eos_token"] for tokenizer in (learnt, data)]
            clause += f", which ends documents with {ends[1]} and not {ends[0]}"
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
    config, generation = tokenizer.full_config, tokenizer.full_generation
    if learnt and _same_vocabulary(learnt, tokenizer):
        kept = {key: value for key, value in learnt.full_config.items() if value is not None}
        if config.get("chat_template") not in (None, kept.get("chat_template")):
            whose = "model's" if "chat_template" in kept else "data's"
            logger.info("The model and the data differ in chat template. The %s is kept.", whose)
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


def _holds_ids(generation_setting: str) -> bool:
    return generation_setting.endswith(("_id", "_ids", "suppress_tokens", "sequence_bias"))
