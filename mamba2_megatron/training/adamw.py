"""One fused AdamW update, by the library that `optim.backend` names.

The moments and the count of updates belong to the caller, so a checkpoint suits every backend.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.training.libraries import import_fused_adam

MOMENTS = "exp_avg", "exp_avg_sq"


class Slot(NamedTuple):
    """Plain, contiguous fp32 tensors on one device."""

    weight: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    updates: Tensor  # () so far, and the same in every slot


@torch.no_grad()
def update(
    slots: list[Slot],
    config: OptimConfig,
    *,
    lr: float,
    weight_decay: float,
    divisor: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """Divide the gradients by `divisor`, and update in place. Nothing changes if `skip` is 1."""
    # Transformer Engine refuses an empty tensor. Apex, if one comes last, drops a whole launch.
    slots = [slot for slot in slots if slot.weight.numel()]
    if not slots:
        return
    weights, gradients, exp_avgs, exp_avg_sqs, updates = map(list, zip(*slots, strict=True))
    (beta1, beta2), eps = config.betas, config.eps

    if config.backend == "torch":
        # This kernel divides and skips by itself, which costs no pass and no wait for the device.
        adamw(
            weights,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            max_exp_avg_sqs=[],
            state_steps=updates,
            fused=True,
            grad_scale=divisor,
            found_inf=skip,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=eps,
            maximize=False,
        )
    elif not skip:
        if divisor is not None:
            torch._foreach_div_(gradients, divisor)
        aliases = [weight.detach() for weight in weights]
        fused_adam = import_fused_adam(config.backend)
        adam = fused_adam(aliases, lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)
        adam.param_groups[0]["step"] = int(updates[0])
        for alias, slot in zip(aliases, slots, strict=True):
            alias.grad = slot.gradient
            adam.state[alias] = {"exp_avg": slot.exp_avg, "exp_avg_sq": slot.exp_avg_sq}
        adam.step()
        torch._foreach_add_(updates, 1)
