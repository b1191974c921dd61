"""Shard files: safetensors files whose tensors are boxes cut from larger ones.

Each file says where its boxes lie in the whole tensors. A reader fills any box from those that
overlap it, which is all that a change of layout needs.
"""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

from mamba2_megatron.checkpoint.files import FileRecord, write_file
from mamba2_megatron.errors import UserError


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

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.offset, other.offset))
        stop = map(min, self._stop(), other._stop())
        return Box(
            self.whole, start, tuple(max(0, b - a) for a, b in zip(start, stop, strict=True))
        )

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
        [chunk] = tensor.__create_chunk_list__()  # type: ignore[attr-defined]
        values = tensor.to_local().detach()
        return cls(Box(tuple(tensor.shape), tuple(chunk.offsets), tuple(values.shape)), values)


def write_shard(path: Path, pieces: Mapping[str, Piece]) -> FileRecord:
    """Write contiguous fp32 pieces from host memory.

    safetensors' own writer cannot checksum or sync what it writes, and some of its versions copy
    every tensor while holding the GIL, which would stall training.
    """
    places = {name: {"whole": p.box.whole, "offset": p.box.offset} for name, p in pieces.items()}
    header: dict[str, object] = {"__metadata__": {"boxes": json.dumps(places)}}
    end = 0
    for name, piece in pieces.items():
        assert piece.values.dtype == torch.float32
        start, end = end, end + piece.values.nbytes
        header[name] = {"dtype": "F32", "shape": piece.box.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    tensors = (piece.values.view(-1).numpy().data for piece in pieces.values())
    return write_file(path, [struct.pack("<Q", len(text)), text, *tensors])


class ShardedTensors:
    """The tensors that a set of shard files holds between them. Only headers are read at first."""

    def __init__(self, paths: Iterable[os.PathLike[str]]) -> None:
        self._boxes: dict[str, list[tuple[os.PathLike[str], Box]]] = {}
        for path in paths:
            with safe_open(os.fspath(path), "pt") as file:
                for name, place in json.loads(file.metadata()["boxes"]).items():
                    shape = tuple(file.get_slice(name).get_shape())
                    box = Box(tuple(place["whole"]), tuple(place["offset"]), shape)
                    self._boxes.setdefault(name, []).append((path, box))
        self.shapes = {name: boxes[0][1].whole for name, boxes in self._boxes.items()}

    def read(self, name: str) -> Tensor:
        """One whole tensor, on the CPU."""
        piece = Piece.of(torch.empty(self.shapes[name], dtype=torch.float32))
        self.fill({name: piece})
        return piece.values

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece with the stored values, reading only the bytes that it needs."""
        reads: dict[os.PathLike[str], list[tuple[str, Box, Box]]] = {}
        for name, piece in pieces.items():
            if self.shapes.get(name) != piece.box.whole:
                raise UserError(
                    f"The model needs {name} with shape {piece.box.whole}, and the checkpoint has "
                    f"{self.shapes.get(name, 'none')}. Use the checkpoint's model settings."
                )
            found = 0
            for path, stored in self._boxes[name]:
                if (shared := stored.overlap(piece.box)).numel():
                    reads.setdefault(path, []).append((name, stored, shared))
                    found += shared.numel()
            if found != piece.box.numel():
                raise UserError(f"The checkpoint's shards do not hold each value of {name} once.")
        for path, parts in reads.items():
            with safe_open(os.fspath(path), "pt") as file:
                for name, stored, shared in parts:
                    target = pieces[name].values[shared.within(pieces[name].box)]
                    target.copy_(file.get_slice(name)[shared.within(stored)])
