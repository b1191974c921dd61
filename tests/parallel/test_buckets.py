"""FSDP's buckets: which layers they hold, when they travel, and that they change no gradient."""

import random
from dataclasses import replace
from itertools import chain

import pytest

from mamba2_megatron.parallel.bucket_sizes import cut_into_buckets
from tests.parallel import traffic
from tests.parallel.jobs import HYBRID, Run, assert_same_run, train

DEEP = replace(HYBRID, pattern="-M" + "-" * 12, tie_embeddings=False)
MILLION = 10**6


@pytest.mark.parametrize(
    ("size", "layers", "shards", "lengths"),
    [
        (4 * MILLION, 24, 64, [4, 4, 8, 8]),
        (120 * MILLION, 16, 512, [1, 1, 2, 4, 4, 4]),
        (120 * MILLION, 16, 4096, [1, 1, 2, 4, 4, 4]),
        (120 * MILLION, 3, 8, [1, 1, 1]),
    ],
)
def test_buckets_grow_from_the_first_layer_on_and_with_the_ranks(size, layers, shards, lengths):
    runs = cut_into_buckets(dict.fromkeys(range(layers), size), shards)
    assert list(map(len, runs)) == lengths


def test_every_layer_is_in_one_bucket_of_bounded_size():
    rng = random.Random(0)
    for _ in range(200):
        start = rng.randrange(50)
        sizes = {start + i: int(10 ** rng.uniform(3, 9)) for i in range(rng.randrange(60))}
        runs = cut_into_buckets(sizes, shards=rng.choice([1, 8, 512, 10_000]))
        assert list(chain(*runs)) == list(sizes)
        assert all(len(run) == 1 or sum(sizes[i] for i in run) <= 512 * MILLION for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "dp=2",
        "dp=2 keep_gathered=0",
        "dp=2 pp=2 interleave=2 recompute=full",
        "dp=4 shard_within=2 micro_batch=1",
        "dp=2 tp=2 sp=1",
    ],
)
def test_buckets_of_several_layers_give_the_gradients_of_one_process(ranks, layout):
    run = Run(DEEP, seq_len=8, steps=2).on(layout)
    reports = ranks.run(run.world_size, train, run)
    assert_same_run(DEEP, reports, train(run.on("dp=1 recompute=none")))
    assert not traffic.stuck_ranks([report["launches"] for report in reports])


def order_of_events(run):
    """G is a gather, R a reduction, and f and b a layer's forward and backward pass."""
    step = run.build()
    with traffic.record() as launches:
        marks = []

        def mark(letter):
            marks.append((len(traffic.transfers(launches)), letter))

        for block in step.model.layers:
            block.mixer.register_forward_hook(lambda *_: mark("f"))
            block.mixer.register_full_backward_pre_hook(lambda *_: mark("b"))
        step.forward_backward(*run.share(0, step.mesh))
    letters = {"allgather": "G", "reduce_scatter": "R"}
    events = [letters.get(transfer.kind, "") for transfer in traffic.transfers(launches)]
    for place, letter in reversed(marks):
        events.insert(place, letter)
    return "".join(events)


@pytest.mark.slow
def test_only_the_first_bucket_and_the_small_weights_have_no_layers_to_hide_behind(ranks):
    run = Run(replace(DEEP, pattern="-" * 6), seq_len=8).on("dp=2")  # two micro-batches
    # Five buckets: the small weights, the embedding with two layers, two more twice, and the head.
    first, second = "GGG ff G ff G ff bbbbbb", "ffffff R bb R bb R bb RR"
    assert ranks.run(2, order_of_events, run) == [(first + second).replace(" ", "")] * 2
