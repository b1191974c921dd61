"""The `checkpoints/` folder of a run: naming, choosing, setting aside and retention."""

import itertools
import logging
import os
import re
import shutil
from pathlib import Path

from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint, Manifest
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.disk import sync

logger = logging.getLogger(__name__)


class CheckpointFolder:
    """Every change is one rename, so a kill at any moment leaves only whole checkpoints in view."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"
        self._aside = self.path / "set_aside"

    def of_step(self, step: int) -> Path:
        return self.path / f"step_{step:06d}"

    def draft_of_step(self, step: int) -> Path:
        return self.path / f".step_{step:06d}.unfinished"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (path.name for path in self.path.glob("step_*"))
        # Anything else, such as a user's step_000100.best, is not ours to load or remove.
        matches = (re.fullmatch(r"step_([0-9]{6}|[1-9][0-9]{6,})", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def publish(self, step: int) -> None:
        draft = self.draft_of_step(step)
        for folder, _, _ in os.walk(draft):
            sync(Path(folder))
        draft.rename(self.of_step(step))
        sync(self.path)

    def prune(self, config: CheckpointConfig) -> None:
        """Call only after publishing a verified checkpoint: as the newest, it always stays."""
        for step in self.steps()[config.keep :] if config.keep else []:
            if not (config.is_milestone(step) or self._was_saved_for_good(step)):
                _remove(self.of_step(step).rename(self.path / f".step_{step:06d}.expired"))

    def set_aside_after(self, step: int, reason: str) -> None:
        for later in self.steps():
            if later > step:
                self._set_aside(self.of_step(later), f"{self.of_step(later).name}.{reason}")

    def tidy(self) -> None:
        """Clear up after a killed job."""
        for path in self.path.glob(".step_*.expired"):
            _remove(path)
        for path in self.path.glob(".step_*.unfinished"):
            # These were never checkpoints. Keeping every one would fill the disk in a crash loop.
            for older in self._aside.glob("step_*.unfinished"):
                _remove(older)
            self._set_aside(path, path.name.removeprefix("."))

    def _was_saved_for_good(self, step: int) -> bool:
        """A resume that forgets keep=null or keep_every must not cost the earlier checkpoints."""
        try:
            then = Manifest.read(self.of_step(step)).config["checkpoint"]
        except DamagedCheckpoint:
            return False
        was_milestone = CheckpointConfig(keep_every=then["keep_every"]).is_milestone(step)
        return was_milestone or then["keep"] is None

    def _set_aside(self, path: Path, name: str) -> None:
        self._aside.mkdir(exist_ok=True)
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        target = next(self._aside / name for name in names if not (self._aside / name).exists())
        path.rename(target)
        logger.warning("Moved %s to %s.", path.name, target)


def _remove(path: Path) -> None:
    if path.is_symlink():  # a checkpoint linked from another run still belongs to that run
        path.unlink()
    else:
        shutil.rmtree(path)
