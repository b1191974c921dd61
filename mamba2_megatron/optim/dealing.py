"""Which rank works on which whole tensor, and when. Every rank finds the same plan by itself.

The work goes in rounds. In each, a rank gets at most one job: a batch of tensors of one shape.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from mamba2_megatron.parallel.param_spec import ParamSpec

Shape = tuple[int, ...]

# The most values in a job, unless one tensor has more. This bounds the scratch memory.
JOB_VALUES = 2**26


class Grid(NamedTuple):
    """The ranks of a pipeline stage. A replica's `holders` have one copy of the weights in all."""

    replicas: int = 1
    shards: int = 1
    tp: int = 1
    ep: int = 1  # each run of this many shards divides the experts

    @property
    def holders(self) -> int:
        return self.shards * self.tp

    @property
    def ranks(self) -> int:
        return self.replicas * self.holders


class Item(NamedTuple):
    """A weight, or one matrix of a stacked weight."""

    name: str
    matrix: int | None = None  # its index in the holder's own piece of the stack


class Placement(NamedTuple):
    """Where an item's pieces lie. Tensor parallelism divides it, and then FSDP the rows of that."""

    shape: Shape
    tp_ranks: range
    split: int | None  # the dimension that those divide. With None, each has the same piece
    shards: range  # that have any rows
    shard_rows: int  # of each but the last, which has what is left

    def holders(self, grid: Grid) -> Iterator[int]:
        return (shard * grid.tp + rank for shard in self.shards for rank in self.tp_ranks)

    def piece_size(self, holder: int, grid: Grid) -> int:
        shard, tp_rank = divmod(holder, grid.tp)
        if shard not in self.shards or tp_rank not in self.tp_ranks:
            return 0
        rows, *rest = (n // grid.tp if d == self.split else n for d, n in enumerate(self.shape))
        before = self.shards.index(shard) * self.shard_rows
        return min(self.shard_rows, rows - before) * math.prod(rest)

    def sends(self, holder: int, owner: int, grid: Grid) -> bool:
        """Of the holders that have the same piece, only one sends it."""
        nearest = owner % grid.tp if owner % grid.tp in self.tp_ranks else self.tp_ranks[0]
        return self.split is not None or holder % grid.tp == nearest


class Job(NamedTuple):
    placement: Placement
    items: list[Item]

    @property
    def shape(self) -> Shape:
        return len(self.items), *self.placement.shape


def plan_rounds(
    specs: Iterable[ParamSpec], grid: Grid, flops: Callable[[Shape], float], unstack: bool
) -> list[list[Job]]:
    """A round lasts as long as its longest job, so jobs of like cost go together.

    With `unstack`, each matrix of a weight of three or more dimensions is dealt by itself.
    """
    alike: dict[Placement, list[Item]] = {}
    for spec in specs:
        items_of = _matrices if unstack and len(spec.shape) > 2 else _whole
        for item, placement in items_of(spec, grid):
            alike.setdefault(placement, []).append(item)

    placements_by_shape = Counter(placement.shape for placement in alike)
    ranked: list[tuple[tuple[float, ...], Job]] = []
    for placement, items in alike.items():
        values = math.prod(placement.shape)
        owners = max(1, grid.ranks // placements_by_shape[placement.shape])
        turns = math.ceil(len(items) / (owners * max(1, JOB_VALUES // values)))
        count = min(len(items), turns * owners)
        cost = flops(placement.shape)
        bounds = (len(items) * index // count for index in range(count + 1))
        for index, (start, stop) in enumerate(pairwise(bounds)):
            size = stop - start
            order = -size * cost, -size * values, index // owners
            ranked.append((order, Job(placement, items[start:stop])))
    jobs = [job for _, job in sorted(ranked, key=lambda pair: pair[0])]
    return [jobs[start : start + grid.ranks] for start in range(0, len(jobs), grid.ranks)]


def choose_owners(jobs: list[Job], grid: Grid) -> list[dict[int, Job]]:
    """For each replica, a round's jobs by their owners, in the order of those.

    The replicas take turns. A job goes to one of its own holders, if any of those is free.
    """
    owned: list[dict[int, Job]] = [{} for _ in range(grid.replicas)]
    for index, job in enumerate(jobs):
        taken = owned[index % grid.replicas]
        candidates = chain(job.placement.holders(grid), range(grid.holders))
        taken[next(holder for holder in candidates if holder not in taken)] = job
    return [dict(sorted(taken.items())) for taken in owned]


def _whole(spec: ParamSpec, grid: Grid) -> Iterator[tuple[Item, Placement]]:
    rows = spec.local_shape(grid.tp)[0]
    shard_rows = math.ceil(rows / grid.shards)
    shards = range(math.ceil(rows / shard_rows))
    split = spec.split if grid.tp > 1 else None
    yield Item(spec.name), Placement(spec.shape, range(grid.tp), split, shards, shard_rows)


def _matrices(spec: ParamSpec, grid: Grid) -> Iterator[tuple[Item, Placement]]:
    """FSDP divides the stack, so it never cuts a matrix."""
    ep = grid.ep if spec.per_expert else 1
    per_piece, rows, *_ = spec.local_shape(grid.tp, ep)
    per_shard = math.ceil(per_piece / (grid.shards // ep))
    split = spec.split - 1 if spec.split and grid.tp > 1 else None
    for index in range(spec.shape[0]):
        piece, within = divmod(index, per_piece)  # of tp or ep, whichever divides the stack
        shard, matrix = divmod(within, per_shard)
        if ep > 1:
            shard = shard * ep + piece
        tp_ranks = range(piece, piece + 1) if spec.split == 0 else range(grid.tp)
        placement = Placement(spec.shape[1:], tp_ranks, split, range(shard, shard + 1), rows)
        yield Item(spec.name, matrix), placement
