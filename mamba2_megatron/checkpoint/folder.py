"""The `checkpoints/` folder of a run: naming, choosing, setting aside and retention."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from mamba2_megatron.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from mamba2_megatron.checkpoint.removal import REMOVAL_NOTE, delete_own_files, remove_checkpoint
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.disk import sync
from mamba2_megatron.errors import with_retries

logger = logging.getLogger(__name__)


class CheckpointFolder:
    """Every change is one step, so a kill at any moment leaves only whole checkpoints in view."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"
        self._aside = self.path / "set_aside"

    def of_step(self, step: int) -> Path:
        return self.path / f"step_{step:06d}"

    def draft_of_step(self, step: int) -> Path:
        return self.path / f".step_{step:06d}.unfinished"

    def steps(self) -> list[int]:
        """Newest first."""
        return with_retries(self._list_steps, f"list {self.path}")

    def publish(self, step: int) -> None:
        """Turn the draft into a checkpoint."""
        draft = self.draft_of_step(step)
        for folder, _, _ in os.walk(draft):
            sync(Path(folder))
        if (self.of_step(step) / REMOVAL_NOTE).exists():  # the run has gone back past this step
            self._set_aside(self.of_step(step), "removed")
        draft.rename(self.of_step(step))

    def prune(self, config: CheckpointConfig) -> None:
        """Call only after publishing a verified checkpoint: as the newest, it always stays.

        That one is safe whatever happens here, so a failure is only a warning.
        """
        steps: list[int] = []
        with _warning_on_failure(f"list {self.path}"):
            self._finish_removals()
            steps = self._list_steps()
        for step in steps[config.keep :] if config.keep else []:
            if not config.is_milestone(step):
                with _warning_on_failure(f"remove {self.of_step(step)}"):
                    self._expire(step, config)

    def promised_keep(self) -> int | None:
        """The run's `checkpoint.keep` at its last save."""
        for step in self.steps():
            with suppress(DamagedCheckpoint):
                read = partial(self._settings_at, step)
                return with_retries(read, f"read {self.of_step(step)}")["keep"]
        return None

    def set_aside_after(self, step: int, reason: str) -> None:
        for later in self.steps():
            if later > step:
                self._set_aside(self.of_step(later), reason)

    def tidy(self) -> None:
        """Clear up after a killed job."""
        self._finish_removals()
        for path in self.path.glob(".step_*.unfinished"):
            # These were never checkpoints. Keeping every one would fill the disk in a crash loop.
            for older in self._aside.glob("step_*.unfinished"):
                with _warning_on_failure(f"remove {older}"):
                    delete_own_files(older)
                    logger.info("Removed %s, an older save that was cut short.", older)
            self._set_aside(path, "unfinished")

    def _list_steps(self) -> list[int]:
        try:  # glob would take some faults for an empty folder
            names = [path.name for path in self.path.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        # Anything else, such as a user's step_000100.best, is not ours to load or remove.
        matches = (re.fullmatch(r"step_([0-9]{6}|[1-9][0-9]{6,})", name) for name in names)
        steps = sorted((int(match[1]) for match in matches if match), reverse=True)
        return [step for step in steps if not (self.of_step(step) / REMOVAL_NOTE).exists()]

    def _expire(self, step: int, config: CheckpointConfig) -> None:
        path = self.of_step(step)
        try:
            then = self._settings_at(step)
        except DamagedCheckpoint as error:  # so nothing says whether it was to stay
            logger.warning("%s", error)
            self._set_aside(path, "damaged")
            return
        # A resume that forgets keep=null or keep_every must not cost the earlier checkpoints.
        was_milestone = CheckpointConfig(keep_every=then["keep_every"]).is_milestone(step)
        if was_milestone or then["keep"] is None:
            return
        if remove_checkpoint(path):
            others = " Files that it did not write stay there." * path.exists()
            logger.info("Removed %s (checkpoint.keep=%s).%s", path, config.keep, others)
        else:
            logger.info("%s is being read, so it stays until a later save.", path)

    def _settings_at(self, step: int) -> dict[str, int | None]:
        return Manifest.read(self.of_step(step)).config["checkpoint"]

    def _finish_removals(self) -> None:
        """Those that a kill or a fault cut short."""
        noted = (note.parent for note in self.path.glob(f"step_*/{REMOVAL_NOTE}"))
        unfinished = [path for path in noted if (path / MANIFEST).exists()]
        for path in [*self.path.glob(".step_*.expired"), *unfinished]:
            with _warning_on_failure(f"remove {path}"):
                delete_own_files(path)
                logger.info("Finished removing %s.", path)

    def _set_aside(self, path: Path, reason: str) -> None:
        self._aside.mkdir(exist_ok=True)
        step_name = path.name.removeprefix(".").partition(".")[0]
        name = f"{step_name}.{reason}"
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        target = next(self._aside / name for name in names if not (self._aside / name).exists())
        path.rename(target)
        logger.warning("Moved %s to %s.", path.name, target)


@contextmanager
def _warning_on_failure(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("Could not %s: %s. Training goes on.", what, error)
