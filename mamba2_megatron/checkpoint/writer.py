"""Saving: training waits for a copy to host memory, and a thread does the rest."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from mamba2_megatron.checkpoint.files import FileRecord, find_fault, write_file
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.index import INDEX, encode_index
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.shards import Box, Piece, shard_name, write_shard
from mamba2_megatron.checkpoint.sharing import share_to_write
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.disk import sync
from mamba2_megatron.errors import NO_SPACE, TransientError, UserError, with_retries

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
        ranks: RankGroup,
        like: Tensors,
        extras: Mapping[str, bytes],
    ) -> None:
        self._folder = folder
        self._config = config
        self._ranks = ranks
        self._has_saved = False
        self._staged: dict[str, dict[str, Piece]] = {}
        indexes = {}
        for group, pieces in like.items():
            boxes, index = share_to_write({name: piece.box for name, piece in pieces}, ranks)
            # Allocated now: pinning is slow, and a shortage of memory should not wait for a save.
            self._staged[group] = {name: _host_buffer(box) for name, box in boxes.items()}
            if index:
                indexes[group] = index
        self._extras = {**extras, INDEX: encode_index(indexes)}  # which only rank 0 writes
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
        start = time.perf_counter()
        step = manifest.step
        draft = self._folder.draft_of_step(step)
        broken = [
            name for names in self._ranks.gather("finite", self._non_finite()) for name in names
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
        self._has_saved = True
        # With checkpoint.every=0 this was a hand-over between phases, from which nothing resumes.
        if self._ranks.rank == 0 and self._config.every:
            _forget_crashes()
            self._folder.prune(self._config)

    def _on_every_rank(self, step: int, action: Callable[[], Any]) -> list[Any]:
        """On rank 0, each rank's result. If the disk fails for one rank, the save fails for all."""
        result, failure = None, None
        try:
            result = with_retries(action, "write the files")
        except (OSError, TransientError, UserError) as error:
            failure = _describe(error)
        results: list[Any] = []

        def keep_results(outcomes: list[Any]) -> list[Any]:
            results.extend(result for result, _ in outcomes)
            return [[rank, failure] for rank, (_, failure) in enumerate(outcomes) if failure]

        failures = dict(self._ranks.decide("save", [result, failure], keep_results))
        if not failures:
            return results

        if self._ranks.rank == 0:
            shutil.rmtree(self._folder.draft_of_step(step), ignore_errors=True)
        causes = {cause for cause, _ in failures.values()}
        # If rank 0 could write where another was refused, that one's node has lost its mount.
        needs_a_person = "full" in causes or ("refused" in causes and 0 in failures)
        rank, (_, message) = next(iter(failures.items()))
        raise (UserError if needs_a_person else TransientError)(
            f"Rank {rank} could not save step {step} in {self._folder.path}: {message} No earlier "
            "checkpoint was touched, and the same command resumes."
        )

    def _non_finite(self) -> list[str]:
        """A finite gradient can still overflow a weight. numpy leaves torch's threads alone."""
        pieces = (item for group in self._staged.values() for item in group.items())
        return [name for name, piece in pieces if not np.isfinite(piece.values.numpy()).all()][:1]

    def _write_share(self, draft: Path) -> dict[str, FileRecord]:
        draft.mkdir(parents=True, exist_ok=True)
        files = {}
        for group, pieces in self._staged.items():
            if pieces:
                name = shard_name(group, self._ranks.rank)
                files[name] = write_shard(draft / name, pieces)
        if self._ranks.rank == 0:
            for name, content in self._extras.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                files[name] = write_file(draft / name, [content])
        # Read back, because older checkpoints will be removed on the strength of this one.
        for name, record in files.items():
            if fault := find_fault(draft, name, record):
                raise TransientError(fault)
        return files

    def _publish(self, manifest: Manifest) -> None:
        if self._ranks.rank != 0:
            return
        draft = self._folder.draft_of_step(manifest.step)
        # A try that reported a fault may yet have renamed the draft.
        if draft.exists() or manifest.step not in self._folder.steps():
            self._require_every_share(draft, manifest)
            manifest.write(draft)
            self._folder.publish(manifest.step)
        sync(self._folder.path)

    def _require_every_share(self, draft: Path, manifest: Manifest) -> None:
        visible = {path.name for path in draft.iterdir()}  # listing refreshes NFS's cache
        for name in manifest.files:
            if Path(name).parts[0] not in visible:
                if self._has_saved:
                    raise TransientError(f"it cannot see {name}, which another rank wrote")
                raise UserError(f"it cannot see {name}, so run.dir is not shared by all nodes.")


def _describe(error: Exception) -> tuple[Literal["transient", "full", "refused"], str]:
    if not isinstance(error, OSError):
        return "transient" if isinstance(error, TransientError) else "refused", str(error)
    if error.errno in NO_SPACE:
        return "full", f"{error.strerror}. Free some space."
    return "refused", f"{error}. Make sure that the folder exists and can be written."


def _forget_crashes() -> None:
    """slurm/train.sbatch counts crashes in this file. After a save they are no longer in a row."""
    if path := os.environ.get("M2M_CRASH_COUNT_FILE"):
        with suppress(OSError):
            Path(path).unlink()


def _host_buffer(box: Box) -> Piece:
    pinned = torch.cuda.is_initialized()
    return Piece(box, torch.zeros(box.shape, dtype=torch.float32, pin_memory=pinned))
