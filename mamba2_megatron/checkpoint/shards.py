"""Shard files: safetensors files whose tensors are boxes cut from larger ones.

Each file says where its boxes lie in the whole tensors. A reader fills any box from those that
overlap it, which is all that a change of layout needs.
"""

import json
import math
import re
import struct
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.files import FileRecord, write_file
from mamba2_megatron.checkpoint.index import INDEX, Index, Overlap, Shape, Tile, encode_index
from mamba2_megatron.checkpoint.open_folder import OpenFolder
from mamba2_megatron.checkpoint.tensor_file import StoredTensor, read_header
from mamba2_megatron.errors import UserError
from mamba2_megatron.torch_internals import is_strided_shard


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    whole: tuple[int, ...]  # the shape of the whole tensor
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def all_of(cls, shape: Iterable[int]) -> Self:
        whole = tuple(shape)
        return cls(whole, (0,) * len(whole), whole)

    def within(self, outer: "Box | None" = None) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`, or by default the whole."""
        origin = (outer or Box.all_of(self.whole)).offset
        spans = zip(self.offset, self._stop(), origin, strict=True)
        return tuple(slice(start - zero, stop - zero) for start, stop, zero in spans)

    def numel(self) -> int:
        return math.prod(self.shape)

    def _stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.offset, self.shape, strict=True))


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a tensor."""

    box: Box
    values: Tensor  # of the box's shape

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """A view of this rank's part of a plain tensor or a DTensor."""
        if not hasattr(tensor, "to_local"):
            return cls(Box.all_of(tensor.shape), tensor.detach())
        piece = cls(_box_of(tensor), tensor.to_local().detach())
        assert piece.box.shape == piece.values.shape
        return piece


def _box_of(dtensor: Any) -> Box:
    """torch's own answer is private, and cuts a tensor of indices into a part for every rank."""
    mesh, whole = dtensor.device_mesh, tuple(dtensor.shape)
    offset, shape = [0] * len(whole), list(whole)
    cuts = zip(dtensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    for placement, rank, ranks in sorted(cuts, key=lambda cut: is_strided_shard(cut[0])):
        if not placement.is_replicate():
            size = shape[placement.dim]
            each = -(-size // ranks)
            start = min(rank * each, size)
            offset[placement.dim] += start
            shape[placement.dim] = min(each, size - start)
    return Box(whole, tuple(offset), tuple(shape))


def write_shard(path: Path, pieces: Mapping[str, Piece]) -> FileRecord:
    """Write contiguous fp32 pieces from host memory.

    safetensors' own writer cannot checksum or sync what it writes, and some of its versions copy
    every tensor while holding the GIL, which would stall training.
    """
    assert all(piece.values.dtype == torch.float32 for piece in pieces.values())
    header = shard_header({name: piece.box for name, piece in pieces.items()})
    tensors = (piece.values.view(-1).numpy().data for piece in pieces.values())
    return write_file(path, [header, *tensors])


def shard_header(boxes: Mapping[str, Box]) -> bytes:
    """All that comes before the values."""
    places = {name: {"whole": box.whole, "offset": box.offset} for name, box in boxes.items()}
    header: dict[str, object] = {"__metadata__": {"boxes": json.dumps(places)}}
    end = 0
    for name, box in boxes.items():
        start, end = end, end + box.numel() * torch.float32.itemsize
        header[name] = {"dtype": "F32", "shape": box.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    return struct.pack("<Q", len(text)) + text


def shard_name(group: str, number: int) -> str:
    return f"{group}-{number:05d}.safetensors"


def shard_number(name: str) -> int | None:
    """None for a checkpoint's other files."""
    match = re.fullmatch(r"(?:model|optimizer)-(\d+)\.safetensors", name)
    return int(match[1]) if match else None


class StoredTensors(Protocol):
    """Tensors on disk, of which a rank can take its pieces alone."""

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece with the stored values."""


def require_shape(name: str, piece: Piece, stored: Shape | None) -> None:
    if stored != piece.box.whole:
        raise UserError(
            f"The model needs {name} with shape {piece.box.whole}, and the checkpoint has "
            f"{'none' if stored is None else stored}. Use the checkpoint's model settings."
        )


class ShardedTensors:
    """The tensors that some shard files of one folder hold between them. Any thread may read.

    With an `index`, a shard is opened only when a piece needs it. Without, all are opened now, to
    make one from their headers. `folder` is theirs, if it is open already.
    """

    def __init__(
        self, paths: Iterable[Path], index: Index | None = None, folder: OpenFolder | None = None
    ) -> None:
        self._files: dict[int, tuple[OpenFolder, str]] = {}
        for place, path in enumerate(paths):
            folder = folder or OpenFolder(path.parent)
            number = shard_number(path.name)
            self._files[place if number is None else number] = folder, path.name
        self._starts: dict[int, dict[str, int]] = {}  # the byte, by shard and by tensor
        self._reading_header = threading.Lock()
        self.index = index or Index.of_tiles(self._every_tile())
        self.shapes = {name: self.index.tiling_of(name).whole for name in self.index.tensors}

    def read(self, name: str) -> Tensor:
        """One whole tensor, on the CPU."""
        piece = Piece.of(torch.empty(self.shapes[name], dtype=torch.float32, device="cpu"))
        self.fill({name: piece})
        return piece.values

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece with the stored values, reading only the rows that it needs."""
        reads: dict[int, list[tuple[str, Overlap]]] = {}
        for name, piece in pieces.items():
            require_shape(name, piece, self.shapes.get(name))
            overlaps = self.index.tiling_of(name).overlaps(piece.box.offset, piece.box.shape)
            if sum(math.prod(overlap.shape) for overlap in overlaps) != piece.box.numel():
                raise UserError(f"The checkpoint's shards do not hold each value of {name} once.")
            for overlap in overlaps:
                reads.setdefault(overlap.tile.shard, []).append((name, overlap))
        for shard, parts in reads.items():
            starts = self._starts_in(shard)
            for name, (tile, in_tile, in_box, shape) in parts:
                if name not in starts:
                    raise UserError(f"The checkpoint's index is wrong about the shards of {name}.")
                spans = (slice(at, at + size) for at, size in zip(in_box, shape, strict=True))
                stored = StoredTensor(*self._files[shard], starts[name], torch.float32, tile.shape)
                stored.read_into(in_tile, pieces[name].values[tuple(spans)])

    def _starts_in(self, shard: int) -> dict[str, int]:
        """Of those tensors on which the shard's header agrees with the index."""
        with self._reading_header:
            if shard not in self._starts:
                tensors = self._read_header(shard) if shard in self._files else []
                self._starts[shard] = {
                    name: start
                    for name, _, tile, start in tensors
                    if name in self.shapes
                    and self.index.tiling_of(name).by_shard.get(shard) == tile
                }
            return self._starts[shard]

    def _every_tile(self) -> Iterator[tuple[str, Shape, Tile]]:
        for shard in self._files:
            starts = self._starts[shard] = {}
            for name, whole, tile, start in self._read_header(shard):
                starts[name] = start
                yield name, whole, tile

    def _read_header(self, shard: int) -> Iterator[tuple[str, Shape, Tile, int]]:
        """Each tensor's name, whole shape, tile and first byte."""
        header, data_start = read_header(*self._files[shard])
        for name, place in json.loads(header["__metadata__"]["boxes"]).items():
            entry = header[name]
            tile = Tile(shard, tuple(place["offset"]), tuple(entry["shape"]))
            start = data_start + entry["data_offsets"][0]
            yield sys.intern(name), tuple(place["whole"]), tile, start  # one string for all shards


def write_index(folder: Path, files: Iterable[str]) -> FileRecord:
    """For a checkpoint of weights alone, once one process has written its other `files`."""
    shards = [folder / name for name in files if shard_number(name) is not None]
    return write_file(folder / INDEX, [encode_index({"model": ShardedTensors(shards).index})])
