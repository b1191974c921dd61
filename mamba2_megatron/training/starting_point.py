"""The checkpoint that a launch goes on from: the run's own newest, or that of a branch's parent."""

from pathlib import Path

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.reader import (
    Checkpoint,
    first_good,
    open_checkpoint,
    saved_manifest,
)
from mamba2_megatron.config.phases import Position, timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import check_branch, check_changes, refuse_another_origin
from mamba2_megatron.training.choices import newest_manifest
from mamba2_megatron.training.phase_data import PhaseData


def position_of(saved: Manifest | None) -> Position:
    return Position(saved.step, saved.state["tokens"]) if saved else Position()


def saved_steps(folder: CheckpointFolder, ranks: RankGroup) -> list[int]:
    """As rank 0 sees them, for a network file system may show each node another listing."""
    return ranks.gather("steps", folder.steps() if ranks.rank == 0 else None)[0]


def open_start(config: Config, ranks: RankGroup) -> tuple[Checkpoint | None, bool]:
    """The verified checkpoint, if there is any, and whether it is the parent of a new branch."""
    folder = CheckpointFolder(Path(config.run.dir))
    if steps := saved_steps(folder, ranks):
        return first_good([folder.of_step(step) for step in steps], ranks), False
    if source := config.train.branch_from:
        return open_checkpoint(source, ranks, with_optimizer=True), True
    return None, False


def peek_at_start(config: Config) -> tuple[Manifest | None, bool]:
    """What `open_start` will find if no shard is damaged. It reads nothing but a manifest."""
    own = newest_manifest(Path(config.run.dir))
    if own:  # before any lock is taken: run.dir may be the folder of the intended parent
        refuse_another_origin(own, config)
    if own or not config.train.branch_from:
        return own, False
    return _parents_manifest(config.train.branch_from, Path(config.run.dir)), True


def check_start(config: Config, data: PhaseData, saved: Manifest, is_parent: bool) -> None:
    """Refuse settings that cannot go on from this checkpoint, or that need consent to."""
    phase = timeline(config, position_of(saved))[0].phase
    check = check_branch if is_parent else check_changes
    check(saved, phase.config, data.of(phase).identity(), data.records())


def _parents_manifest(source: str, run_dir: Path) -> Manifest:
    try:
        manifest = saved_manifest(source)
    except UserError as error:
        raise UserError(
            f"train.branch_from: {error} To start from an export, use train.init_from."
        ) from None
    if run_dir.resolve().is_relative_to(Path(source).expanduser().resolve()):
        raise UserError(
            f"run.dir={run_dir} lies in train.branch_from={source}, which a branch leaves "
            "untouched. Choose a run.dir outside it."
        )
    if not any(name.startswith("optimizer-") for name in manifest.files):
        raise UserError(
            f"train.branch_from={source} holds no optimizer state, as after m2m merge. To start "
            "from its weights and its place in the data, use train.init_from."
        )
    return manifest
