"""Buckets: the weights that FSDP gathers in one collective, and reduces in one."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mamba2_megatron.parallel.param_group import ParamGroup
from mamba2_megatron.torch_internals import start_fsdp_reduction


class _Masters(nn.Module):
    def __init__(self, groups: list[ParamGroup]) -> None:
        super().__init__()
        self.groups = nn.ModuleList(groups)


class Bucket:
    """Some groups of one dtype.

    Attributes:
        modules: FSDP's, which hold the masters. Experts that fewer ranks shard have a second.
        is_fresh: whether the working copies hold this step's weights.
    """

    def __init__(self, groups: list[ParamGroup]) -> None:
        policy = MixedPrecisionPolicy(param_dtype=groups[0].dtype, reduce_dtype=torch.float32)
        self.groups = groups
        self.modules: list[Any] = []
        for mesh in dict.fromkeys(group.fsdp for group in groups):
            masters = _Masters([group for group in groups if group.fsdp == mesh])
            self.modules.append(fully_shard(masters, mesh=mesh, mp_policy=policy))
        self.is_fresh = False
        self._arrivals: list[Any] = []  # the gathers under way
        self._gathered_masters: list[list[nn.Parameter]] = []  # FSDP reduces the `.grad` of these

    def prefetch(self) -> None:
        """Start the gather, if one is needed."""
        if not self.is_fresh and not self._arrivals:
            self._arrivals = [module.unshard(async_op=True) for module in self.modules]

    def finish_gather(self) -> None:
        """Fill the working copies from the gather that is under way, if one is."""
        if not self._arrivals:
            return
        for arrival in self._arrivals:
            arrival.wait()
        self._gathered_masters = [group.refresh() for group in self.groups]
        for module in self.modules:
            module.reshard()
        self._arrivals = []
        self.is_fresh = True

    def reduce(self, last: bool) -> None:
        """Start the mean over ranks. Replicas, which are on other nodes, meet only once a step.

        The GPU first waits for the reduction before, of whichever bucket. After this call, it may
        overwrite the working copies' gradients.
        """
        for group, masters in zip(self.groups, self._gathered_masters, strict=True):
            for master, gradient in zip(masters, group.gradients, strict=True):
                master.grad_dtype = torch.float32
                master.grad = gradient
        for module in self.modules:
            module.set_requires_all_reduce(last, recurse=False)
            start_fsdp_reduction(module)
