"""Telling by their names which files are held out from training."""

import os
import re
from collections.abc import Sequence
from itertools import compress

from mamba2_megatron.errors import UserError

# The words by which `datasets` knows a split, and a few more that corpora use.
_HELD_OUT = re.compile(
    r"(?:val|valid|validation|dev|devtest|test|testing|eval|evaluation|heldout|holdout)"
    r"(?:set|data|split)?"
)
_DISTANT_DEV = re.compile(r"/dev(?=/.*/)", re.IGNORECASE)  # above the folder that holds the file
_TRAINING = {"train", "training"}
_WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out(?![a-z]))|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def looks_held_out(name: str) -> bool:
    return bool(_held_out_words(name))


def names_a_split(folder_name: str) -> bool:
    """Stricter than `looks_held_out`: validation/ holds such files, but dev/ may hold anything."""
    return folder_name.lower() in ("val", "valid", "validation")


def which_are_held_out(names: Sequence[str]) -> list[bool]:
    found = [_held_out_words(name) for name in names]
    # In eval-corpus-train.txt and eval-corpus-test.txt, "eval" names the corpus.
    has_training = any(_TRAINING & words(name) for name in names)
    shared = set.intersection(*found) if has_training else set()
    return [bool(own - shared) for own in found]


def which_are_of_another_split(names: Sequence[str]) -> list[bool]:
    """Stricter than `which_are_held_out`: train/unit-test.txt could be of either."""
    pairs = zip(names, which_are_held_out(names), strict=True)
    return [is_held_out and not _TRAINING & words(name) for name, is_held_out in pairs]


def refuse_mixture(locations: Sequence[str]) -> bool:
    """Refuse held-out files beside others. Returns whether all of them are held out."""
    held_out = list(compress(locations, which_are_held_out(_distinguishing_names(locations))))
    if 0 < len(held_out) < len(locations):
        raise refusal(held_out)
    return bool(held_out)


def refusal(locations: Sequence[str]) -> UserError:
    more = f" (and {len(locations) - 1:,} more)" if len(locations) > 1 else ""
    return UserError(
        f"{locations[0]}{more} looks held out from training. Name only the files that you want, "
        "or give their folder with --split train. If it is training text, add --include-held-out."
    )


def _distinguishing_names(locations: Sequence[str]) -> list[str]:
    """Without the folders that only say where a corpus lives, such as ~/dev or /scratch/test."""
    shared = os.path.commonprefix(list(locations)).rpartition("/")[0]  # noqa: RUF071
    names = [location[len(shared) :] for location in locations]
    if any(_TRAINING & words(name.rpartition("/")[0]) for name in names):
        return names  # the folders are named for splits
    if not shared:  # from different file systems
        return ["/".join(name.split("/")[-2:]) for name in names]
    return [_DISTANT_DEV.sub("", name) for name in names]


def _held_out_words(name: str) -> set[str]:
    return set(filter(_HELD_OUT.fullmatch, words(name)))


def words(name: str) -> set[str]:
    """The words of c4-validation.00.json, wiki.test.txt or StoriesValid.txt, in lower case."""
    return {re.sub("[-_ ]", "", word).lower() for word in _WORD.findall(name)}
