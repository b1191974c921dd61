"""Whole tensors on any layout: each goes to one rank, and its result goes back as pieces.

A round is one all-to-all to the owners within each replica, one back, and with HSDP one
all-gather across the replicas. Every rank of a pipeline stage runs every round, in order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from mamba2_megatron.optim.dealing import Grid, Item, Job, choose_owners
from mamba2_megatron.parallel.param_spec import ParamSpec
from mamba2_megatron.parallel.transfer import all_gather

Pieces = Mapping[str, Tensor]  # this rank's, contiguous, by weight. Empty ones may be left out


@dataclass(frozen=True)
class Place:
    """This rank among those that hold the same weights. A group of one rank is None."""

    device: torch.device
    grid: Grid = Grid()  # noqa: RUF009
    replica: int = 0
    holder: int = 0
    holders: dist.ProcessGroup | None = None
    replicas: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, master: Tensor, ep: int = 1) -> Self:
        """From any master but the experts'. Every rank calls this, as it may make a group."""
        if not isinstance(master, DTensor):
            return cls(master.device)
        mesh = master.device_mesh
        groups = {name: mesh.get_group(name) for name in mesh.mesh_dim_names or ()}
        replicas, shards, tp = (
            groups[name] if name in groups and groups[name].size() > 1 else None
            for name in ("replicate", "shard", "tp")
        )
        sizes = (1 if group is None else group.size() for group in (replicas, shards, tp))
        grid = Grid(*sizes)._replace(ep=ep)
        holders = tp if shards is None else shards
        if shards is not None and tp is not None:  # the two innermost axes
            holders, _ = dist.new_subgroups(grid.holders)
        replica, holder = (0 if group is None else group.rank() for group in (replicas, holders))
        return cls(master.device, grid, replica, holder, holders, replicas)


class Dealer:
    """Deals some weights among the ranks that hold them, in the rounds of `plan_rounds`.

    Attributes:
        shapes: of the whole weights, by name.
        sent: the weights of which this rank's piece is read. Other ranks supply the rest.
    """

    def __init__(self, specs: list[ParamSpec], rounds: list[list[Job]], place: Place) -> None:
        self.shapes = {spec.name: spec.shape for spec in specs}
        self.rounds = [Round(jobs, place) for jobs in rounds]
        self.sent = list(dict.fromkeys(item.name for one in self.rounds for item in one.sent))

    def transform(
        self, pieces: Pieces, function: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> None:
        """Replace each piece by its part of `function` of the whole, which travels as `dtype`.

        `function` maps a batch (n, *shape) to one of that shape and dtype, and may overwrite it.
        """
        for one in self.rounds:
            whole = one.gather(pieces, dtype)
            if whole is not None:
                whole = function(whole)
            one.scatter(whole, pieces, dtype)
            del whole  # before the next round's is allocated


class Round:
    """All the sizes are found once. A buffer holds, for each peer in turn, its items' pieces.

    Attributes:
        job: this rank's, if it has one.
    """

    def __init__(self, jobs: list[Job], place: Place) -> None:
        self._place = place
        grid, me = place.grid, place.holder
        by_replica = choose_owners(jobs, grid)
        ours = by_replica[place.replica]
        self.job = ours.get(me)
        self._exchanges = place.holders is not None and bool(ours)

        def size(job: Job | None, holder: int) -> int:
            return 0 if job is None else len(job.items) * job.placement.piece_size(holder, grid)

        def size_sent(job: Job | None, holder: int, owner: int) -> int:
            return size(job, holder) if job and job.placement.sends(holder, owner, grid) else 0

        peers = range(grid.holders)
        self._to_owners = [size_sent(ours.get(peer), me, peer) for peer in peers]
        self._from_holders = [size_sent(self.job, peer, me) for peer in peers]
        self._to_holders = [size(self.job, peer) for peer in peers]
        self._from_owners = [size(ours.get(peer), me) for peer in peers]

        def runs(some: Iterable[Job]) -> list[tuple[Item, int]]:
            sized = ((job, job.placement.piece_size(me, grid)) for job in some)
            return [(item, values) for job, values in sized if values for item in job.items]

        sent = runs(job for owner, job in ours.items() if self._to_owners[owner])
        self.sent = [item for item, _ in sent]
        self._sent_sizes = [values for _, values in sent]

        # The results of each replica fill one row, which is padded to the longest.
        rows = [runs(theirs.values()) for theirs in by_replica]
        lengths = [sum(values for _, values in row) for row in rows]
        self._row_length = max(lengths)
        self._returned = [item for row in rows for item, _ in row]
        self._returned_sizes: list[int] = []
        self._is_result: list[bool] = []
        for row, length in zip(rows, lengths, strict=True):
            self._returned_sizes += [*(values for _, values in row), self._row_length - length]
            self._is_result += [True] * len(row) + [False]

    def gather(self, pieces: Pieces, dtype: torch.dtype) -> Tensor | None:
        """The whole tensors of this rank's job, as a new batch."""
        sent = self._empty(sum(self._sent_sizes), dtype)
        if self.sent:
            torch._foreach_copy_(list(sent.split(self._sent_sizes)), _flat(pieces, self.sent))
        if not self._exchanges:
            return None if self.job is None else sent.view(self.job.shape)
        received = self._empty(sum(self._from_holders), dtype)
        group = self._place.holders
        dist.all_to_all_single(received, sent, self._from_holders, self._to_owners, group)
        if self.job is None:
            return None
        whole = received.new_empty(self.job.shape)
        for part, run in _matching_views(whole, received, self.job, copies=1):
            part.copy_(run)
        return whole

    def scatter(self, whole: Tensor | None, pieces: Pieces, dtype: torch.dtype) -> None:
        """Write each owner's batch into every holder's pieces, on every replica."""
        place, job = self._place, self.job
        if whole is not None and (job is None or whole.shape != job.shape or whole.dtype != dtype):
            raise ValueError("the result must have the shape and the dtype of the batch")
        if place.grid.ranks == 1:
            assert whole is not None
            results = whole.reshape(-1)
        else:
            results = self._empty(place.grid.replicas * self._row_length, dtype)
            row = results.view(place.grid.replicas, self._row_length)[place.replica]
            filled = sum(self._from_owners)
            self._return_to_holders(whole, row[:filled])
            if place.replicas is not None and self._row_length:
                row[filled:].zero_()
                all_gather(results, row, group=place.replicas)
        if self._returned:
            runs = compress(results.split(self._returned_sizes), self._is_result)
            torch._foreach_copy_(_flat(pieces, self._returned), list(runs))

    def _return_to_holders(self, whole: Tensor | None, received: Tensor) -> None:
        sent = self._empty(sum(self._to_holders), received.dtype) if self._exchanges else received
        if self.job is not None:
            assert whole is not None
            copies = len(self.job.placement.tp_ranks)
            for part, run in _matching_views(whole, sent, self.job, copies):
                run.copy_(part)
        if self._exchanges:
            group = self._place.holders
            dist.all_to_all_single(received, sent, self._from_owners, self._to_holders, group)

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._place.device)


def _flat(pieces: Pieces, items: list[Item]) -> list[Tensor]:
    return [
        (pieces[name] if matrix is None else pieces[name][matrix]).view(-1)
        for name, matrix in items
    ]


def _matching_views(
    whole: Tensor, buffer: Tensor, job: Job, copies: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """The same values in a batch and in a buffer of its pieces, as (shards, tp, n, rows, ...).

    One pair covers all the full shards, and another a last, shorter one. So the launches do not
    grow with the ranks. An item that is not split is in the buffer `copies` times.
    """
    split, shard_rows = job.placement.split, job.placement.shard_rows
    if split is None:
        by_tp = whole.expand(copies, *whole.shape)
    else:
        by_tp = whole.unflatten(1 + split, (len(job.placement.tp_ranks), -1)).movedim(1 + split, 0)
    full, left = divmod(by_tp.shape[2], shard_rows)
    parts = [by_tp[:, :, : full * shard_rows].unflatten(2, (full, shard_rows)).movedim(2, 0)]
    if left:
        parts.append(by_tp[None, :, :, -left:])
    runs = buffer.split([math.prod(part.shape) for part in parts])
    return ((part, run.view(part.shape)) for part, run in zip(parts, runs, strict=True))
