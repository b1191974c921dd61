"""The optimizer that DeepSpeed calls on this rank's flat fp32 partitions."""

from typing import Any

import torch
from torch import Tensor

from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.training.adamw import MOMENTS, Slot, update


class PartitionAdamW(torch.optim.Optimizer):
    """The default engine's update. DeepSpeed has clipped the gradients already.

    DeepSpeed calls `step` for one partition at a time, so the engine counts the updates. A
    library's own optimizer would count each call, and get Adam's bias correction wrong.
    """

    def __init__(self, groups: list[dict[str, Any]], config: OptimConfig) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": config.betas})
        self.state = _Moments()  # type: ignore[assignment]
        self.config, self.lr, self.skip, self.updates = config, 0.0, False, 0

    def step(self) -> None:  # type: ignore[override]
        for group in [] if self.skip else self.param_groups:
            for flat in group["params"]:
                updates = flat.new_full((), self.updates)
                slot = Slot(flat, flat.grad, **self.state[flat], updates=updates)
                update([slot], self.config, lr=self.lr, weight_decay=group["weight_decay"])


class _Moments(dict[Tensor, dict[str, Tensor]]):
    """Made on first sight of a partition, so that a checkpoint can fill them before any step."""

    def __missing__(self, flat: Tensor) -> dict[str, Tensor]:
        self[flat] = {moment: torch.zeros_like(flat) for moment in MOMENTS}
        return self[flat]
