"""The learning rate as a pure function of the step."""

import math

from mamba2_megatron.config.training import OptimConfig


def learning_rate(step: int, steps: int, optim: OptimConfig) -> float:
    """A linear rise to the peak, then a cosine that reaches the floor at the last step.

    Steps count from 1.
    """
    warmup = optim.warmup_length(steps)
    if step <= warmup:
        return optim.lr * step / warmup
    floor = min(optim.min_lr, optim.lr)
    done = 1.0 if step >= steps else (step - warmup) / (steps - warmup)
    return floor + (optim.lr - floor) * (1 + math.cos(math.pi * done)) / 2
