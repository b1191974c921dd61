import shutil

import pytest

from tests.training.runs import train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The small run, never stopped, with checkpoints at steps 2, 4, 6 and 8. Do not change it."""
    run_dir = tmp_path_factory.mktemp("unbroken")
    train(run_dir, "checkpoint.keep=null")
    return run_dir


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def halfway(unbroken, run_dir):
    """The same run, as if it had stopped after step 4 with rows up to step 8."""
    ignore = shutil.ignore_patterns("step_000006", "step_000008")
    return shutil.copytree(unbroken, run_dir, ignore=ignore)
