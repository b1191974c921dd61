import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_with_poisoned_buffers():
    """Deterministic mode fills every new buffer with NaN, so an unwritten element shows."""
    torch.manual_seed(0)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)
