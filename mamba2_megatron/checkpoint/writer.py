"""Saving: training waits for a copy to host memory, and a thread does the rest."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mamba2_megatron.checkpoint.files import FileRecord, find_fault, write_file
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.shards import Box, Piece, write_shard
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)

# "model" and "optimizer": this rank's pieces, with their names. Each group is read once, in order
# and to its end, so a piece may be gathered from other ranks when its turn comes.
Tensors = Mapping[str, Iterable[tuple[str, Piece]]]


class CheckpointWriter:
    """Every rank builds one, and calls it at the same steps with pieces of the same shapes.

    `extras` are small files that every checkpoint carries, by their path inside it.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        config: CheckpointConfig,
        team: RankGroup,
        like: Tensors,
        extras: Mapping[str, bytes],
    ) -> None:
        self._folder, self._config, self._team, self._extras = folder, config, team, extras
        # Allocated now: pinning is slow, and a shortage of memory should not wait for a save.
        self._staged = {
            group: {name: _host_buffer(box) for name, box in _share_to_write(pieces, team)}
            for group, pieces in like.items()
        }
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def save(self, manifest: Manifest, tensors: Tensors) -> None:
        """Return once the tensors may change again. `manifest.files` is filled in here."""
        start = time.perf_counter()
        self.wait()
        for group, staged in self._staged.items():
            for name, piece in tensors[group]:
                if name in staged:
                    staged[name].values.copy_(piece.values, non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._write, manifest, time.perf_counter() - start)

    def wait(self) -> None:
        """Until the last save is on disk. Raises if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _write(self, manifest: Manifest, pause: float) -> None:
        start, step = time.perf_counter(), manifest.step
        draft = self._folder.draft_of_step(step)
        broken = [
            name for names in self._team.gather("finite", self._non_finite()) for name in names
        ]
        if broken:
            raise UserError(
                f"Step {step} was not saved, because {broken[0]} is not finite. Earlier "
                "checkpoints are intact. Resume with a lower optim.lr."
            )
        shares = self._on_every_rank(step, lambda: self._write_share(draft))
        files = {name: record for share in shares for name, record in share.items()}
        self._on_every_rank(step, lambda: self._publish(replace(manifest, files=files)))
        logger.info(
            "Saved %s: training paused for %.3f s, and %.3g GB took %.1f s in the background.",
            self._folder.of_step(step),
            pause,
            sum(record["bytes"] for record in files.values()) / 1e9,
            time.perf_counter() - start,
        )

    def _on_every_rank(self, step: int, action: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If the disk fails for one rank, the save fails for all."""
        try:
            report = {"result": action()}
        except OSError as error:
            report = {"error": error.strerror or str(error)}
        reports = self._team.gather("save", report)
        for rank, report in enumerate(reports):
            if "error" in report:
                if self._team.rank == 0:
                    shutil.rmtree(self._folder.draft_of_step(step), ignore_errors=True)
                raise UserError(
                    f"Rank {rank} could not save step {step} in {self._folder.path}: "
                    f"{report['error']}. Earlier checkpoints are intact. Free some space or mend "
                    "the disk, then run the same command to resume."
                )
        return [report["result"] for report in reports]

    def _non_finite(self) -> list[str]:
        """A finite gradient can still overflow a weight. numpy leaves torch's threads alone."""
        pieces = (item for group in self._staged.values() for item in group.items())
        return [name for name, piece in pieces if not np.isfinite(piece.values.numpy()).all()][:1]

    def _write_share(self, draft: Path) -> dict[str, FileRecord]:
        draft.mkdir(parents=True, exist_ok=True)
        files = {}
        for group, pieces in self._staged.items():
            if pieces:
                name = f"{group}-{self._team.rank:05d}.safetensors"
                files[name] = write_shard(draft / name, pieces)
        if self._team.rank == 0:
            for name, content in self._extras.items():
                (draft / name).parent.mkdir(exist_ok=True)
                files[name] = write_file(draft / name, [content])
        # Read back, because older checkpoints will be removed on the strength of this one.
        for name, record in files.items():
            if fault := find_fault(draft, name, record):
                raise OSError(fault)
        return files

    def _publish(self, manifest: Manifest) -> None:
        if self._team.rank != 0:
            return
        draft = self._folder.draft_of_step(manifest.step)
        for name in manifest.files:
            if not (draft / name).exists():
                raise OSError(f"it cannot see {name}, so run.dir is not shared by all nodes")
        manifest.write(draft)
        self._folder.publish(manifest.step)
        self._folder.prune(self._config)


def _share_to_write(pieces: Iterable[tuple[str, Piece]], team: RankGroup) -> list[tuple[str, Box]]:
    """The pieces that this rank writes. Ranks that hold the same box take turns."""
    held = [(name, piece.box) for name, piece in pieces if piece.box.numel()]
    by_rank: list[Any] = [held] * team.size
    if team.size > 1:
        dist.all_gather_object(by_rank, held)
    holders: dict[tuple[str, Box], list[int]] = {}
    for rank, keys in enumerate(by_rank):
        for key in keys:
            holders.setdefault(key, []).append(rank)
    return [
        key
        for turn, (key, ranks) in enumerate(holders.items())
        if ranks[turn % len(ranks)] == team.rank
    ]


def _host_buffer(box: Box) -> Piece:
    pinned = torch.cuda.is_initialized()
    return Piece(box, torch.zeros(box.shape, dtype=torch.float32, pin_memory=pinned))
