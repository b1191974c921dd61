"""Data parallelism: FSDP2 shards the masters over the data- and context-parallel ranks.

FSDP wraps the bundles of masters, not the layers. It gathers a bundle, the working copies are
filled from that, and the gathered masters are freed at once. The layers never meet its hooks or a
DTensor. There are two rhythms:

- Kept gathered: a layer is gathered for the step's first micro-batch, and reduced after its last.
- Otherwise: it is gathered for each forward and each backward pass, and reduced after each
  backward pass. Layers of one kind take turns in the same working copies and gradients.

Either way the next layer's gather, and the last layer's reduction, overlap with compute.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mamba2_megatron.parallel.param_group import ParamGroup
from mamba2_megatron.parallel.weights import Weights


class _Root(nn.Module):
    """FSDP's root. Its forward pass opens a step, and its backward pass awaits the reductions."""

    def __init__(self, bundles: list[ParamGroup]) -> None:
        super().__init__()
        self.bundles = nn.ModuleList(bundles)

    def forward(self, _unused: None) -> Tensor:  # on a GPU, torch 2.11 fails with no arguments
        return torch.zeros((), requires_grad=True).clone()


class ShardedWeights(Weights):
    """Gathers and reduces each layer's bundle as the passes reach it."""

    def _allocate_masters(self) -> None:
        assert self.mesh.fsdp is not None
        self._fsdp: dict[ParamGroup, Any] = {}  # the same modules, as FSDP's class
        for bundle in self.bundles:
            policy = MixedPrecisionPolicy(param_dtype=bundle.dtype, reduce_dtype=torch.float32)
            self._fsdp[bundle] = fully_shard(bundle, mesh=self.mesh.fsdp, mp_policy=policy)
        self._root = _Root(self.bundles)
        fully_shard(self._root, mesh=self.mesh.fsdp)
        self._root.to_empty(device=self.device)

        self.keep_gathered = self._should_keep_gathered()
        if not self.keep_gathered:
            first_of_kind: dict[object, ParamGroup] = {}
            for bundle in self.layers.values():
                bundle.share_memory_of(first_of_kind.setdefault(bundle.shapes, bundle))
        self._gathered_masters: dict[
            ParamGroup, list[nn.Parameter]
        ] = {}  # FSDP reduces their .grad
        self._arriving: dict[ParamGroup, Any] = {}  # gathers under way

    def _should_keep_gathered(self) -> bool:
        if self.mesh.config.keep_gathered is not None:
            return self.mesh.config.keep_gathered
        if self.device.type != "cuda":
            return True
        copies = (copy for bundle in self.bundles for copy, _ in bundle.copies)
        needed = sum(copy.nbytes + 4 * copy.numel() for copy in copies)
        fits = 3 * needed < torch.cuda.get_device_properties(self.device).total_memory
        agreed = torch.tensor(int(fits), device=self.device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)  # the cards may differ
        return bool(agreed)

    def begin(self, micro_batches: int) -> None:
        self._step = self._root(None)
        self._fresh: set[ParamGroup] = set()  # whose working copies hold this step's weights
        self._passes_left = dict.fromkeys(self.bundles, micro_batches)
        self._running_backward: ParamGroup | None = None
        for bundle in (*self.whole_step, *list(self.layers.values())[:1]):
            self._prefetch(bundle)
        for bundle in self.whole_step:
            self._gather(bundle)
        if micro_batches:
            for master in self.masters.values():
                master.grad = None  # FSDP would add to it
            for bundle in self.bundles if self.keep_gathered else self.whole_step:
                bundle.zero_gradients()

    def before_forward(self, index: int, following: int | None) -> None:
        self._switch_to(index, following)

    def before_backward(self, index: int, preceding: int | None) -> None:
        self._switch_to(index, preceding)
        self._running_backward = self.layers[index]
        if not self.keep_gathered:
            self.layers[index].zero_gradients()

    def end(self, backward: bool) -> None:
        self._finish_backward()
        for bundle in list(self._arriving):  # if no layer ran, lest it be stale next time
            self._gather(bundle)
        if backward:
            for bundle in self.whole_step:
                self._reduce(bundle, last=True)
            self._step.backward()
            self._sum_shared_gradients()

    def _switch_to(self, index: int, following: int | None) -> None:
        """One layer starts a pass, so the one before has finished its own."""
        bundle = self.layers[index]
        self._gather(bundle)
        if not self.keep_gathered:
            self._fresh = {bundle, *self.whole_step}
        if following is not None:  # ahead of the reduction, which nothing waits for
            self._prefetch(self.layers[following])
        self._finish_backward()

    def _finish_backward(self) -> None:
        bundle, self._running_backward = self._running_backward, None
        if bundle is not None:
            self._passes_left[bundle] -= 1
            last = self._passes_left[bundle] == 0
            if last or not self.keep_gathered:
                self._reduce(bundle, last)

    def _prefetch(self, bundle: ParamGroup) -> None:
        if bundle not in self._fresh and bundle not in self._arriving:
            self._arriving[bundle] = self._fsdp[bundle].unshard(async_op=True)

    def _gather(self, bundle: ParamGroup) -> None:
        if bundle in self._fresh:
            return
        self._prefetch(bundle)
        self._arriving.pop(bundle).wait()
        bundle.refresh()
        self._gathered_masters[bundle] = list(bundle.masters)
        self._fsdp[bundle].reshard()
        self._fresh.add(bundle)

    def _reduce(self, bundle: ParamGroup, last: bool) -> None:
        """Start the mean over ranks. Replicas, which are on other nodes, meet only once a step."""
        for master, gradient in zip(
            self._gathered_masters[bundle], bundle.gradients(), strict=True
        ):
            master.grad_dtype = torch.float32
            master.grad = gradient
        self._fsdp[bundle].set_requires_all_reduce(last, recurse=False)
        # FSDP has no public call for this. torch.distributed.pipelining makes the same one.
        fully_shard.state(bundle)._fsdp_param_group.post_backward()  # type: ignore[attr-defined]
