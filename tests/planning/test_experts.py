"""What the planner knows of a mixture of experts."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mamba2_megatron.config.load import load_config
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.traffic import bytes_sent
from mamba2_megatron.kernels.moe import top_k
from mamba2_megatron.model.layers import moe
from mamba2_megatron.planning.search import Search
from tests.planning.dry_gpu import batch, build
from tests.planning.jobs import workload
from tests.planning.test_memory import assert_peaks_match, assert_saved_bytes_match
from tools.echo_group import as_rank, free_links

pytestmark = pytest.mark.slow

MOE = "pattern=EEE experts=16 top_k=4 expert_width=256"


@pytest.mark.parametrize(
    "settings",
    ["", "shared_width=512 mlp=relu2 precision=fp8", "shared_width=512 latent_width=128 tp=2"],
)
def test_the_planned_memory_is_what_a_step_allocates(settings):
    assert_saved_bytes_match(f"{MOE} {settings}")
    assert_peaks_match(f"{MOE} {settings}")


def test_the_planned_traffic_is_what_a_rank_sends():
    work = workload(f"{MOE} d_model=128 expert_width=16 dp=8 ep=4 precision=fp32 seq_len=256")
    generator = torch.Generator().manual_seed(0)
    sent = Counter()

    def links(echo):
        ranks = len(echo.members)
        sent[{8: "shards", 4: "ep", 2: "expert_shards"}[ranks]] += echo.size * (1 - 1 / ranks)
        return free_links(echo)

    def at_random(keys, scores, k):  # an echo's gathered router has each of its rows many times
        return top_k(torch.rand(keys.shape, generator=generator), scores, k)

    with as_rank(0, work.gpus, links), mock.patch.object(moe, "top_k", at_random):
        step = build(work.config)
        step.load(lambda part: part.initial(0))
        step.forward_backward(*batch(work))
    assert bytes_sent(work, work.ranks[0]) == pytest.approx(dict(sent), rel=0.06)


def test_the_search_divides_the_experts_of_a_large_model():
    config = load_config(["model=nemotron_3_nano_30b", "data.seq_len=8192"]).for_device("cuda")
    config = replace(config, train=replace(config.train, global_batch=32))
    found = [estimate.work.layout for estimate in Search(config, 16, Cluster()).best_layouts()]
    data_parallel = [layout.ep for layout in found if layout.dp(16) == 16]
    assert len(data_parallel) > 1 and data_parallel[0] == 8  # the most that stays within a node
