"""The training loop."""

import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.launch import Exit, StopRequest
from mamba2_megatron.training.batches import Batches
from mamba2_megatron.training.engine import Engine, StepResult
from mamba2_megatron.training.metrics import Row
from mamba2_megatron.training.monitor import Monitor
from mamba2_megatron.training.pace import Pace
from mamba2_megatron.training.profiling import trace
from mamba2_megatron.training.report import Report
from mamba2_megatron.training.state import TrainState

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    batch: Batch
    result: StepResult
    row: Row  # for metrics.jsonl
    stats: Row  # for stats.jsonl, or empty
    data_wait: float  # this rank's seconds


@dataclass
class Trainer:
    """Every rank runs this loop, and takes each branch on values that all ranks share."""

    config: Config
    runtime: DistributedRuntime
    data: TrainingData
    batches: Batches
    engine: Engine
    state: TrainState
    report: Report

    def __post_init__(self) -> None:
        run_dir = Path(self.config.run.dir) if self.runtime.rank == 0 else None
        self._monitor = Monitor(self.engine, self.runtime.device, run_dir)
        self._pace = Pace(self.runtime)
        self._source_names = self.data.mixture.names
        self._in_a_spike = False

    def run(self, stop_request: StopRequest) -> Exit | None:
        """Take the steps of one phase. Return None if the run is to go on in another."""
        config = self.config
        runtime = self.runtime
        state = self.state
        runtime.expect_io()  # the first step compiles
        state.record_data_order()
        clock = time.perf_counter()
        stop = False
        while state.progress.step < config.last_step and not stop and not state.phase_is_over:
            step = self._take_step()
            row = step.row
            started, clock = clock, time.perf_counter()
            row["tokens_per_s"] = config.tokens_per_step / (clock - started)
            runtime.expect_step()

            rolls_back = self._needs_rollback(row)
            diagnosis = self._diagnose(step, rolls_back)
            if not rolls_back and self._validation_is_due():
                row |= self._validate()

            # The ranks agree on all of these in one reduction.
            own = self._pace.own_figures(step.data_wait, step.result.own_seconds, clock - started)
            *figures, asked, overdue = runtime.largest(
                *own, bool(stop_request), state.save_is_overdue()
            )
            self.report.step(row | self._pace.row(row["step"], figures), step.stats)
            if diagnosis:
                self.report.went_wrong(row, diagnosis, will_be_undone=rolls_back)
            if rolls_back:
                self._roll_back(row)
                continue
            self._stop_if_diverged()

            if state.phase_is_over:
                state.progress.forget_losses()
            stop = bool(asked)
            if stop or overdue or self._save_is_due():
                self._save()
            state.raise_if_save_failed()

        runtime.expect_io()
        state.finish_saving()
        if not config.checkpoint.every:  # or else each save has checked
            state.check_data_unchanged()
        return self._outcome() if stop or state.progress.step >= config.last_step else None

    def _take_step(self) -> _Step:
        config, progress = self.config, self.state.progress
        step = progress.step + 1
        lr = self.state.schedule.rate(step)
        segment = self.state.history.current
        traced = step in config.run.profile_steps and self.runtime.rank == 0
        with trace(Path(config.run.dir), step) if traced else nullcontext():
            asked_at = time.perf_counter()
            batch = self.batches.at(segment, step)
            data_wait = time.perf_counter() - asked_at
            if config.run.stats_every and step % config.run.stats_every == 0:
                sample = self.batches.to_observe(segment, step)
                result, stats = self._monitor.step(batch, lr, sample)
            else:
                result, stats = self.engine.step(batch, lr), {}

        progress.advance(
            config.train.global_batch, config.data.seq_len, result.loss, result.skipped
        )
        row = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": lr}
        row |= {"samples": progress.samples, "tokens": progress.tokens}
        row |= {"skipped": result.skipped, "rollbacks": progress.rollbacks}
        for source, loss in result.source_losses.items():
            row[f"train_loss/{self._source_names[source]}"] = loss
        return _Step(batch, result, row | result.statistics, stats, data_wait)

    def _diagnose(self, step: _Step, rolls_back: bool) -> str | None:
        """If the step was skipped, or began a spike. It then gets statistics, if it has none."""
        result, progress = step.result, self.state.progress
        goes_on_spiking = self._in_a_spike
        self._in_a_spike = not result.skipped and progress.is_unusual(result.loss)
        if not (result.skipped or rolls_back or self._in_a_spike):
            self._monitor.went_well(progress.step, result, step.stats)
            return None
        if self._in_a_spike and goes_on_spiking and not rolls_back:
            return None
        # Or else the GPU may have no room for one, and a step that can be skipped would crash.
        batch = step.batch if self.config.has_forward_only_passes else None
        stats, diagnosis = self._monitor.diagnose(batch, result)
        self.runtime.expect_step()
        if self.config.run.stats_every and not step.stats:
            step.stats = stats
        if result.skipped:
            return diagnosis
        usual = progress.usual_loss()
        rise = f"Step {progress.step} has a loss of {result.loss:.4g}, where {usual:.4g} is usual."
        return f"{rise} {diagnosis}"

    def _outcome(self) -> Exit:
        config, step = self.config, self.state.progress.step
        if step < config.train.steps:
            logger.info("Stopped after step %d.", step)
        if step >= config.last_step:
            return Exit.DONE
        if not config.checkpoint.every:  # so a requeued job would only start all over
            raise UserError(
                "The run was interrupted, and with checkpoint.every=0 it saved nothing."
            )
        return Exit.INTERRUPTED

    def _validation_is_due(self) -> bool:
        step, train = self.state.progress.step, self.config.train
        return train.valid_every > 0 and (step % train.valid_every == 0 or step == train.steps)

    def _validate(self) -> Row:
        row = {}
        for name, source in self.data.validation.items():
            samples, total = min(len(source), self.config.train.valid_samples), 0.0
            for batch in self.batches.of_validation(source, samples):
                total += self.engine.total_loss(batch)
                self.runtime.expect_step()
            row[f"valid_loss/{name}"] = total / samples
        return row

    def _save_is_due(self) -> bool:
        step, checkpoint = self.state.progress.step, self.config.checkpoint
        return checkpoint.every > 0 and (
            step % checkpoint.every == 0
            or checkpoint.is_milestone(step)
            or step == self.config.last_step
            or self.state.phase_is_over
        )

    def _save(self) -> None:
        self.runtime.expect_io()
        self.report.sync()
        self.state.save()
        self.runtime.expect_step()

    def _stop_if_diverged(self) -> None:
        progress = self.state.progress
        if progress.skips_in_a_row >= self.config.guard.max_skips:
            raise UserError(
                f"The run has diverged: the loss or gradient was not finite for "
                f"{progress.skips_in_a_row} steps in a row, up to step {progress.step} "
                "(guard.max_skips). None of them changed the weights. Resume with a lower optim.lr "
                "and 'run.allow_changes=[optim.lr]', or look for a faulty GPU."
            )

    def _needs_rollback(self, row: Row) -> bool:
        factor, usual = self.config.guard.spike_factor, self.state.progress.usual_loss()
        return factor is not None and not row["skipped"] and row["loss"] > factor * usual

    def _roll_back(self, row: Row) -> None:
        spike = self.state.progress
        usual, loss = spike.usual_loss(), row["loss"]
        rise = f"The loss spiked from {usual:.4g} to {loss:.4g} at step {spike.step}"
        if spike.rollbacks >= self.config.guard.max_rollbacks:
            raise UserError(
                f"The run has diverged. {rise}, after {spike.rollbacks} rollbacks. Resume with a "
                "lower optim.lr and 'run.allow_changes=[optim.lr]', or raise guard.max_rollbacks."
            )
        self.runtime.expect_io()
        self.state.roll_back()
        step = self.state.progress.step
        logger.warning("%s. Rolled back to step %d, skipping the batches between.", rise, step)
        self.report.rewind(step)
        self._monitor.forget()
        self._in_a_spike = False
        self.state.record_data_order()
