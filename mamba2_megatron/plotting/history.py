"""What a run folder says about each step. Nothing is locked or written, so the run may be live."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import flops_per_token
from mamba2_megatron.training.metrics import RESUMES_FILE, read_rows
from mamba2_megatron.training.order_file import read_order
from mamba2_megatron.training.run_folder import read_id, read_settings
from mamba2_megatron.training.scores import EVAL_LOSS, read_scores

logger = logging.getLogger(__name__)

VALID = "valid_loss/"
COLUMNS = ("step", "tokens", "tokens_per_s", "loss")


@dataclass(frozen=True)
class History:
    """Each array has an entry for every step taken. A loss that was not finite is NaN."""

    name: str
    folder: Path
    model: ModelConfig
    planned_steps: int
    steps: np.ndarray
    tokens: np.ndarray  # so far, like the next two
    flops: np.ndarray
    hours: np.ndarray
    loss: np.ndarray
    valid: dict[str, dict[int, float]]  # by source, then by index into the arrays
    scores: dict[str, dict[int, float]]  # of `m2m eval --watch`: by key, then by step
    marks: dict[str, list[int]]  # the step before each phase, resume and rollback

    @property
    def is_finished(self) -> bool:
        return bool(self.steps[-1] >= self.planned_steps)


def read_histories(paths: Sequence[Path]) -> list[History]:
    """Each is named by the part of its path that the others do not share."""
    found = (run for path in paths for run in _runs_in(path.expanduser()))
    # Not resolved: a link's own name is the one that the user knows.
    folders = list(dict.fromkeys(Path(os.path.abspath(run)) for run in found))  # noqa: PTH100
    if not folders:
        raise UserError(f"{paths[0]} is a file. Name run folders, which hold a metrics.jsonl.")
    shared = os.path.commonpath([folder.parent for folder in folders])
    histories = [_read(folder, str(folder.relative_to(shared))) for folder in folders]
    if not any(histories):
        raise UserError("None of these runs has taken a step yet.")
    return [history for history in histories if history]


def _runs_in(path: Path) -> list[Path]:
    if path.is_file():  # runs/* also matches logs and plots
        return []
    if (path / "run.json").exists():
        return [path]
    if not (inside := sorted(record.parent for record in path.glob("*/run.json"))):
        fault = "is no run folder, and holds none" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}. Name the run.dir of a run.")
    return inside


def _read(folder: Path, name: str) -> History | None:
    read_id(folder / "run.json")  # refuses a later format
    columns, valid = [], dict[str, dict[int, float]]()
    rollbacks: dict[int, int] = {}  # by step
    for index, row in enumerate(_rows(folder / "metrics.jsonl")):
        columns.append([row[key] for key in COLUMNS])
        rollbacks[row["step"]] = row.get("rollbacks", 0)
        for key in (key for key in row if key.startswith(VALID)):
            loss = math.nan if row[key] is None else row[key]
            valid.setdefault(key.removeprefix(VALID), {})[index] = loss
    if not columns:
        logger.warning("%s has not taken a step yet, and is left out.", name)
        return None

    model, seq_len, planned_steps, phase_starts = _settings(folder)
    steps, tokens, speed, loss = np.array(columns, dtype=float).T
    added = np.diff(tokens, prepend=0)
    if steps[0] > 1:  # a branch. Its first step compiles, so that says nothing of its parent's pace
        speed[0] = np.median(speed)
    hours = np.cumsum(added / speed) / 3600
    flops = np.cumsum(added * _flops_per_token(folder, model, seq_len, steps))
    scores = {
        key: {step: math.nan if score is None else score for step, score in by_step.items()}
        for key, by_step in read_scores(folder, rollbacks).items()
    }
    for key in (key for key in scores if key.startswith(EVAL_LOSS)):
        at_indices = {int(steps.searchsorted(step)): x for step, x in scores[key].items()}
        valid[f"{key.removeprefix(EVAL_LOSS)} (eval)"] = at_indices
    begun = (tokens.searchsorted(at) for at in phase_starts if tokens[0] <= at <= tokens[-1])
    marks = {
        "phase": [int(steps[index]) for index in begun],
        "resume": [row["step"] for row in read_rows(folder, RESUMES_FILE)],
        "rollback": [
            step - 1
            for step, count in rollbacks.items()
            if count > rollbacks.get(step - 1, 0 if step == 1 else count)
        ],
    }
    totals = steps, tokens, flops, hours, loss
    return History(name, folder, model, planned_steps, *totals, valid, scores, marks)


def _flops_per_token(
    folder: Path, model: ModelConfig, seq_len: int, steps: np.ndarray
) -> np.ndarray:
    """At each step, for a phase or a resume may have changed the length."""
    flops = np.full(len(steps), float(flops_per_token(model, seq_len)))
    history = read_order(folder)
    for segment in history.segments if history else ():
        flops[steps >= segment.first_step] = flops_per_token(model, segment.mixture.seq_len)
    return flops


def _rows(path: Path) -> Iterator[dict]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and row.keys() >= set(COLUMNS):
                yield row
            elif line.strip() and line.endswith(b"\n"):  # the last may be half written
                raise UserError(f"Line {number} of {path} is not a row that m2m train wrote.")


def _settings(folder: Path) -> tuple[ModelConfig, int, int, list[float]]:
    """The model, the length, the steps planned, and the tokens at which later phases begin."""
    saved = read_settings(folder)
    try:
        train = saved["train"]
        phase_starts = [phase["at_tokens"] for phase in train.get("phases", ())]
        return ModelConfig(**saved["model"]), saved["data"]["seq_len"], train["steps"], phase_starts
    except (KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read the run's settings from {folder / 'config.yaml'}: {error}. If a later "
            "release wrote it, upgrade mamba2-megatron."
        ) from None
