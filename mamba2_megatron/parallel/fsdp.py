"""Data parallelism: FSDP2 shards the masters over the data- and context-parallel ranks.

With `shard_within`, they are replicated across those runs of ranks, which is HSDP.

FSDP wraps the groups of masters, not the layers. It gathers a group, the working copies are
filled from that, and the gathered masters are freed at once. The layers never meet its hooks or a
DTensor. There are two rhythms:

- Kept gathered: a layer is gathered for the step's first micro-batch, and reduced after its last.
- Otherwise: it is gathered for each forward and each backward pass, and reduced after each
  backward pass. Layers of one kind take turns in the same working copies and gradients.

Either way the next layer's gather, and the last layer's reduction, overlap with compute.
"""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mamba2_megatron.parallel.drawing import Drawing
from mamba2_megatron.parallel.param_group import ParamGroup, local, zero_gradients
from mamba2_megatron.parallel.weights import Weights
from mamba2_megatron.torch_internals import start_fsdp_reduction


class _Root(nn.Module):
    """FSDP's root. Its forward pass opens a step, and its backward pass awaits the reductions."""

    def __init__(self, groups: list[ParamGroup]) -> None:
        super().__init__()
        self.groups = nn.ModuleList(groups)

    def forward(self, _unused: None) -> Tensor:  # on a GPU, torch 2.11 fails with no arguments
        return torch.zeros((), requires_grad=True).clone()


class ShardedWeights(Weights):
    """Gathers and reduces each layer's group as the passes reach it."""

    def _allocate_masters(self) -> None:
        self._fsdp: dict[ParamGroup, Any] = {}  # the same modules, as FSDP's class
        for group in self.groups:
            policy = MixedPrecisionPolicy(param_dtype=group.dtype, reduce_dtype=torch.float32)
            self._fsdp[group] = fully_shard(group, mesh=group.fsdp, mp_policy=policy)
        self._root = _Root(self.groups)
        fully_shard(self._root, mesh=self.mesh.fsdp)
        self._root.to_empty(device=self.device)

        self.keep_gathered = self.mesh.config.keep_gathered in (None, True)
        if not self.keep_gathered:
            first_of_kind: dict[object, ParamGroup] = {}
            for group in chain.from_iterable(self.layers.values()):
                group.share_memory_of(first_of_kind.setdefault(group.shapes, group))
        # FSDP reduces the `.grad` of these.
        self._gathered_masters: dict[ParamGroup, list[nn.Parameter]] = {}
        self._arriving: dict[ParamGroup, Any] = {}  # gathers under way
        self._fresh: set[ParamGroup] = set()  # whose working copies hold this step's weights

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

    def open_ahead(self) -> None:
        """The later layers' gathers are left to hide behind the forward pass."""
        super().open_ahead()
        for group in list(self._arriving):  # or it would be stale, were the opening discarded
            self._gather(group)

    def begin(self, micro_batches: int) -> None:
        super().begin(micro_batches)
        self._passes_left = dict.fromkeys(self.groups, micro_batches)
        self._running_backward: list[ParamGroup] = []

    def _open(self, backward: bool) -> None:
        self._step = self._root(None)
        self._fresh = set()
        for group in (*self.whole_step, *next(iter(self.layers.values()), [])):
            self._prefetch(group)
        for group in self.whole_step:
            self._gather(group)
        if backward:
            for master in self.masters.values():
                master.grad = None  # FSDP would add to it
            zero_gradients(self.groups if self.keep_gathered else self.whole_step)

    def before_forward(self, index: int, following: int | None) -> None:
        """Layer `index` is about to run forward, and then layer `following`."""
        self._switch_to(index, following)

    def before_backward(self, index: int, preceding: int | None) -> None:
        """Layer `index` is about to run backward, and then layer `preceding`."""
        self._switch_to(index, preceding)
        self._running_backward = self.layers[index]
        if not self.keep_gathered:
            zero_gradients(self.layers[index])

    def end(self, backward: bool) -> None:
        self._finish_backward()
        for group in list(self._arriving):  # if no layer ran, lest it be stale next time
            self._gather(group)
        if backward:
            for group in self.whole_step:
                self._reduce(group, last=True)
            self._step.backward()
            self._sum_shared_gradients()

    def _switch_to(self, index: int, following: int | None) -> None:
        """One layer starts a pass, so the one before has finished its own."""
        for group in self.layers[index]:
            self._gather(group)
        if not self.keep_gathered:
            self._fresh = {*self.layers[index], *self.whole_step}
        if following is not None:  # ahead of the reduction, which nothing waits for
            for group in self.layers[following]:
                self._prefetch(group)
        self._finish_backward()

    def _finish_backward(self) -> None:
        groups, self._running_backward = self._running_backward, []
        for group in groups:
            self._passes_left[group] -= 1
            last = self._passes_left[group] == 0
            if last or not self.keep_gathered:
                self._reduce(group, last)

    def _prefetch(self, group: ParamGroup) -> None:
        if group not in self._fresh and group not in self._arriving:
            self._arriving[group] = self._fsdp[group].unshard(async_op=True)

    def _gather(self, group: ParamGroup) -> None:
        if group in self._fresh:
            return
        self._prefetch(group)
        self._arriving.pop(group).wait()
        self._gathered_masters[group] = group.refresh()
        self._fsdp[group].reshard()
        self._fresh.add(group)

    def _reduce(self, group: ParamGroup, last: bool) -> None:
        """Start the mean over ranks. Replicas, which are on other nodes, meet only once a step."""
        for master, gradient in zip(self._gathered_masters[group], group.gradients, strict=True):
            master.grad_dtype = torch.float32
            master.grad = gradient
        self._fsdp[group].set_requires_all_reduce(last, recurse=False)
        start_fsdp_reduction(group)
