import pytest
import torch

from mamba2_megatron.kernels.launch import forget_plans


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Deterministic mode fills every new buffer with NaN, so an unwritten element shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(autouse=True)
def plans_of_its_own():
    """Some tests change how a launcher chooses its tiles."""
    forget_plans()
    yield
    forget_plans()
