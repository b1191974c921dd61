"""Refusing layouts, and cutting a pipeline. No ranks are needed."""

import random
import re
from dataclasses import replace
from itertools import combinations, pairwise

import pytest
import yaml

from mamba2_megatron.config.parallel import Job, ParallelConfig, check_layout
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import layer_flops
from mamba2_megatron.parallel.pipeline import balance
from tests.parallel.jobs import HYBRID

JOB = {"world_size": 8, "seq_len": 32, "global_batch": 16, "micro_batch": 2}


@pytest.mark.parametrize(
    ("layout", "model", "job", "reason"),
    [
        ({"tp": 3}, {}, {}, "does not divide the 8 rank"),
        ({"tp": 2}, {}, {"world_size": 1}, "does not divide the 1 rank"),
        ({"tp": 4}, {"n_groups": 2}, {}, r"tp=4 does not divide the 2 groups \(model.n_groups"),
        ({"tp": 4}, {}, {}, "2 key heads"),
        ({"tp": 8}, {"attn_kv_heads": 1}, {}, "4 query heads"),
        ({"tp": 2}, {"head_dim": 64}, {}, "1 Mamba-2 heads"),
        ({"tp": 2}, {"mlp_width": 33}, {}, "33 MLP channels"),
        ({"tp": 2}, {"vocab_size": 257}, {}, "257 tokens"),
        ({"cp": 4}, {}, {"seq_len": 30}, "data.seq_len=30"),
        ({"cp": 8}, {}, {"seq_len": 16}, "under a convolution"),
        ({"tp": 2, "sp": True}, {}, {"seq_len": 31}, "parallel.sp needs"),
        ({}, {}, {"global_batch": 8}, "train.global_batch=8"),
        ({"pp": 8}, {}, {}, "8 stages, but the model has 4"),
        ({"pp": 4}, {}, {"global_batch": 8}, "at least 4 micro-batches"),
        ({"pp": 2, "interleave": 2}, {}, {"global_batch": 24}, "a multiple of 2 micro-batches"),
        ({"interleave": 2}, {}, {}, "needs parallel.pp"),
        ({"shard_within": 3}, {}, {}, "parallel.shard_within=3"),
        ({"tp": 2, "shard_within": 1}, {}, {}, "parallel.shard_within=1"),
    ],
    ids=str,
)
def test_a_refusal_gives_the_reason_and_layouts_that_work(layout, model, job, reason):
    model, job = replace(HYBRID, **model), JOB | job
    with pytest.raises(UserError, match=reason) as refusal:
        check_layout(Job(model, **job), ParallelConfig(**layout))
    offers = str(refusal.value).splitlines()[1:]
    assert offers
    for offer in offers:
        overrides = {k: yaml.safe_load(v) for k, v in re.findall(r"parallel\.(\w+)=(\w+)", offer)}
        check_layout(Job(model, **job), ParallelConfig(**layout | overrides))


def test_the_nearest_layout_comes_first():
    with pytest.raises(UserError, match=r"work:\n  parallel.tp=2 parallel.cp=2 parallel.pp=1\n"):
        check_layout(Job(HYBRID, **JOB), ParallelConfig(tp=4, cp=2))


def test_a_size_below_one_is_refused():
    with pytest.raises(UserError, match=r"parallel\.cp is 0"):
        check_layout(Job(HYBRID, **JOB), ParallelConfig(cp=0))


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_has_a_cheaper_dearest_stage(seed):
    rng = random.Random(seed)
    costs = [rng.choice([1, 3, 10]) for _ in range(rng.randint(1, 10))]
    stages = rng.randint(1, len(costs))
    runs = balance(costs, stages)
    assert len(runs) == stages and all(runs)
    assert [index for run in runs for index in run] == list(range(len(costs)))
    assert max(sum(costs[index] for index in run) for run in runs) == min(
        max(sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)]))
        for cuts in combinations(range(1, len(costs)), stages - 1)
    )


def test_long_attention_gets_a_stage_nearly_to_itself():
    costs = layer_flops(replace(HYBRID, pattern="*MMMMM"), seq_len=1024)
    assert balance(costs, 2) == [range(1), range(1, 7)]


def test_an_engine_that_does_not_exist_is_refused():
    with pytest.raises(UserError, match=r"parallel\.engine=horovod is not supported"):
        check_layout(Job(HYBRID, **JOB), ParallelConfig(engine="horovod"))
