"""The `data` settings: which tokens a run reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from mamba2_megatron.errors import UserError


@dataclass
class DataConfig:
    # Token-file prefixes, [a, b], or each after its weight, [0.7, a, 0.3, b].
    # With none, the run trains and validates on the built-in corpus.
    train: list[Any] = field(default_factory=list)
    valid: list[Any] = field(default_factory=list)
    seq_len: int = 2048
    reset_at_documents: bool = False
    # The id that ends a document in files from other tools. Without it, their index decides.
    end_token: int | None = None
    # A run that would read the built-in corpus more often has probably lost its data.train.
    max_builtin_epochs: float | None = 10.0


def parse_sources(setting: str, entries: Iterable[Any]) -> dict[str, Fraction | None]:
    """Each prefix of `data.train` or `data.valid` with its weight, or all with None."""
    entries = list(entries)
    if all(isinstance(entry, str) for entry in entries):
        prefixes, weights = entries, []
    else:
        prefixes, weights = entries[1::2], entries[::2]
        if (
            len(prefixes) != len(weights)
            or not all(isinstance(prefix, str) for prefix in prefixes)
            or not all(type(weight) in (int, float) for weight in weights)
        ):
            raise UserError(
                f"{setting} is {entries}. List token-file prefixes, as in {setting}=[web,code], "
                f"or put a weight before every one, as in {setting}=[0.7,web,0.3,code]. Write a "
                "prefix that looks like a number with its folder, as in ./2023."
            )
    for prefix in prefixes:
        if prefixes.count(prefix) > 1:
            raise UserError(f"{setting} lists {prefix} twice. List it once, with a larger weight.")
    if not weights:
        return dict.fromkeys(prefixes)
    if setting == "data.valid":
        raise UserError(
            f"data.valid is {entries}, but it takes no weights: each source gets a loss of its "
            "own. List the prefixes alone, and write one that looks like a number as ./2023."
        )
    if not all(0 < weight < math.inf for weight in weights):
        raise UserError(
            f"{setting} has the weights {weights}. Make each a number above 0, "
            "or leave its source out."
        )
    # Through the decimal text, so that 0.7 to 0.3 is exactly 7 to 3.
    return {prefix: Fraction(str(weight)) for prefix, weight in zip(prefixes, weights, strict=True)}
