"""The optimizer that DeepSpeed calls on this rank's flat fp32 partitions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from mamba2_megatron.optim.groups import OptimizerGroup
from mamba2_megatron.optim.kind import Slot


class PartitionOptimizer(torch.optim.Optimizer):
    """The default engine's update. DeepSpeed has clipped the gradients already.

    DeepSpeed calls `step` for one partition at a time, so the engine counts the updates. A
    library's own optimizer would count each call.
    """

    def __init__(self, groups: Mapping[nn.Parameter, OptimizerGroup]) -> None:
        members: dict[OptimizerGroup, list[nn.Parameter]] = {}
        for parameter, group in groups.items():
            members.setdefault(group, []).append(parameter)
        in_order = sorted(members, key=lambda group: not group.decays)
        # DeepSpeed reads both defaults, to report them.
        defaults = {"lr": 0.0, "betas": (0.0, 0.0)}
        super().__init__([{"params": members[g], "group": g} for g in in_order], defaults)
        self.lr = 0.0
        self.should_skip: Callable[[], bool] = lambda: False
        self.updates = 0

    def allocate_state(self, zero: Any) -> None:
        """Once DeepSpeed's optimizer has made the partitions, so that a checkpoint can fill it."""
        flats = [(flat, group) for group in self.param_groups for flat in group["params"]]
        if hasattr(zero, "sub_group_to_group_id"):  # ZeRO 3 lends us each only for its update
            flats = [
                (flat, self.param_groups[zero.sub_group_to_group_id[index]])
                for index, flat in enumerate(zero.fp32_partitioned_groups_flat)
            ]
        for flat, group in flats:
            self.state[flat] = group["group"].kind.new_state(flat)

    def step(self) -> None:  # type: ignore[override]
        for param_group in [] if self.should_skip() else self.param_groups:
            group = param_group["group"]
            for flat in param_group["params"]:
                if flat.numel():
                    slot = Slot(flat, flat.grad, self.state[flat], flat.new_full((), self.updates))
                    group.kind.step([slot], self.lr, group.weight_decay)
