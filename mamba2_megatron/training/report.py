"""Telling the user how the run goes: the terminal, the run folder, wandb and TensorBoard."""

import logging
import shlex
import statistics
from collections import deque
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self

import torch

from mamba2_megatron.config.cards import peak_tflops_of
from mamba2_megatron.config.phases import Phase, Position, Stretch, timeline
from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.errors import with_retries
from mamba2_megatron.model.size import flops_per_token, parameter_count
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.training.metrics import (
    METRICS_FILE,
    RESUMES_FILE,
    ROW_FILES,
    STATS_FILE,
    MetricsFile,
    Row,
)
from mamba2_megatron.training.run_folder import require_same_run
from mamba2_megatron.training.tensorboard_log import TENSORBOARD_FOLDER, TensorBoardLog
from mamba2_megatron.training.wandb_log import WandbLog

logger = logging.getLogger(__name__)


def peak_tflops(device: torch.device) -> float | None:
    return peak_tflops_of(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


class Report:
    """A context manager. Every rank has one, and only rank 0's writes anything."""

    def __init__(self, config: Config, runtime: DistributedRuntime, run_id: str) -> None:
        self._config = config
        self._runtime = runtime
        self._run_id = run_id
        run_dir = Path(config.run.dir)
        names = ROW_FILES if runtime.rank == 0 else ()
        self._files = {name: MetricsFile(run_dir, name) for name in names}
        self._tensorboard = None
        if runtime.rank == 0 and config.run.tensorboard:
            self._tensorboard = TensorBoardLog(run_dir / TENSORBOARD_FOLDER)
        self._wandb = None
        if runtime.rank == 0 and config.run.wandb.project:
            self._wandb = WandbLog(asdict(config), run_dir, run_id, run_dir.name)
        self._speeds: deque[float] = deque(maxlen=max(20, config.run.log_every))
        self._full_speed = self._speed_at_peak()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._runtime.expect_io()
            self._wandb.finish(failed=kind is not None)

    def introduce(self, epochs: dict[str, float], phases: list[Stretch]) -> None:
        if not self._files:
            return
        config, runtime = self._config, self._runtime
        train, layout = config.train, config.parallel
        zero = f", under DeepSpeed's ZeRO {layout.zero}" if layout.engine == "deepspeed" else ""
        ep = f", ep {layout.ep}" if layout.ep > 1 else ""
        lines = [
            f"Run:    {config.run.dir}",
            f"Model:  {parameter_count(config.model):,} parameters in "
            f"{len(config.model.pattern)} layers, {train.precision}",
            f"Ranks:  {runtime.size} on {runtime.device.type} "
            f"(dp {layout.dp(runtime.size)}, tp {layout.tp}, cp {layout.cp}, pp {layout.pp}{ep})"
            f"{zero}",
            f"Steps:  {train.steps:,} of {train.global_batch} x {config.data.seq_len} tokens, "
            f"in micro-batches of {train.micro_batch}, at a peak rate of {config.optim.lr:g}",
            *([f"Memory: {Choices.of(config)}"] if runtime.device.type == "cuda" else []),
            *(f"Phase {part.phase.number}: {part}" for part in phases if train.phases),
            "Epochs: " + ", ".join(f"{count:.3g} of {name}" for name, count in epochs.items()),
        ]
        logger.info("\n".join(lines))

    def enter(self, phase: Phase, position: Position) -> None:
        self._config = phase.config
        self._speeds.clear()
        self._full_speed = self._speed_at_peak()
        if self._files:
            stretch = timeline(phase.config, position)[0]
            logger.info("Phase %d: %s, at %s.", phase.number, stretch, Choices.of(phase.config))

    def step(self, row: Row, stats: Row) -> None:
        """`stats` are the per-layer statistics, if this step has any."""
        if not self._files:
            return
        if self._full_speed:
            row = row | {"mfu": row["tokens_per_s"] / self._full_speed}
        require_same_run(Path(self._config.run.dir), self._run_id)
        self._append(METRICS_FILE, row)
        if stats:
            self._append(STATS_FILE, {key: row[key] for key in ("step", "rollbacks")} | stats)
        for service in self._tensorboard, self._wandb:
            if service:
                service.log(row | stats)

        step, first = row["step"], not self._speeds
        self._speeds.append(row["tokens_per_s"])
        if first or step % self._config.run.log_every == 0 or step == self._config.last_step:
            logger.info(self._progress_line(row))
        if row["skipped"]:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
        for key, loss in row.items():
            if key.startswith("valid_loss/"):
                logger.info("step %d  validation loss %.4f on %s", step, loss, key.split("/", 1)[1])

    def went_wrong(self, row: Row, diagnosis: str, will_be_undone: bool) -> None:
        command = ["m2m", "inspect", self._config.run.dir, "--step", str(row["step"])]
        command += ["--rollbacks", str(row["rollbacks"])] * will_be_undone
        logger.warning("%s To see its batch:\n  %s", diagnosis, shlex.join(command))

    def sync(self) -> None:
        for name, file in self._files.items():
            with_retries(file.sync, f"write {name}")
        if self._tensorboard:
            self._tensorboard.flush()

    def start_from(self, step: int, is_branch: bool) -> None:
        self.rewind(0 if is_branch else step)
        if self._files and step and not is_branch:
            self._append(RESUMES_FILE, {"step": step})

    def rewind(self, step: int) -> None:
        for name, file in self._files.items():
            with_retries(partial(file.rewind, step), f"write {name}")
        if self._tensorboard:
            self._tensorboard.rewind(step)

    def _append(self, name: str, row: Row) -> None:
        with_retries(partial(self._files[name].append, row), f"write {name}")

    def _speed_at_peak(self) -> float | None:
        """In tokens/s, at an MFU of 100%."""
        config, runtime = self._config, self._runtime
        peak = config.run.peak_tflops or peak_tflops(runtime.device)
        flops = flops_per_token(config.model, config.data.seq_len)
        return peak and runtime.size * peak * 1e12 / flops

    def _progress_line(self, row: Row) -> str:
        config = self._config
        speed = statistics.median(self._speeds)
        end = timeline(config, Position(row["step"], row["tokens"]), config.last_step)[-1]
        tokens_left = end.tokens - row["tokens"]
        mfu = f"{speed / self._full_speed:.1%}" if self._full_speed else "n/a"
        return (
            f"step {row['step']}/{config.train.steps}  loss {row['loss']:.4f}  "
            f"grad norm {row['grad_norm']:.3f}  lr {row['lr']:.2e}  {speed:,.0f} tokens/s  "
            f"MFU {mfu}  {timedelta(seconds=round(tokens_left / speed))} left"
        )
