"""Finding a checkpoint that can be trusted, and reading from it."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from torch import Tensor

from mamba2_megatron.checkpoint.files import find_fault
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM, DamagedCheckpoint, Manifest
from mamba2_megatron.checkpoint.rank_group import ALONE, RankGroup
from mamba2_megatron.checkpoint.shards import ShardedTensors
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


class Checkpoint:
    """One checkpoint folder. Tensors stay on disk until asked for. See `open_checkpoint`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(**self.manifest.config["model"])

    @property
    def tokenizer_folder(self) -> Path | None:
        """A Hugging Face tokenizer, if the token files named theirs."""
        return self.path / "tokenizer" if self._paths("tokenizer/") else None

    @cached_property
    def weights(self) -> ShardedTensors:
        return ShardedTensors(self._paths("model-"))

    @cached_property
    def moments(self) -> ShardedTensors:
        return ShardedTensors(self._paths("optimizer-"))

    def read(self, name: str) -> Tensor:
        """One whole weight, in fp32 on the CPU. `weights.shapes` lists them."""
        return self.weights.read(name)

    def verify(self, ranks: RankGroup = ALONE, *, with_optimizer: bool = True) -> None:
        """Check every byte of this rank's share of the files."""
        files = self.manifest.files
        names = [name for name in files if with_optimizer or not name.startswith("optimizer-")]
        share = sorted(names)[ranks.rank :: ranks.size]
        with ThreadPoolExecutor(4) as pool:
            for fault in pool.map(lambda name: find_fault(self.path, name, files[name]), share):
                if fault:
                    raise DamagedCheckpoint(self.path, fault)

    def _paths(self, prefix: str) -> list[Path]:
        return [self.path / name for name in self.manifest.files if name.startswith(prefix)]


def open_checkpoint(source: str | Path, ranks: RankGroup = ALONE) -> Checkpoint:
    """The checkpoint `source`, or a run folder's newest good one, with its weights verified.

    This changes nothing on disk.
    """
    # By rank 0's listing, since the run may be saving another even now.
    paths = ranks.gather("candidates", [str(path) for path in _candidates(source)])[0]
    return first_good([Path(path) for path in paths], ranks, with_optimizer=False)


def saved_model_config(source: str | Path) -> ModelConfig:
    """The architecture that `open_checkpoint` will find, without reading any weights."""
    *newer, oldest = _candidates(source)
    for path in newer:
        try:
            return Checkpoint(path).model_config
        except DamagedCheckpoint:
            continue  # named when the checkpoint is opened
    return Checkpoint(oldest).model_config


def is_run_or_checkpoint(source: str | Path) -> bool:
    """As opposed to another library's folder, or a hub name."""
    path = Path(source).expanduser()
    return (
        _is_checkpoint(path) or (path / "run.json").exists() or bool(CheckpointFolder(path).steps())
    )


def first_good(paths: list[Path], ranks: RankGroup, *, with_optimizer: bool = True) -> Checkpoint:
    """The same one on every rank."""
    faults: list[str] = []
    for path in paths:
        mine = None
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(ranks, with_optimizer=with_optimizer)
        except DamagedCheckpoint as error:
            mine = str(error)
        if found := [fault for fault in ranks.gather("verify", mine) if fault]:
            faults.append(found[0])
            continue
        for fault in faults:
            logger.warning("%s Using %s instead.", fault, path.name)
        return checkpoint
    raise UserError(
        "\n".join(faults) + "\nThere is no good checkpoint to fall back on, and nothing was "
        "changed. Restore one from a backup, or start a new run in another run.dir."
    )


def _candidates(source: str | Path) -> list[Path]:
    """Newest first."""
    path = Path(source).expanduser()
    if _is_checkpoint(path):
        return [path]
    folder = CheckpointFolder(path)
    if not (steps := folder.steps()):
        raise UserError(
            f"There is no checkpoint in {source}. Name a run folder that has saved one, or a "
            "checkpoint such as RUN/checkpoints/step_001000."
        )
    return [folder.of_step(step) for step in steps]


def _is_checkpoint(path: Path) -> bool:
    """Whole or not. Other libraries' folders may have a manifest.json too, so that is no sign."""
    return (path / MANIFEST_SUM).exists() or any(path.glob("model-?????.safetensors"))
