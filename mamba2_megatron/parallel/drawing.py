"""Drawing a new run's weights, with the work shared among the data-parallel ranks.

A tensor's values come from one stream of random numbers, in which a rank cannot skip to its own
rows. So one rank draws each tensor whole, and sends it to the others. The bits are those of
`ParamSpec.initial`, on any layout.
"""

import heapq
import math
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.parallel.param_spec import ParamSpec


def choose_drawers(parts: Iterable[ParamSpec], ranks: int) -> dict[str, int]:
    """By name. From the largest down, each part goes to the rank that has the least to draw."""
    drawers = {}
    loads = [(0, rank) for rank in range(ranks)]  # a heap
    for part in sorted(parts, key=lambda part: -math.prod(part.shape)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + math.prod(part.shape), rank))
        drawers[part.name] = rank
    return drawers


class Drawing:
    """Draws this rank's share of `parts` at once, and keeps it on the host until it is sent.

    Args:
        rank, ranks: among those that share the work.
        tp_rank, tp: of each tensor, only this tensor-parallel rank's piece is kept and sent.

    Attributes:
        drawers: the rank that draws each part, by its name.
    """

    def __init__(
        self,
        parts: Collection[ParamSpec],
        seed: int,
        rank: int,
        ranks: int,
        tp_rank: int = 0,
        tp: int = 1,
    ) -> None:
        self._tp = tp
        self.drawers = choose_drawers(parts, ranks)
        own = [part for part in parts if self.drawers[part.name] == rank]

        def draw(part: ParamSpec) -> tuple[str, Tensor]:
            piece = part.piece(part.initial(seed), tp_rank, tp)
            # Copied, as a view would keep the whole tensor alive.
            return part.name, self._blank(part, torch.device("cpu")).copy_(piece)

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            self._drawn = dict(pool.map(draw, own))

    def broadcast(
        self, part: ParamSpec, device: torch.device, group: dist.ProcessGroup | None, source: int
    ) -> Tensor:
        """The part's piece, on every rank of `group`. Its drawer has the place `source` in that."""
        if part.name in self._drawn:
            piece = self._drawn.pop(part.name).to(device)
        else:
            piece = self._blank(part, device)
        dist.broadcast(piece, group=group, group_src=source)
        return piece

    def _blank(self, part: ParamSpec, device: torch.device) -> Tensor:
        return torch.empty(part.local_shape(self._tp), dtype=torch.float32, device=device)
