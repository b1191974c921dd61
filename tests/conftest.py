import gc
import os

import pytest

# Workers share the cores, and a thread that spins while it waits for another would waste them.
# torch and numpy read this as they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

# Triton reads this when a kernel is defined, so it must precede every import of one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def _seeded():
    """Otherwise a test's random values would depend on which tests its worker ran before."""
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # or else every full collection walks all that the tests have imported


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report whatever is still alive at exit as a leak


def pytest_collection_modifyitems(items):
    # These have long files, which would otherwise leave one worker busy alone at the end.
    first = {"training": 0, "slurm": 1}
    items.sort(key=lambda item: first.get(item.path.parent.name, len(first)))
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
