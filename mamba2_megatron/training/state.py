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
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.training.changes import check_changes
from mamba2_megatron.training.engine import Engine
from mamba2_megatron.training.progress import Progress

logger = logging.getLogger(__name__)


class TrainState:
    """Every rank calls each method at the same point of the loop."""

    def __init__(
        self, config: Config, ranks: RankGroup, data: TrainingData, engine: Engine
    ) -> None:
        self.progress = Progress()
        self._config, self._ranks, self._data, self._engine = config, ranks, data, engine
        self._identity = data.identity()
        self._folder = CheckpointFolder(Path(config.run.dir))
        self._saved_at = time.monotonic()
        self._writer: CheckpointWriter | None = None
        if config.checkpoint.every:
            files = data.tokenizer.files() if data.tokenizer else {}
            extras = {f"tokenizer/{name}": content for name, content in files.items()}
            self._writer = CheckpointWriter(
                self._folder, config.checkpoint, ranks, engine.tensors(), extras
            )

    def resume(self) -> bool:
        """Load the newest good checkpoint, if there is any. A refusal changes nothing on disk."""
        if steps := self._saved_steps():
            checkpoint = self._first_good(steps)
            check_changes(checkpoint.manifest, self._config, self._identity)
            self._load(checkpoint, later_ones_are="damaged")
            # Under a new length, the same place in the data has another sample number.
            tokens_read = self.progress.samples * checkpoint.manifest.config["data"]["seq_len"]
            self.progress.samples = -(-tokens_read // self._config.data.seq_len)
            logger.info("Resuming from %s.", checkpoint.path)
        if self._ranks.rank == 0:
            self._folder.tidy()
        return bool(steps)

    def roll_back(self) -> None:
        """Return to well before the step just taken, but go on in the data from after it."""
        self.finish_saving()
        spike, steps = self.progress, self._saved_steps()
        latest = spike.step - self._config.guard.rollback_steps
        early_enough = [step for step in steps if step <= latest] or steps[-1:]
        self._load(self._first_good(early_enough), later_ones_are="rolled_back")
        self.progress.samples, self.progress.rollbacks = spike.samples, spike.rollbacks + 1

    def save_is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self._config.checkpoint.every_minutes or math.inf
        return self._writer is not None and time.monotonic() - self._saved_at > 60 * minutes

    def save(self) -> None:
        if self._writer:
            progress = self.progress
            manifest = Manifest(
                progress.step, asdict(self._config), self._identity, asdict(progress)
            )
            self._writer.save(manifest, self._engine.tensors())
            self._saved_at = time.monotonic()

    def raise_if_save_failed(self) -> None:
        if self._writer:
            self._writer.raise_if_failed()

    def finish_saving(self) -> None:
        if self._writer:
            self._writer.wait()

    def _saved_steps(self) -> list[int]:
        """As rank 0 sees them, for a network file system may show each node another listing."""
        return self._ranks.gather("steps", self._folder.steps() if self._ranks.rank == 0 else None)[
            0
        ]

    def _first_good(self, steps: list[int]) -> Checkpoint:
        return first_good([self._folder.of_step(step) for step in steps], self._ranks)

    def _load(self, checkpoint: Checkpoint, later_ones_are: str) -> None:
        self.progress = Progress(**checkpoint.manifest.state)
        self._engine.restore(checkpoint, self.progress.updates)
        self._ranks.gather("loaded", None)  # nothing moves while a rank may still be reading
        if self._ranks.rank == 0:
            self._folder.set_aside_after(self.progress.step, later_ones_are)
