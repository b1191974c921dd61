"""Which shard holds which box of each tensor, so that a reader opens only those that it needs.

The layers of one kind are cut alike, so their tensors share a few tilings. The index therefore
grows with the ranks plus the tensors, and not with their product.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

INDEX = "index.json"

Shape = tuple[int, ...]


class Tile(NamedTuple):
    """One box of a tensor, and the number of the shard that holds it."""

    shard: int
    offset: Shape
    shape: Shape


class Overlap(NamedTuple):
    """What a tile has in common with a box."""

    tile: Tile
    in_tile: list[int]  # where that starts
    in_box: list[int]
    shape: list[int]


@dataclass(frozen=True)
class Tiling:
    """How a tensor is cut among the shards. No shard has two of its tiles."""

    whole: Shape
    tiles: tuple[Tile, ...]

    @cached_property
    def by_shard(self) -> dict[int, Tile]:
        return {tile.shard: tile for tile in self.tiles}

    def overlaps(self, offset: Shape, shape: Shape) -> list[Overlap]:
        tile_starts, tile_stops = self._corners  # (tiles, dimensions)
        box_start = np.array(offset, np.int64)
        starts = np.maximum(tile_starts, box_start)
        shapes = np.minimum(tile_stops, box_start + np.array(shape, np.int64)) - starts
        found = np.flatnonzero((shapes > 0).all(axis=1))
        columns = starts[found] - tile_starts[found], starts[found] - box_start, shapes[found]
        tiles = [self.tiles[number] for number in found.tolist()]
        return list(map(Overlap, tiles, *(column.tolist() for column in columns)))

    @cached_property
    def _corners(self) -> tuple[np.ndarray, np.ndarray]:
        size = len(self.tiles), len(self.whole)
        starts = np.array([tile.offset for tile in self.tiles], np.int64).reshape(size)
        shapes = np.array([tile.shape for tile in self.tiles], np.int64).reshape(size)
        return starts, starts + shapes


@dataclass(frozen=True)
class Index:
    """Of one group of shards: "model" or "optimizer"."""

    tilings: Sequence[Tiling]
    tensors: Mapping[str, int]  # each one's place in `tilings`

    @classmethod
    def of_tiles(cls, tiles: Iterable[tuple[str, Shape, Tile]]) -> Self:
        """From every tile, with its tensor's name and whole shape."""
        known: dict[Tile, Tile] = {}  # so that equal tiles take memory once
        by_name: dict[str, tuple[Shape, list[Tile]]] = {}
        for name, whole, tile in tiles:
            by_name.setdefault(name, (whole, []))[1].append(known.setdefault(tile, tile))
        numbers: dict[Tiling, int] = {}
        tensors = {
            name: numbers.setdefault(Tiling(whole, tuple(its_tiles)), len(numbers))
            for name, (whole, its_tiles) in by_name.items()
        }
        return cls(list(numbers), tensors)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        tilings = [
            Tiling(
                tuple(tiling["whole"]),
                tuple(Tile(n, tuple(offset), tuple(shape)) for n, offset, shape in tiling["tiles"]),
            )
            for tiling in content["tilings"]
        ]
        return cls(tilings, content["tensors"])

    def to_json(self) -> dict[str, Any]:
        tilings = [{"whole": tiling.whole, "tiles": tiling.tiles} for tiling in self.tilings]
        return {"tensors": self.tensors, "tilings": tilings}

    def tiling_of(self, name: str) -> Tiling:
        return self.tilings[self.tensors[name]]


def encode_index(groups: Mapping[str, Index]) -> bytes:
    content = {group: index.to_json() for group, index in groups.items()}
    return json.dumps(content, separators=(",", ":")).encode()
