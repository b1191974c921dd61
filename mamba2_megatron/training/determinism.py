"""When a run uses torch's deterministic algorithms, which attention on a GPU needs to repeat."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from mamba2_megatron.config.schema import Config
from mamba2_megatron.model.size import flops_per_token

logger = logging.getLogger(__name__)

# By default, a run pays up to this share of its step to repeat bit for bit.
AFFORDABLE = 0.02
# Fitted on an H100: the share of a step that is added, over those kernels' share of its FLOPs.
SLOWDOWN = 2.0


def cost_of_determinism(config: Config) -> float:
    """As a share of the step on a GPU. It is 0 for a model that repeats in any case."""
    model, seq_len = config.model, config.data.seq_len
    multiply_adds = sum(
        model.pattern.count(letter) * kind.nondeterministic_multiply_adds(seq_len)
        for letter, kind in model.kinds.items()
    )
    return SLOWDOWN * 6 * multiply_adds / flops_per_token(model, seq_len)


def wants_determinism(config: Config, device_type: str) -> bool:
    if config.train.deterministic is not None:
        return config.train.deterministic
    cost = cost_of_determinism(config) if device_type == "cuda" else 0
    if cost >= AFFORDABLE:
        logger.info(
            "These steps will not repeat bit for bit. train.deterministic=true makes them, and "
            "would add about %.0f%% to their time.",
            100 * cost,
        )
    return 0 < cost < AFFORDABLE


@contextmanager
def deterministic_algorithms(enabled: bool = True) -> Iterator[None]:
    """It is a setting of the whole process, which may have other work to do afterwards."""
    settings: Any = torch.utils.deterministic
    was_enabled = torch.are_deterministic_algorithms_enabled()
    did_fill = settings.fill_uninitialized_memory
    if enabled:
        torch.use_deterministic_algorithms(True)
        settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        if enabled:
            torch.use_deterministic_algorithms(was_enabled)
            settings.fill_uninitialized_memory = did_fill
