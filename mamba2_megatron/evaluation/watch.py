"""`m2m eval --watch`: score each checkpoint of a run, and add the scores to the run's curves."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint
from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.config.training import TrainConfig
from mamba2_megatron.data.source import short_names
from mamba2_megatron.errors import TransientError, UserError, with_retries
from mamba2_megatron.evaluation.backlog import POLL_SECONDS, Backlog, Saved
from mamba2_megatron.training.metrics import MetricsFile, Row, read_rows
from mamba2_megatron.training.run_folder import RECORD, read_id, read_settings
from mamba2_megatron.training.scores import EVAL_LOSS, SCORES_FILE, numbers_of
from mamba2_megatron.training.tensorboard_log import TENSORBOARD_FOLDER, TensorBoardLog
from mamba2_megatron.training.wandb_log import WandbLog

logger = logging.getLogger(__name__)

# For a run that was launched at the same moment to make its folder.
START_PATIENCE_SECONDS = 30.0

Scores = dict[str, Any]  # as `m2m eval --output` writes them


def watch(run_dir: Path, score: Callable[[Checkpoint], Scores], request: dict[str, Any]) -> None:
    """Until the run's last step has been scored.

    `request` says what `score` measures. Checkpoints with a row for the same one are passed over.
    """
    run_id = _wait_for_run(run_dir)
    rows = (row for row in read_rows(run_dir, SCORES_FILE) if row.get("request") == request)
    scored = {Saved(row["step"], row["manifest_sha256"]) for row in rows}
    with ExitStack() as held:
        backlog = held.enter_context(Backlog(run_dir, scored))
        curves = _Curves(run_dir, run_id, held)
        logger.info("Watching %s. The scores go to %s.", run_dir, run_dir / SCORES_FILE)
        while True:
            train = _train_settings(run_dir, run_id)
            has_ended = max(backlog.folder.steps(), default=0) >= train.last_step
            if saved := backlog.oldest():
                if row := _score(backlog, saved, score):
                    curves.add(row | {"manifest_sha256": saved.checksum, "request": request})
                backlog.finish(saved)
            elif has_ended:
                logger.info("%s has ended, and no checkpoint is left to score.", run_dir)
                if train.last_step < train.steps:
                    logger.info("It is at its train.stop_at. Watch it again once it has resumed.")
                return
            else:
                time.sleep(POLL_SECONDS)


def _wait_for_run(run_dir: Path) -> str:
    """Return its id, once it has settings."""
    deadline = time.monotonic() + START_PATIENCE_SECONDS
    is_a_model = any(run_dir.glob("*.safetensors")) and not (run_dir / RECORD).exists()
    if run_dir.is_file() or is_a_model:
        raise UserError(f"{run_dir} is no run folder. With --watch, name the run.dir of a run.")
    if not (run_dir / "config.yaml").exists():
        logger.info("Waiting for a run to start in %s.", run_dir)
    while not (run_dir / RECORD).exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"No run has started in {run_dir} after {START_PATIENCE_SECONDS:g} s. Name the "
                "run.dir of a run. If its job is in a queue, watch it once it has begun."
            )
        time.sleep(POLL_SECONDS)
    if not os.access(run_dir, os.W_OK):
        raise UserError(f"--watch adds {SCORES_FILE} to {run_dir}, where you may not write.")
    while not (run_dir / "config.yaml").exists():
        time.sleep(POLL_SECONDS)
    return read_id(run_dir / RECORD)


def _train_settings(run_dir: Path, run_id: str) -> TrainConfig:
    """Read anew each time, for a resume may extend the run."""
    if not (run_dir / RECORD).exists() or read_id(run_dir / RECORD) != run_id:
        raise UserError(f"{run_dir} was deleted, moved or replaced while it was being watched.")
    settings = read_settings(run_dir)
    if not settings["checkpoint"]["every"]:
        raise UserError(f"{run_dir} has checkpoint.every=0, so it saves nothing to score.")
    return TrainConfig(**{key: settings["train"][key] for key in ("steps", "stop_at")})


def _score(backlog: Backlog, saved: Saved, score: Callable[[Checkpoint], Scores]) -> Row | None:
    try:
        checkpoint = Checkpoint(backlog.folder.of_step(saved.step), hold=True)
        if backlog.is_current(saved):
            with_retries(
                partial(checkpoint.verify, with_optimizer=False), f"read {checkpoint.path}"
            )
            print(f"step {saved.step}", flush=True)
            rollbacks = checkpoint.manifest.state["rollbacks"]
            return {"step": saved.step, "rollbacks": rollbacks} | _as_row(score(checkpoint))
    except (UserError, TransientError, OSError) as error:
        if backlog.is_current(saved):
            if not isinstance(error, DamagedCheckpoint):
                raise
            logger.warning("%s It is not scored.", error)
            return None
    logger.warning("Step %d was removed or rolled back before it could be scored.", saved.step)
    return None


def _as_row(scores: Scores) -> Row:
    names = short_names([*scores["data"]])
    files = zip(names, scores["data"].values(), strict=True)
    row = {f"{EVAL_LOSS}{name}": found["loss"] for name, found in files}
    for task, results in scores["tasks"].items():
        for key, value in results.items():  # a score's is METRIC,FILTER
            if "," in key and "_stderr," not in key and not isinstance(value, str):
                row[f"{key.removesuffix(',none')}/{task}"] = float(value)
    return row


class _Curves:
    """The run folder, and whichever of TensorBoard and wandb the run logs to.

    Each of those takes one writer for a run, so the scores are a second run beside the first.
    """

    def __init__(self, run_dir: Path, run_id: str, held: ExitStack) -> None:
        settings = read_settings(run_dir)
        self._file = MetricsFile(run_dir, SCORES_FILE)
        self._last_step = 0
        self._tensorboard = None
        self._wandb = None
        if settings["run"].get("tensorboard"):
            self._tensorboard = TensorBoardLog(run_dir / TENSORBOARD_FOLDER / "eval")
            held.callback(self._tensorboard.close)
            self._tensorboard.rewind(settings["train"]["steps"])  # TensorBoard ignores the first
        if settings["run"]["wandb"]["project"]:
            name = f"{run_dir.resolve().name}-eval"
            wandb = self._wandb = WandbLog(settings, run_dir, f"{run_id}-eval", name)
            held.push(lambda kind, *_: wandb.finish(failed=kind not in (None, KeyboardInterrupt)))

    def add(self, row: Row) -> None:
        with_retries(partial(self._file.append, row), f"write {SCORES_FILE}")
        numbers = {key: row[key] for key in ("step", "rollbacks")} | numbers_of(row)
        if self._tensorboard:
            if row["step"] <= self._last_step:  # the run has rolled back
                self._tensorboard.rewind(row["step"] - 1)
            self._tensorboard.log(numbers)
            self._tensorboard.flush()
        if self._wandb:
            self._wandb.log(numbers)
        self._last_step = row["step"]
