"""Turning on torch's deterministic algorithms, and turning them off again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

_settings: Any = torch.utils.deterministic


def make_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    _settings.fill_uninitialized_memory = False


@contextmanager
def restoring_determinism() -> Iterator[None]:
    """It is a setting of the whole process, which may have other work to do afterwards."""
    enabled = torch.are_deterministic_algorithms_enabled()
    fills = _settings.fill_uninitialized_memory
    try:
        yield
    finally:
        if enabled != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(enabled)
        _settings.fill_uninitialized_memory = fills
