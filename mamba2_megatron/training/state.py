"""All that a run carries from one step to the next, and its way to and from the disk."""

import logging
import math
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.reader import Checkpoint, first_good
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.phases import Position
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.history import DataHistory
from mamba2_megatron.data.model_tokenizer import inherit, saved_tokenizer
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.training.changes import ORIGINS
from mamba2_megatron.training.data_order import (
    branched_history,
    changed_history,
    final_mixture,
    new_history,
    resumed_history,
)
from mamba2_megatron.training.initial import InitialWeights, set_initial_weights
from mamba2_megatron.training.order_file import write_order
from mamba2_megatron.training.phase_data import PhaseData
from mamba2_megatron.training.phase_engines import PhaseEngines, needs_new_engine
from mamba2_megatron.training.progress import Progress
from mamba2_megatron.training.schedule import Schedule
from mamba2_megatron.training.starting_point import saved_steps

logger = logging.getLogger(__name__)

# In the run folder. With checkpoint.every=0, the state passes through it from engine to engine.
HANDOVER = ".handover"


class TrainState:
    """Every rank calls each method at the same point, starting with `resume`, `branch` or `begin`.

    Attributes:
        phase: the one that `engine` was built for, whose settings a checkpoint has.
        parents: of a branch, as in its manifests.
    """

    history: DataHistory

    def __init__(
        self, start: Position, ranks: RankGroup, data: PhaseData, engines: PhaseEngines
    ) -> None:
        self.phase = engines.phase_at(start)
        self.progress = Progress()
        self.schedule = Schedule.planned(self.config.optim, self.config.train.steps)
        self.parents: list[dict[str, Any]] = []
        self._ranks = ranks
        self._phase_data = data
        self._engines = engines
        self._origins = {key: getattr(self.config.train, key) for key in ORIGINS}
        self._folder = CheckpointFolder(Path(self.config.run.dir))
        self._saved_at = time.monotonic()
        self._tokenizer: TokenizerRecord | None = None
        self._writer: CheckpointWriter | None = None
        self.engine = engines.build(self.phase)

    @property
    def config(self) -> Config:
        return self.phase.config

    @property
    def data(self) -> TrainingData:
        return self._phase_data.of(self.phase)

    @property
    def position(self) -> Position:
        return Position(self.progress.step, self.progress.tokens)

    @property
    def phase_is_over(self) -> bool:
        """Or has yet to begin, after a rollback."""
        return self.progress.tokens not in self.phase

    def resume(self, checkpoint: Checkpoint) -> None:
        """From one of the run's own, which has passed `check_start`."""
        saved = checkpoint.manifest
        self.history = resumed_history(self.config, self.data, saved)
        self.parents = saved.parents
        self._origins = {key: saved.config["train"].get(key) for key in ORIGINS}
        self._take_tokenizer(saved_tokenizer(checkpoint.tokenizer_folder))
        self._load(checkpoint, later_ones_are="damaged")
        logger.info("Resuming from %s.", checkpoint.path)
        self._tidy()

    def branch(self, parent: Checkpoint) -> None:
        """Start a new run from another's checkpoint, which has passed `check_start`."""
        self.history = branched_history(self.config, self.data, parent)
        self.parents = [parent.as_parent()]
        self._origins["init_from"] = parent.manifest.config["train"]["init_from"]
        self._take_tokenizer(saved_tokenizer(parent.tokenizer_folder))
        self._load(parent, later_ones_are="damaged")
        logger.info("Branching from %s.", parent.path)
        self._tidy()
        self.save()  # from now on the parent may go on, or go away

    def begin(self, source: InitialWeights | None) -> None:
        """Start a new run, from the seed or from what `train.init_from` names."""
        self._tidy()
        self._tokenizer = set_initial_weights(self.engine, source, self.config, self.data.tokenizer)
        self.history = new_history(self.config, self.data, final_mixture(source))
        self._open_writer()
        if self.config.guard.spike_factor:
            self.save()  # so that an early spike has somewhere to roll back to

    def enter_next_phase(self) -> None:
        """Call once `phase_is_over`. Unless checkpoint.every=0, this step must have been saved.

        The state reaches a new engine as it would on a resume, so the bits are the same.
        """
        self._phase_data.open_from(self.position)
        phase = self._engines.phase_at(self.position)
        if needs_new_engine(self.config, phase.config):
            checkpoint = self._checkpoint_of_this_step()
            self._writer = None
            self.engine.close()
            del self.engine
            self.engine = self._engines.build(phase)
            self.engine.restore(checkpoint, self.progress.updates)
            del checkpoint  # NFS cannot remove a folder whose files are still open
            self._ranks.gather("loaded", None)
            self._tidy()
        self.phase = phase
        self.history = changed_history(self.history, self.progress.step, self.config, self.data)
        self.progress.samples = self.history.current.samples_of(self.progress.step + 1).start
        self._writer = None  # before the next one takes its memory
        self._take_tokenizer(self._tokenizer)

    def roll_back(self) -> None:
        """Return to well before the step just taken, but go on in the data from after it."""
        self.finish_saving()
        spike_step = self.progress.step
        steps = saved_steps(self._folder, self._ranks)
        latest = spike_step - self.config.guard.rollback_steps
        checkpoint = self._first_good([step for step in steps if step <= latest] or steps[-1:])
        self.history = self.history.rolled_back(spike_step, checkpoint.manifest.step)
        self._load(checkpoint, later_ones_are="rolled_back")

    def epochs(self) -> dict[str, float]:
        """How many times the weights will have gone through each source by the last step."""
        return self._phase_data.epochs(self.history, self.position)[-1]

    def record_data_order(self) -> None:
        """For `m2m inspect`. Call before the first step, and after a rollback."""
        if self._ranks.rank == 0:
            write_order(Path(self.config.run.dir), self.history)

    def check_data_unchanged(self) -> None:
        """Each node may have a copy of its own, so every rank looks, and all stop together."""
        try:
            self.data.check_unchanged()
            fault = None
        except UserError as error:
            fault = str(error)
        faults = self._ranks.gather("data", fault)
        unsaved = f"Step {self.progress.step} was not saved."
        if all(faults):
            raise UserError(f"{faults[0]}\n{unsaved}")
        for rank, found in enumerate(faults):
            if found:  # it may be that node's mount, and a resume compares the files anyway
                raise TransientError(f"On rank {rank}, but not on every rank: {found}\n{unsaved}")

    def save_is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self.config.checkpoint.every_minutes or math.inf
        return self._writer is not None and time.monotonic() - self._saved_at > 60 * minutes

    def save(self) -> None:
        if self._writer:
            self.check_data_unchanged()
            self._writer.save(self._manifest(), self.engine.tensors())
            self._saved_at = time.monotonic()

    def raise_if_save_failed(self) -> None:
        if self._writer:
            self._writer.raise_if_failed()

    def finish_saving(self) -> None:
        if self._writer:
            self._writer.wait()

    def _manifest(self) -> Manifest:
        settings = asdict(self.config)
        settings["train"] |= self._origins
        return Manifest(
            step=self.progress.step,
            config=settings,
            data=self.data.identity(),
            state=asdict(self.progress),
            data_order=self.history.to_json(),
            schedule=self.schedule.to_json(),
            phases=self._phase_data.records(),
            parents=self.parents,
        )

    def _take_tokenizer(self, learnt: TokenizerRecord | None) -> None:
        self._tokenizer = inherit(self.data.tokenizer, learnt)
        self._open_writer()

    def _open_writer(self) -> None:
        if self.config.checkpoint.every:
            files = self._tokenizer.files() if self._tokenizer else {}
            extras = {f"tokenizer/{name}": content for name, content in files.items()}
            self._writer = CheckpointWriter(
                self._folder, self.config.checkpoint, self._ranks, self.engine.tensors(), extras
            )

    def _checkpoint_of_this_step(self) -> Checkpoint:
        folder = self._folder
        if not self.config.checkpoint.every:
            folder = CheckpointFolder(Path(self.config.run.dir, HANDOVER))
            tensors = self.engine.tensors
            writer = CheckpointWriter(folder, self.config.checkpoint, self._ranks, tensors(), {})
            writer.save(self._manifest(), tensors())
            writer.wait()
        return first_good([folder.of_step(self.progress.step)], self._ranks)

    def _tidy(self) -> None:
        if self._ranks.rank == 0:
            self._folder.tidy()
            if (handover := Path(self.config.run.dir, HANDOVER)).exists():
                shutil.rmtree(handover)
                logger.info("Removed %s, which only carried the state between phases.", handover)

    def _first_good(self, steps: list[int]) -> Checkpoint:
        return first_good([self._folder.of_step(step) for step in steps], self._ranks)

    def _load(self, checkpoint: Checkpoint, later_ones_are: str) -> None:
        """The place in the data is not the checkpoint's, but that of `self.history`."""
        segment = self.history.current
        self.progress = Progress(**checkpoint.manifest.state)
        self.progress.samples = segment.samples_of(self.progress.step + 1).start
        self.progress.rollbacks = segment.rollbacks
        new_data = segment.first_step > self.progress.step and segment.spike_step is None
        if new_data or checkpoint.model_config.rotary_base != self.config.model.rotary_base:
            self.progress.forget_losses()
        self.schedule = Schedule.resumed(checkpoint.manifest, self.config)
        self.engine.restore(checkpoint, self.progress.updates)
        self._ranks.gather("loaded", None)  # nothing moves while a rank may still be reading
        if self._ranks.rank == 0:
            self._folder.set_aside_after(self.progress.step, later_ones_are)
