"""Working out which samples the steps of a format-1 run read, from what its folder still holds.

Such a run kept no history. Each row of metrics.jsonl says where its batch ended, and the settings
that gave those numbers a meaning are in the next checkpoint, or else in config.yaml. But settings
could change at any resume, and the only trace of a resume is the checkpoint that it started from.
"""

import json
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint, Manifest
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.history import Segment
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.source import match_sources
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.data_order import format_1_mixture
from mamba2_megatron.training.metrics import Row, read_rows


@dataclass(frozen=True)
class _Stretch:
    """The steps since the stretch before, up to `last_step`, and what they seem to have read."""

    last_step: int
    mixture: Mixture
    global_batch: int
    assumed: bool


def segments_up_to_last_checkpoint(run_dir: Path) -> list[Segment]:
    return _segments(list(read_rows(run_dir)), _saved_stretches(run_dir, _manifests(run_dir)))


def segments_for_step(run_dir: Path, step: int) -> list[Segment]:
    """Past the last checkpoint too if `step` lies there, for which config.yaml must be read."""
    rows = list(read_rows(run_dir))
    manifests = _manifests(run_dir)
    stretches = _saved_stretches(run_dir, manifests)
    newest = manifests[-1] if manifests else None
    # A launch of this release rewrites config.yaml, which then says nothing of the old rows.
    untouched = json.loads((run_dir / "run.json").read_bytes())["format_version"] == 1
    if untouched and rows and (newest.step if newest else 0) < step <= rows[-1]["step"]:
        stretches.append(_last_launch(run_dir, newest, rows[-1]["step"]))
    return _segments(rows, stretches)


def _manifests(run_dir: Path) -> list[Manifest]:
    """Of format 1, oldest first."""
    folder = CheckpointFolder(run_dir)
    manifests = []
    for step in reversed(folder.steps()):
        with suppress(DamagedCheckpoint):
            manifests.append(Manifest.read(folder.of_step(step)))
    return [manifest for manifest in manifests if not manifest.data_order]


def _saved_stretches(run_dir: Path, manifests: list[Manifest]) -> list[_Stretch]:
    folder = CheckpointFolder(run_dir)
    steps = folder.steps()
    set_aside = len(list(folder.path.glob("set_aside/step_*")))
    stretches = []
    for i, manifest in enumerate(manifests):
        before = manifests[i - 1] if i else None
        unreadable = any((before.step if before else -1) < step < manifest.step for step in steps)
        # Retention removes the oldest first, and only once `keep` newer ones exist.
        newer = sum(step >= manifest.step for step in steps) + set_aside
        keeps = [later.config["checkpoint"]["keep"] for later in manifests[i:]]
        none_removed = any(map(_is_removable, manifests[:i])) or all(
            keep is None or newer < keep for keep in keeps
        )
        mixture = format_1_mixture(manifest)
        batch = manifest.config["train"]["global_batch"]
        stretches += [
            _Stretch(manifest.step - 1, mixture, batch, assumed=unreadable or not none_removed),
            _Stretch(manifest.step, mixture, batch, assumed=False),
        ]
    return stretches


def _is_removable(manifest: Manifest) -> bool:
    """If so, and it is still there, retention has not reached any later checkpoint."""
    settings = manifest.config["checkpoint"]
    is_milestone = settings["keep_every"] and manifest.step % settings["keep_every"] == 0
    return settings["keep"] is not None and not is_milestone


def _last_launch(run_dir: Path, newest: Manifest | None, last_step: int) -> _Stretch:
    """config.yaml holds its settings, but only a checkpoint says what was in the files."""
    path = run_dir / "config.yaml"
    try:
        config = yaml.safe_load(path.read_bytes())
        settings = DataConfig(config["data"]["train"], [], config["data"]["seq_len"])
        seed = config["train"]["seed"]
        batch = config["train"]["global_batch"]
        vocab_size = config["model"]["vocab_size"]
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the run's settings from {path}: {error}") from None
    if newest:
        saved = format_1_mixture(newest)
        if (newest.config["data"]["train"], saved.seq_len) == (settings.train, settings.seq_len):
            mixture = Mixture.from_start(saved.sources, saved.weights, saved.seq_len, seed)
            return _Stretch(last_step, mixture, batch, assumed=False)
    mixture = TrainingData(settings, seed, vocab_size).mixture
    known = match_sources(mixture.sources, saved.sources if newest else [])
    return _Stretch(last_step, mixture, batch, assumed=len(known) < len(mixture.sources))


def _segments(rows: list[Row], stretches: list[_Stretch]) -> list[Segment]:
    """They begin after the last row that contradicts its stretch."""
    segments: list[Segment] = []
    last_steps = [stretch.last_step for stretch in stretches]
    previous: Row = {"step": 0, "samples": 0, "tokens": 0, "rollbacks": 0}
    previous_stretch = None
    for row in rows:
        if (index := bisect_left(last_steps, row["step"])) == len(stretches):
            break
        stretch = stretches[index]
        batch = _batch_of(row, previous, stretch)
        if batch is None:
            segments = []
        elif not (
            segments
            and stretch is previous_stretch
            and segments[-1].samples_of(row["step"])
            == range(row["samples"] - batch, row["samples"])
        ):
            mixture = stretch.mixture.advanced_to(row["samples"] - batch)
            segments.append(
                Segment(row["step"], batch, mixture, row["rollbacks"], assumed=stretch.assumed)
            )
        previous = row
        previous_stretch = stretch
    return segments


def _batch_of(row: Row, previous: Row, stretch: _Stretch) -> int | None:
    """The samples in a step, or None if its row shows that it had other settings."""
    if row["step"] != previous["step"] + 1:
        return None if stretch.assumed else stretch.global_batch
    batch, rest = divmod(row["tokens"] - previous["tokens"], stretch.mixture.seq_len)
    if not stretch.assumed:
        return batch if (batch, rest) == (stretch.global_batch, 0) else None
    skipped_data = row["rollbacks"] != previous["rollbacks"]
    fits = skipped_data or batch == row["samples"] - previous["samples"]
    return batch if fits and not rest else None
