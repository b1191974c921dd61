"""Where a tokenizer puts special tokens, and keeping them out of ordinary text."""

import hashlib
import json
import re
from collections.abc import Set
from typing import Any

from tokenizers import Tokenizer, models


def added_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer's post-processor puts before a text, and after it."""
    # Run on a one-word vocabulary, since no word is sure to have a token in the real one.
    probe = Tokenizer(models.WordLevel({"text": 0}, unk_token="text"))
    if tokenizer.post_processor is not None:
        probe.post_processor = tokenizer.post_processor
    encoding = probe.encode("text")
    place = encoding.special_tokens_mask.index(0)
    return encoding.ids[:place], encoding.ids[place + 1 :]


def without_special_tokens(definition: str, hidden: Set[str]) -> Tokenizer:
    """An encoder with the same ids, in which no text becomes one of the `hidden` tokens.

    The library's `encode_special_tokens` is not enough: it leaves them in the model's own
    vocabulary, where Unigram finds T5's "</s>". So they are renamed to what no text holds.
    """
    content = json.loads(definition)
    salt = hashlib.sha256(definition.encode()).hexdigest()[:32]
    renamed = {token: f"\uffff{salt}{index}\uffff" for index, token in enumerate(sorted(hidden))}
    # A character or a fallback byte has no other spelling, so it stays in the vocabulary.
    model = content["model"]
    in_vocab = {token for token, _ in model["vocab"]} if "unk_id" in model else model["vocab"]
    renamed = {
        token: name
        for token, name in renamed.items()
        if not (token in in_vocab and re.fullmatch(r".|<0x[0-9A-F]{2}>", token, re.DOTALL))
    }
    for added in content["added_tokens"]:
        if added["content"] in renamed:
            added.update(content=renamed[added["content"]], normalized=False)
    if "unk_id" in model:  # Unigram
        model["vocab"] = [[renamed.get(token, token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {renamed.get(token, token): id_ for token, id_ in model["vocab"].items()}
        model["unk_token"] = renamed.get(model["unk_token"], model["unk_token"])
    if "merges" in model:  # BPE
        if model["unk_token"] is None and not _spells_bytes(content["pre_tokenizer"]):
            # It would skip a character that it lacks. Looking for this token fails instead.
            model["unk_token"] = "for a character that the vocabulary lacks"
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if renamed.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
    return Tokenizer.from_str(json.dumps(content))


def _spells_bytes(pre_tokenizer: dict[str, Any] | None) -> bool:
    """Some such vocabularies leave out a few control characters, which must not cost a text."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    return any(step["type"] == "ByteLevel" for step in steps)
