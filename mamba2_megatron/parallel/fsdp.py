"""Data parallelism: FSDP2 shards the masters over the data- and context-parallel ranks.

With `shard_within`, they are replicated across those runs of ranks, which is HSDP.

FSDP wraps buckets of masters, not the layers. It gathers a bucket, the working copies are filled
from that, and the gathered masters are freed at once. The layers never meet its hooks or a
DTensor. There are two rhythms:

- Kept gathered: a bucket holds several layers. It is gathered for the step's first micro-batch,
  and reduced after its last.
- Otherwise: it holds one. It is gathered for each forward and each backward pass, and reduced after
  each backward pass. Layers of one kind take turns in the same working copies and gradients.

Either way the next bucket's gather, and the last one's reduction, overlap with compute. So do the
LM head's, unless it is the embedding too.
"""

from collections.abc import Iterable
from itertools import chain, groupby, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from mamba2_megatron.parallel.bucket_sizes import cut_into_buckets
from mamba2_megatron.parallel.buckets import Bucket
from mamba2_megatron.parallel.drawing import Drawing
from mamba2_megatron.parallel.param_group import ParamGroup, local, zero_gradients
from mamba2_megatron.parallel.weights import Weights


class _Root(nn.Module):
    """FSDP's root. Its forward pass opens a step, and its backward pass awaits the reductions."""

    def __init__(self, buckets: list[Bucket]) -> None:
        super().__init__()
        self.buckets = nn.ModuleList(module for bucket in buckets for module in bucket.modules)

    def forward(self, _unused: None) -> Tensor:  # on a GPU, torch 2.11 fails with no arguments
        return torch.zeros((), requires_grad=True).clone()


class ShardedWeights(Weights):
    """Gathers and reduces each bucket as the passes reach it.

    Attributes:
        buckets: those of the layers, in order, by the run of layers that each holds.
    """

    def _allocate_masters(self) -> None:
        self.keep_gathered = self.mesh.config.keep_gathered in (None, True)
        self._make_buckets()
        self._root = _Root(self._all_buckets)
        fully_shard(self._root, mesh=self.mesh.fsdp)
        self._root.to_empty(device=self.device)

        if not self.keep_gathered:
            first_of_kind: dict[object, ParamGroup] = {}
            for group in chain.from_iterable(self.layers.values()):
                group.share_memory_of(first_of_kind.setdefault(group.shapes, group))
        # The groups whose gradients add up over a whole step, and those of them that are not zero.
        self._accumulating = self.groups if self.keep_gathered else self.whole_step
        self._to_zero = self._accumulating

    def _make_buckets(self) -> None:
        mesh = self.mesh.fsdp
        assert mesh is not None
        ends = [group for group in self.whole_step if group is not self.small]
        self._head: Bucket | None = None
        if self.layers and self.untied_head is not None:
            ends.remove(self.untied_head)
            self._head = Bucket([self.untied_head])

        self.buckets: dict[range, Bucket] = {}
        for stage in _consecutive(self.layers):
            for run in self._cut(stage, shards=mesh.size(-1)):
                groups = [group for index in run for group in self.layers[index]]
                if self.keep_gathered:  # the embedding is needed first and finished last, as it is
                    groups, ends = ends + groups, []
                self.buckets[run] = Bucket(groups)

        # These are gathered as a step opens, and reduced as it ends.
        self._outer = [Bucket([group]) for group in (*ends, self.small)]
        heads = [] if self._head is None else [self._head]
        self._all_buckets = [*self._outer, *self.buckets.values(), *heads]

        # What each pass of a bucket prefetches. A stage's neighbours are on other ranks.
        neighbours = [(a, b) for a, b in pairwise(self.buckets) if a.stop == b.start]
        self._following = {a: self.buckets[b] for a, b in neighbours}
        self._preceding = {b: self.buckets[a] for a, b in neighbours}
        self._last_run = next(reversed(self.buckets), None)
        if self._head is not None and self._last_run is not None:
            self._following[self._last_run] = self._head

    def _cut(self, stage: list[int], shards: int) -> list[range]:
        if not self.keep_gathered:
            return [range(index, index + 1) for index in stage]
        sizes = {index: sum(group.size for group in self.layers[index]) for index in stage}
        return cut_into_buckets(sizes, shards)

    def draw(self, seed: int) -> None:
        """One rank draws each tensor, and shares it within its replica. That tells the others."""
        fsdp = self.mesh.fsdp
        assert fsdp is not None
        self.discard_opening()
        shards = fsdp.size(-1)
        replica = fsdp.get_local_rank("replicate") if fsdp.ndim == 2 else 0
        rank = replica * shards + fsdp.get_local_rank("shard")
        tp = self._tp_rank, self.mesh.config.tp
        drawing = Drawing(self.parts.values(), seed, rank, fsdp.size(), *tp)
        for name, part in self.parts.items():
            master = local(self.masters[name]).detach()
            its_replica, its_shard = divmod(drawing.drawers[name], shards)
            if its_replica == replica:
                piece = drawing.broadcast(part, self.device, fsdp.get_group("shard"), its_shard)
                master.copy_(self._own_rows(part, piece))
            if fsdp.ndim == 2 and master.numel():
                dist.broadcast(master, group=fsdp.get_group("replicate"), group_src=its_replica)

    def begin(self, micro_batches: int) -> None:
        super().begin(micro_batches)
        self._passes_left = dict.fromkeys(self.buckets, micro_batches)
        self._running_backward: range | None = None
        if micro_batches:
            self._to_zero = self._accumulating

    def _open(self, backward: bool) -> None:
        """The later buckets' gathers are left to hide behind the forward pass."""
        for bucket in self._all_buckets:
            bucket.finish_gather()  # of an opening that was discarded
            bucket.is_fresh = False
        self._step = self._root(None)
        first_run = next(iter(self.buckets), None)
        needed = self._outer if first_run is None else [*self._outer, self.buckets[first_run]]
        for bucket in needed:
            bucket.prefetch()
        if first_run in self._following:
            self._following[first_run].prefetch()
        if backward:
            for master in self.masters.values():
                master.grad = None  # FSDP would add to it
            zero_gradients(self._to_zero)  # while those gathers are under way
            self._to_zero = []
        for bucket in needed:
            bucket.finish_gather()
        self._current = None if first_run is None else self.buckets[first_run]

    def before_forward(self, run: range) -> None:
        """The layers of a bucket are about to run forward."""
        self._switch_to(run, self._following.get(run))

    def before_head(self) -> None:
        """This rank's last layer has run forward."""
        if self._head is not None:
            self._head.finish_gather()

    def before_backward(self, run: range) -> None:
        """The layers of a bucket are about to run backward."""
        self._switch_to(run, self._preceding.get(run))
        self._running_backward = run
        if self._head is not None and run == self._last_run and self._passes_left[run] == 1:
            self._head.reduce(last=True)  # every micro-batch's loss has been found
        if not self.keep_gathered:
            zero_gradients(self.buckets[run].groups)

    def end(self, backward: bool) -> None:
        self._finish_backward()
        for bucket in self._all_buckets:  # if no layer ran, lest it be stale next time
            bucket.finish_gather()
        if not backward:
            return
        if self.keep_gathered:  # no layer is left to hide the last reduction, but this can
            reduced = [group for bucket in self.buckets.values() for group in bucket.groups]
            early = reduced[::2]  # the rest will hide the next step's first gathers
            zero_gradients(early)
            self._to_zero = [group for group in self._to_zero if group not in early]
        for bucket in self._outer:
            bucket.reduce(last=True)
        self._step.backward()
        self._sum_shared_gradients()

    def _switch_to(self, run: range, after_it: Bucket | None) -> None:
        """One bucket starts a pass, so the one before has finished its own."""
        bucket = self.buckets[run]
        if not self.keep_gathered:
            if self._current is not None and self._current is not bucket:
                self._current.is_fresh = False  # as this one may overwrite its working copies
            self._current = bucket
        bucket.prefetch()
        if after_it is not None:  # ahead of the reduction, which nothing waits for
            after_it.prefetch()
        bucket.finish_gather()
        self._finish_backward()

    def _finish_backward(self) -> None:
        run, self._running_backward = self._running_backward, None
        if run is not None:
            self._passes_left[run] -= 1
            last = self._passes_left[run] == 0
            if last or not self.keep_gathered:
                self.buckets[run].reduce(last)


def _consecutive(indices: Iterable[int]) -> list[list[int]]:
    """A rank's layers, by pipeline stage."""
    runs = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    return [[index for _, index in run] for _, run in runs]
