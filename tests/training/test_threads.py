import os

import pytest
import torch

from mamba2_megatron.runtime.threads import using_share_of_cores


@pytest.mark.parametrize(
    ("before", "env", "expected"),
    [
        (1, {"LOCAL_WORLD_SIZE": 4}, 3),
        (1, {"LOCAL_WORLD_SIZE": 16}, 1),
        (1, {"SLURM_CPUS_PER_TASK": 8}, 8),
        (1, {"SLURM_CPUS_PER_TASK": 8, "LOCAL_WORLD_SIZE": 2}, 4),
        (2, {"LOCAL_WORLD_SIZE": 2}, 2),
        (1, {}, 1),
    ],
)
def test_a_launchers_one_thread_becomes_the_ranks_share(
    monkeypatch, request, before, env, expected
):
    original = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original))
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in env.items()})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    torch.set_num_threads(before)
    with using_share_of_cores():
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == before
