"""scores.jsonl, to which `m2m eval --watch` adds a row for each checkpoint.

Only watchers write it, so a rollback leaves its rows in place. Readers pass over those undone.
"""

from collections.abc import Mapping
from pathlib import Path

from mamba2_megatron.training.metrics import Row, read_rows

SCORES_FILE = "scores.jsonl"
EVAL_LOSS = "eval_loss/"


def read_scores(run_dir: Path, rollbacks: Mapping[int, int]) -> dict[str, dict[int, float | None]]:
    """By key, such as acc/piqa, and then by step. `rollbacks` are those of each step's metrics."""
    scores: dict[str, dict[int, float | None]] = {}
    for row in read_rows(run_dir, SCORES_FILE):
        if rollbacks.get(row["step"]) == row.get("rollbacks"):
            for key, value in numbers_of(row).items():
                scores.setdefault(key, {})[row["step"]] = value
    return {key: dict(sorted(by_step.items())) for key, by_step in scores.items()}


def numbers_of(row: Row) -> Row:
    return {key: value for key, value in row.items() if "/" in key}
