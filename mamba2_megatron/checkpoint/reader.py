"""Finding a checkpoint that can be trusted, and reading from it."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mamba2_megatron.checkpoint.files import find_fault
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.holding import hold_against_retention
from mamba2_megatron.checkpoint.index import INDEX, Index
from mamba2_megatron.checkpoint.manifest import MANIFEST_SUM, DamagedCheckpoint, Manifest
from mamba2_megatron.checkpoint.open_folder import OpenFolder
from mamba2_megatron.checkpoint.rank_group import ALONE, RankGroup
from mamba2_megatron.checkpoint.shards import Piece, ShardedTensors, shard_number
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import Result, TransientError, UserError, with_retries

logger = logging.getLogger(__name__)


class Checkpoint:
    """One checkpoint folder. Tensors stay on disk until asked for. See `open_checkpoint`.

    With `hold`, the weights stay readable while this object lives, whatever the run does.
    """

    def __init__(self, path: Path, *, hold: bool = False) -> None:
        self.path = path
        try:
            self._folder = OpenFolder(path)
        except FileNotFoundError:
            raise DamagedCheckpoint(path, "its folder is missing") from None
        if hold:
            hold_against_retention(self._folder)
        self.manifest = Manifest.read(path)

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(**self.manifest.config["model"])

    @property
    def tokenizer_folder(self) -> Path | None:
        """A Hugging Face tokenizer, if the token files named theirs."""
        return self.path / "tokenizer" if self._names("tokenizer/") else None

    @cached_property
    def weights(self) -> ShardedTensors:
        return self._tensors("model")

    @cached_property
    def moments(self) -> ShardedTensors:
        return self._tensors("optimizer")

    def as_parent(self) -> dict[str, Any]:
        """What a branch or a merge records of this checkpoint."""
        checksum = (self.path / MANIFEST_SUM).read_text().split()[0]
        place = {"checkpoint": str(self.path.resolve()), "step": self.manifest.step}
        return place | {"manifest_sha256": checksum}

    def read(self, name: str) -> Tensor:
        """One whole weight, in fp32 on the CPU. `weights.shapes` lists them."""
        return self.weights.read(name)

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece of a weight, opening only the files that hold it."""
        self.weights.fill(pieces)

    def verify(self, share: int = 0, shares: int = 1, *, with_optimizer: bool = True) -> None:
        """Check every byte of the files, or of one share of them.

        Share r has the shards that rank r wrote, as on the same layout it loads from those. Every
        share has the index.
        """
        files = self.manifest.files
        names = [
            name
            for name in sorted(files)
            if (with_optimizer or not name.startswith("optimizer-"))
            and (name == INDEX or (shard_number(name) or 0) % shares == share)
        ]
        with ThreadPoolExecutor(4) as pool:
            for fault in pool.map(lambda name: find_fault(self._folder, name, files[name]), names):
                if fault:
                    raise DamagedCheckpoint(self.path, fault)

    @property
    def digest_of_files(self) -> str:
        return hashlib.sha256(json.dumps(self.manifest.files).encode()).hexdigest()

    def _names(self, prefix: str) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(prefix)]

    def _tensors(self, group: str) -> ShardedTensors:
        index = None
        if record := self.manifest.files.get(INDEX):
            groups = json.loads(self._folder.read(INDEX, 0, record["bytes"]))
            index = Index.from_json(groups[group]) if group in groups else None
        paths = [self.path / name for name in self._names(f"{group}-")]
        return ShardedTensors(paths, index, self._folder)


def open_checkpoint(
    source: str | Path, ranks: RankGroup = ALONE, *, with_optimizer: bool = False
) -> Checkpoint:
    """The checkpoint `source`, or a run folder's newest good one, with its weights verified.

    This changes nothing on disk. Retention passes over the checkpoint while the result lives.
    """
    choose = partial(first_good, ranks=ranks, with_optimizer=with_optimizer, hold=True)
    return _from_candidates(source, ranks, choose)


def saved_model_config(source: str | Path) -> ModelConfig:
    """The architecture that `open_checkpoint` will find, without reading any weights."""
    return ModelConfig(**saved_manifest(source).config["model"])


def saved_manifest(source: str | Path) -> Manifest:
    """That of the checkpoint that `open_checkpoint` will find, unless its weights are damaged."""
    return _from_candidates(source, ALONE, _first_manifest)


def _first_manifest(paths: list[Path]) -> Manifest:
    *newer, oldest = paths
    for path in newer:
        try:
            return Manifest.read(path)
        except DamagedCheckpoint:
            continue  # named when the checkpoint is opened
    return Manifest.read(oldest)


def _from_candidates(
    source: str | Path, ranks: RankGroup, choose: Callable[[list[Path]], Result]
) -> Result:
    """A live run may replace the checkpoints just after they were listed. Then this lists again."""

    def listing() -> list[Path]:  # rank 0's, so that all ranks choose from the same
        own = [str(path) for path in _candidates(source)] if ranks.rank == 0 else None
        return [Path(name) for name in ranks.gather("candidates", own)[0]]

    paths = listing()
    while True:
        try:
            return choose(paths)
        except UserError:
            if paths == (paths := listing()):
                raise


def is_run_or_checkpoint(source: str | Path) -> bool:
    """As opposed to another library's folder, or a hub name."""
    path = Path(source).expanduser()
    return (
        _is_checkpoint(path) or (path / "run.json").exists() or bool(CheckpointFolder(path).steps())
    )


def first_good(
    paths: list[Path], ranks: RankGroup, *, with_optimizer: bool = True, hold: bool = False
) -> Checkpoint:
    """The same one on every rank."""

    def verified(path: Path, share: int) -> Checkpoint:
        checkpoint = Checkpoint(path, hold=hold)
        checkpoint.verify(share, ranks.size, with_optimizer=with_optimizer)
        return checkpoint

    def examine(path: Path, share: int) -> tuple[Checkpoint | None, list[str | None]]:
        """This rank's checkpoint if it seems sound, and the damage that each rank finds."""
        checkpoint, damage = None, None
        try:
            checkpoint = with_retries(partial(verified, path, share), f"read {path}")
        except DamagedCheckpoint as error:
            damage = str(error)
        answers = ranks.gather("verify", [damage, checkpoint and checkpoint.digest_of_files])
        # Or each rank would have verified its share of other files than the rest go on to load.
        if len({digest for _, digest in answers if digest}) > 1:
            raise TransientError(
                f"The ranks see different checkpoints at {path}. Nothing was changed. If it was "
                "not replaced just now, look for a fault in the file system."
            )
        return checkpoint, [damage for damage, _ in answers]

    faults: list[str] = []
    for path in paths:
        checkpoint, found = examine(path, ranks.rank)
        if checkpoint is None or any(found):
            # A node with a stale cache or a lost mount must not cost the run its newest work. So
            # each share is read again, by a rank that is far from the first.
            offset = ranks.size // 2
            _, again = examine(path, (ranks.rank + offset) % ranks.size)
            faults.append(_confirmed(found, again, offset))
            continue
        for fault in faults:
            logger.warning("%s Using %s instead.", fault, path.name)
        return checkpoint
    raise UserError(
        "\n".join(faults) + "\nThere is no good checkpoint to fall back on, and nothing was "
        "changed. Restore one from a backup, or start a new run in another run.dir."
    )


def _confirmed(found: list[str | None], again: list[str | None], offset: int) -> str:
    """Damage that both readers of a share found. Rank r read share r, and then r + offset."""
    for share, damage in enumerate(found):
        if damage and again[share - offset]:
            return damage
    rank, damage = next((rank, damage) for rank, damage in enumerate(found) if damage)
    raise TransientError(
        f"{damage} But only rank {rank} found that, and a second reading did not. Nothing was "
        "changed. If it happens again, look for a fault in that node or its file system."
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
