"""All that a run carries from one step to the next, and its way to and from the disk."""

import logging
import math
import time
from dataclasses import asdict
from pathlib import Path

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.reader import Checkpoint, first_good
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.history import DataHistory
from mamba2_megatron.data.model_tokenizer import inherit, saved_tokenizer
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.training.changes import check_changes
from mamba2_megatron.training.data_order import (
    final_mixture,
    new_history,
    require_same_data,
    resumed_history,
)
from mamba2_megatron.training.engine import Engine
from mamba2_megatron.training.initial import InitialWeights, set_initial_weights
from mamba2_megatron.training.order_file import write_order
from mamba2_megatron.training.progress import Progress
from mamba2_megatron.training.schedule import Schedule

logger = logging.getLogger(__name__)


class TrainState:
    """Every rank calls each method at the same point, starting with `resume` or else `begin`."""

    history: DataHistory

    def __init__(
        self, config: Config, ranks: RankGroup, data: TrainingData, engine: Engine
    ) -> None:
        self.progress = Progress()
        self.schedule = Schedule.planned(config.optim, config.train.steps)
        self._config = config
        self._ranks = ranks
        self._data = data
        self._engine = engine
        self._settings = asdict(config)
        self._folder = CheckpointFolder(Path(config.run.dir))
        self._saved_at = time.monotonic()
        self._writer: CheckpointWriter | None = None
        require_same_data(data, ranks)

    def resume(self) -> bool:
        """Load the newest good checkpoint, if there is any. A refusal changes nothing on disk."""
        if steps := self._saved_steps():
            checkpoint = self._first_good(steps)
            saved = checkpoint.manifest
            check_changes(saved, self._config, self._data.identity())
            self.history = resumed_history(self._config, self._data, saved)
            # Only the first launch has to name it, and every checkpoint records it.
            self._settings["train"]["init_from"] = saved.config["train"]["init_from"]
            learnt = saved_tokenizer(checkpoint.tokenizer_folder)
            self._open_writer(inherit(self._data.tokenizer, learnt))
            self._load(checkpoint, later_ones_are="damaged")
            logger.info("Resuming from %s.", checkpoint.path)
        if self._ranks.rank == 0:
            self._folder.tidy()
        return bool(steps)

    def begin(self, source: InitialWeights | None) -> None:
        """Start a new run, from the seed or from what `train.init_from` names."""
        tokenizer = set_initial_weights(self._engine, source, self._config, self._data.tokenizer)
        self.history = new_history(self._config, self._data, final_mixture(source))
        self._open_writer(tokenizer)
        if self._config.guard.spike_factor:
            self.save()  # so that an early spike has somewhere to roll back to

    def roll_back(self) -> None:
        """Return to well before the step just taken, but go on in the data from after it."""
        self.finish_saving()
        spike_step = self.progress.step
        steps = self._saved_steps()
        latest = spike_step - self._config.guard.rollback_steps
        checkpoint = self._first_good([step for step in steps if step <= latest] or steps[-1:])
        self.history = self.history.rolled_back(spike_step, checkpoint.manifest.step)
        self._load(checkpoint, later_ones_are="rolled_back")

    def epochs(self) -> dict[str, float]:
        """How many times the weights will have gone through each source by the last step."""
        return self.history.current.mixture_after(self._config.train.steps).epochs()

    def record_data_order(self) -> None:
        """For `m2m inspect`. Call before the first step, and after a rollback."""
        if self._ranks.rank == 0:
            write_order(Path(self._config.run.dir), self.history)

    def check_data_unchanged(self) -> None:
        """Each node may have a copy of its own, so every rank looks, and all stop together."""
        try:
            self._data.check_unchanged()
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
        minutes = self._config.checkpoint.every_minutes or math.inf
        return self._writer is not None and time.monotonic() - self._saved_at > 60 * minutes

    def save(self) -> None:
        if self._writer:
            self.check_data_unchanged()
            manifest = Manifest(
                step=self.progress.step,
                config=self._settings,
                data=self._data.identity(),
                state=asdict(self.progress),
                data_order=self.history.to_json(),
                schedule=self.schedule.to_json(),
            )
            self._writer.save(manifest, self._engine.tensors())
            self._saved_at = time.monotonic()

    def raise_if_save_failed(self) -> None:
        if self._writer:
            self._writer.raise_if_failed()

    def finish_saving(self) -> None:
        if self._writer:
            self._writer.wait()

    def _open_writer(self, tokenizer: TokenizerRecord | None) -> None:
        if self._config.checkpoint.every:
            files = tokenizer.files() if tokenizer else {}
            extras = {f"tokenizer/{name}": content for name, content in files.items()}
            self._writer = CheckpointWriter(
                self._folder, self._config.checkpoint, self._ranks, self._engine.tensors(), extras
            )

    def _saved_steps(self) -> list[int]:
        """As rank 0 sees them, for a network file system may show each node another listing."""
        mine = self._folder.steps() if self._ranks.rank == 0 else None
        return self._ranks.gather("steps", mine)[0]

    def _first_good(self, steps: list[int]) -> Checkpoint:
        return first_good([self._folder.of_step(step) for step in steps], self._ranks)

    def _load(self, checkpoint: Checkpoint, later_ones_are: str) -> None:
        """The place in the data is not the checkpoint's, but that of `self.history`."""
        segment = self.history.current
        self.progress = Progress(**checkpoint.manifest.state)
        self.progress.samples = segment.samples_of(self.progress.step + 1).start
        self.progress.rollbacks = segment.rollbacks
        self.schedule = Schedule.resumed(checkpoint.manifest, self._config)
        self._engine.restore(checkpoint, self.progress.updates)
        self._ranks.gather("loaded", None)  # nothing moves while a rank may still be reading
        if self._ranks.rank == 0:
            self._folder.set_aside_after(self.progress.step, later_ones_are)
