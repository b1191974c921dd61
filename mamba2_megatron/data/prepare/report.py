"""What `m2m prepare` tells the user as it works."""

import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

_MOST_FILES_LISTED = 200


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def list_passed_over(reasons: Mapping[Path, str]) -> None:
    """Each file with its reason. Those past the first few hundred are counted by their kind."""
    paths = sorted(reasons)
    for path in paths[:_MOST_FILES_LISTED]:
        say(f"Passed over: {path} ({reasons[path]})")
    rest = Counter((path.suffix, reasons[path]) for path in paths[_MOST_FILES_LISTED:])
    for (suffix, reason), count in rest.items():
        say(f"Passed over: {count:,} more named *{suffix} ({reason})")


def say_tally(tally: Mapping[str, int], kept_special_tokens: bool) -> None:
    """All that was left out, or that did not become the tokens that one might expect."""
    lines = {
        "bad_rows": "Bad rows skipped: {:,}",
        "empty_texts": "Empty texts left out: {:,}",
        "special_tokens": (
            "Special tokens in the text, such as chat markers: {:,}. They were kept."
            if kept_special_tokens
            else "Special tokens in the text, such as chat markers: {:,}. They were tokenised as "
            "ordinary text; --keep-special-tokens keeps them."
        ),
        "unknown_tokens": "Unknown tokens, for text that the tokenizer cannot spell: {:,}",
    }
    for name, line in lines.items():
        if tally.get(name):
            say(line.format(tally[name]))


def progress_bar(done: int, total: int) -> tqdm:
    seconds = 0.2 if sys.stderr.isatty() else 30  # a batch job's log gets a few lines
    return tqdm(
        desc="Tokenising", initial=done, total=total, unit="B", unit_scale=True,
        mininterval=seconds, maxinterval=2 * seconds,
    )  # fmt: skip
