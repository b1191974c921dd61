from functools import partial

import pytest
import torch

from mamba2_megatron import versions
from tests.training.runs import train


@pytest.mark.parametrize(
    ("installed", "device", "warns"),
    [
        ("2.11.0+cu128", "cuda", False),
        ("2.11.7", "cuda", False),
        ("2.12.0a0+1a2b3c4.nv26.03", "cuda", True),
        ("2.13.0+cu130", "cuda", True),
        ("2.11.0", "cpu", False),
        ("2.13.1+cpu", "cpu", False),
        ("2.14.0.dev20260801+cpu", "cpu", True),
        ("2.100.0", "cpu", True),
        ("3.0.0", "cpu", True),
    ],
)
def test_only_a_torch_newer_than_any_tested_is_warned_of(monkeypatch, installed, device, warns):
    warnings = []
    monkeypatch.setattr(versions.logger, "warning", lambda *words: warnings.append(words))
    versions.warn_of_untested_torch(installed, device)
    assert len(warnings) == warns


def pretend_torch_is(version):
    torch.__version__ = type(torch.__version__)(version)


@pytest.mark.slow
def test_a_job_says_so_once_and_points_to_the_check(tmp_path):
    newer = dict.fromkeys(range(2), partial(pretend_torch_is, "2.99.0"))
    output = train(tmp_path, "train.steps=1", ranks=2, faults=newer)
    assert output.count("torch 2.99.0 is newer") == output.count("`m2m check`") == 1
