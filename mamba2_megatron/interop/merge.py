"""Averaging checkpoints. The result is a checkpoint with no optimizer state."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mamba2_megatron.checkpoint.files import FileRecord, find_fault, write_file
from mamba2_megatron.checkpoint.index import INDEX
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.reader import Checkpoint, open_checkpoint
from mamba2_megatron.checkpoint.shards import Box, Piece, shard_name, write_index, write_shard
from mamba2_megatron.config.model import TRAINING_SETTINGS
from mamba2_megatron.config.names import flatten
from mamba2_megatron.data.cursor import Cursor
from mamba2_megatron.data.history import DataHistory
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.model_tokenizer import disagreement, saved_tokenizer
from mamba2_megatron.data.source import match_sources
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.interop.destination import check_place, draft_of, is_free
from mamba2_megatron.training.data_order import final_mixture, saved_history

logger = logging.getLogger(__name__)

# Memory holds one file of the result, and one block of an input with its fp64 sum.
VALUES_IN_A_FILE = 2**24
VALUES_IN_A_BLOCK = 2**21
MAY_DIFFER = {f"model.{name}" for name in ("plugins", *TRAINING_SETTINGS)}


def merge(sources: Sequence[str], out: Path, weights: Sequence[float] | None = None) -> None:
    """`out` appears only once it is whole. The settings are those of the most trained source."""
    shares = _shares(weights, len(sources))
    check_place(out.expanduser())
    out = out.expanduser().resolve()
    if not is_free(out):
        raise UserError(f"{out} exists. Name a new or empty folder.")
    checkpoints = [open_checkpoint(source) for source in sources]
    _require_one_model(checkpoints)
    latest = max(checkpoints, key=lambda checkpoint: checkpoint.manifest.state.get("tokens", 0))
    manifest = replace(
        latest.manifest,
        data_order=_merged_order(latest, checkpoints),
        parents=[c.as_parent() | {"share": s} for c, s in zip(checkpoints, shares, strict=True)],
    )
    with draft_of(out) as draft:
        files = _copy_tokenizer([latest, *checkpoints], draft)
        for number, boxes in enumerate(_boxes_by_file(latest.weights.shapes)):
            name = shard_name("model", number)
            files[name] = write_shard(
                draft / name, {w: _average(w, box, checkpoints, shares) for w, box in boxes.items()}
            )
        files[INDEX] = write_index(draft, files)
        _finish(draft, replace(manifest, files=files))
    parts = (f"{share:.3g} of {c.path}" for c, share in zip(checkpoints, shares, strict=True))
    logger.info("Wrote %s, from %s.", out, ", ".join(parts))


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    weights = weights or [1.0] * count
    if len(weights) != count:
        raise UserError(
            f"There are {count} checkpoints and {len(weights)} --weights. Give one for each."
        )
    largest = max(weights)  # so that the sum cannot overflow
    total = math.fsum(weight / largest for weight in weights)
    return [weight / largest / total for weight in weights]


def _require_one_model(checkpoints: Sequence[Checkpoint]) -> None:
    paths = [checkpoint.path.resolve() for checkpoint in checkpoints]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise UserError(f"{twice} is named twice. Name it once, with a larger one of --weights.")
    first, *others = checkpoints
    ours = flatten(asdict(first.model_config), "model.")
    for other in others:
        theirs = flatten(asdict(other.model_config), "model.")
        for name in ours | theirs:
            if name not in MAY_DIFFER and ours.get(name) != theirs.get(name):
                raise UserError(
                    f"{name} is {ours.get(name)} in {first.path}, and {theirs.get(name)} in "
                    f"{other.path}. Only checkpoints of the same model can be merged."
                )
    tokenizers = [(c.path, t) for c in checkpoints if (t := saved_tokenizer(c.tokenizer_folder))]
    for path, tokenizer in tokenizers[1:]:
        first_path, first_tokenizer = tokenizers[0]
        if disagreement(first_tokenizer, tokenizer):
            raise UserError(
                f"{first_path} and {path} learnt different tokenizers, so their weights cannot be "
                "merged."
            )


def _boxes_by_file(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[dict[str, Box]]:
    boxes: dict[str, Box] = {}
    size = 0
    for name, shape in shapes.items():
        for box in _rows_in_turn(Box.all_of(shape), VALUES_IN_A_FILE):
            if boxes and size + box.numel() > VALUES_IN_A_FILE:
                yield boxes
                boxes, size = {}, 0
            boxes[name] = box
            size += box.numel()
    yield boxes


def _rows_in_turn(box: Box, most_values: int) -> Iterator[Box]:
    """`box`, cut along its first axis. Two neighbours together have more than `most_values`."""
    if box.numel() <= most_values:
        yield box
        return
    rows, *rest = box.shape
    step = max(most_values // math.prod(rest), 1)
    for start in range(0, rows, step):
        offset = box.offset[0] + start, *box.offset[1:]
        yield Box(box.whole, offset, (min(step, rows - start), *rest))


def _average(
    name: str, box: Box, checkpoints: Sequence[Checkpoint], shares: Sequence[float]
) -> Piece:
    result = torch.empty(box.shape, dtype=torch.float32)
    for block in _rows_in_turn(box, VALUES_IN_A_BLOCK):
        total = torch.zeros(block.shape, dtype=torch.float64)
        values = result[block.within(box)]
        for checkpoint, share in zip(checkpoints, shares, strict=True):
            checkpoint.weights.fill({name: Piece(block, values)})
            total.add_(values, alpha=share)
        values.copy_(total)
    return Piece(box, result)


def _copy_tokenizer(checkpoints: Sequence[Checkpoint], draft: Path) -> dict[str, FileRecord]:
    """From the first that has one."""
    source = next((c for c in checkpoints if c.tokenizer_folder), checkpoints[0])
    files = {name: r for name, r in source.manifest.files.items() if name.startswith("tokenizer/")}
    for name in files:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(draft / name, [(source.path / name).read_bytes()])
    return files


def _finish(draft: Path, manifest: Manifest) -> None:
    for name, record in manifest.files.items():
        if fault := find_fault(draft, name, record):
            raise TransientError(f"The merge was not written correctly: {fault}. Try again.")
    manifest.write(draft)


def _merged_order(latest: Checkpoint, checkpoints: Sequence[Checkpoint]) -> list[dict]:
    """The history of `latest`, and then each source from the furthest place that any has read."""
    merged = final_mixture(latest)
    if merged is None:
        return []
    for checkpoint in checkpoints:
        if other := final_mixture(checkpoint):
            merged = _furthest(merged, other)
    history = saved_history(latest.manifest)
    last = replace(
        history.current, first_step=latest.manifest.step + 1, mixture=merged, spike_step=None
    )
    return DataHistory((*history.segments, last)).to_json()


def _furthest(mixture: Mixture, other: Mixture) -> Mixture:
    ours, theirs = [*mixture.cursors, *mixture.dropped], [*other.cursors, *other.dropped]
    matches = match_sources([c.source for c in theirs], [c.source for c in ours])
    for index, cursor in enumerate(theirs):
        if index in matches:
            ours[matches[index]] = _further(ours[matches[index]], cursor)
        else:
            ours.append(cursor)
    read = len(mixture.cursors)
    return replace(mixture, cursors=tuple(ours[:read]), dropped=tuple(ours[read:]))


def _further(ours: Cursor, theirs: Cursor) -> Cursor:
    behind, ahead = sorted((theirs, ours), key=lambda cursor: cursor.epochs)

    def order(cursor: Cursor) -> object:
        seeds = [(since, seed) for since, seed in cursor.seeds if since < behind.position]
        return cursor.seq_len, cursor.stream, seeds

    if behind.epochs > int(ahead.epochs) and order(behind) != order(ahead):
        logger.warning(
            "The checkpoints read %s in different orders. A run that starts from the merge goes on "
            "in the order that got furthest, so it may repeat text that only another had read.",
            ours.source.prefix,
        )
    return replace(ahead, source=ours.source).with_seq_len(ours.seq_len)
