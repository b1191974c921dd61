"""Agreeing on which rank writes which box, when several hold the same one.

A rank has a piece of every tensor in its stage, but only a few different boxes among them. It
sends those boxes, and one rank of each stage sends the names. So nobody lists every rank's pieces.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from mamba2_megatron.checkpoint.index import Index, Tile, Tiling
from mamba2_megatron.checkpoint.rank_group import RankGroup
from mamba2_megatron.checkpoint.shards import Box

# For each name, which of a rank's different boxes it has. Many ranks have the same catalogue.
Catalogue = dict[str, int]


def share_to_write(
    held: Mapping[str, Box], ranks: RankGroup
) -> tuple[dict[str, Box], Index | None]:
    """The boxes that this rank writes, and on rank 0 the index of all. Every rank calls this."""
    boxes: dict[Box, int] = {}
    catalogue = {name: boxes.setdefault(box, len(boxes)) for name, box in held.items()}
    digest = hashlib.sha256(json.dumps(catalogue).encode()).hexdigest()
    planner = _Planner()
    senders = ranks.decide("boxes", [digest, list(map(astuple, boxes))], planner.choose_senders)
    tensors, writers = ranks.decide(
        "catalogues", catalogue if ranks.rank in senders else None, planner.choose_writers
    )
    writes = [ranks.rank in its_writers for its_writers in writers]
    return {name: box for name, box in held.items() if writes[tensors[name]]}, planner.index


class _Planner:
    """Rank 0's part."""

    index: Index | None = None

    def choose_senders(self, answers: list[Any]) -> list[int]:
        """One rank for each different catalogue."""
        self._boxes = [[Box(*map(tuple, box)) for box in boxes] for _, boxes in answers]
        alike: dict[str, list[int]] = {}
        for rank, (digest, _) in enumerate(answers):
            alike.setdefault(digest, []).append(rank)
        self._ranks_like = {ranks[0]: ranks for ranks in alike.values()}
        return list(self._ranks_like)

    def choose_writers(self, catalogues: list[Catalogue]) -> tuple[dict[str, int], list[list[int]]]:
        """The number of each tensor's tiling, and the ranks that write a tile of each tiling.

        The ranks that hold the same box take turns, from one tensor to the next.
        """
        entries: dict[str, list[tuple[int, int]]] = {}
        for sender in self._ranks_like:
            for name, box_number in catalogues[sender].items():
                entries.setdefault(name, []).append((sender, box_number))
        cut_alike: dict[tuple[tuple[int, int], ...], list[str]] = {}
        for name, its_entries in entries.items():
            cut_alike.setdefault(tuple(its_entries), []).append(name)

        tilings: list[Tiling] = []
        tensors: dict[str, int] = {}
        for shared_entries, names in cut_alike.items():
            whole, holders = self._holders(shared_entries)
            period = math.lcm(*map(len, holders.values()))  # after which the turns repeat
            first_turn, first_tiling = len(tensors), len(tilings)
            for turn in range(first_turn, first_turn + min(period, len(names))):
                tiles = (
                    Tile(ranks[turn % len(ranks)], box.offset, box.shape)
                    for box, ranks in holders.items()
                )
                tilings.append(Tiling(whole, tuple(tiles)))
            tensors |= {name: first_tiling + n % period for n, name in enumerate(names)}
        self.index = Index(tilings, {name: tensors[name] for name in entries})
        return tensors, [sorted(tiling.by_shard) for tiling in tilings]

    def _holders(
        self, entries: tuple[tuple[int, int], ...]
    ) -> tuple[tuple[int, ...], dict[Box, list[int]]]:
        """A tensor's whole shape, and the ranks that hold each of its boxes that is not empty."""
        holders: dict[Box, list[int]] = {}
        for sender, box_number in entries:
            for rank in self._ranks_like[sender]:
                holders.setdefault(self._boxes[rank][box_number], []).append(rank)
        whole = next(iter(holders)).whole
        return whole, {box: ranks for box, ranks in holders.items() if box.numel()}
