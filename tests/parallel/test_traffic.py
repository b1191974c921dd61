"""What each kind of parallelism sends, counted at the process group."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mamba2_megatron.model.layers import attention
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.parallel.tensor import TensorParallel
from tests.parallel import traffic
from tests.parallel.jobs import HYBRID, Run, train, wake_the_state
from tests.parallel.traffic import Transfer, stuck_ranks, transfers


def kinds(launches):
    return [transfer.kind for transfer in transfers(launches)]


def traffic_of_each_block(run):
    step = run.build()
    step.weights.begin(1)
    found = []
    for block in step.model.layers:
        with traffic.record() as forward:
            update = block(SequenceContext(), torch.ones(2, 8, 32, requires_grad=True)).update
        with traffic.record() as backward:
            update.backward(torch.ones_like(update))
        found.append((kinds(forward), kinds(backward)))
    return found


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("layout", "each_way"),
    [("tp=2", ["allreduce"]), ("tp=2 sp=1", ["allgather", "reduce_scatter"])],
)
@pytest.mark.slow
def test_a_tensor_parallel_block_synchronises_once_each_way(ranks, groups, layout, each_way):
    run = Run(replace(HYBRID, n_groups=groups)).on(layout)
    assert ranks.run(2, traffic_of_each_block, run) == [[(each_way, each_way)] * 4] * 2


def test_logits_never_travel(ranks):
    run = Run(replace(HYBRID, pattern="M", vocab_size=4096)).on("tp=2")
    sent = transfers(ranks.run(2, train, run)[0]["launches"])
    residual_bytes = run.micro_batch * run.seq_len * run.model.d_model * 4
    assert max(transfer.nbytes for transfer in sent) < 1.5 * residual_bytes


def sum_beside_bf16(values):
    tp = TensorParallel(dist.group.WORLD)
    return tp.reduce_output_with(torch.ones(1, 3, 8, dtype=torch.bfloat16), values[tp.rank])


def test_a_shared_groups_squares_are_summed_in_fp32(ranks):
    values = torch.tensor([[[1.2345678, 3e-9, 70001.3]], [[7.654321, 1e-10, 0.01]]])
    for total, squares in ranks.run(2, sum_beside_bf16, values):
        assert (total == 2).all()
        torch.testing.assert_close(squares, values.sum(0), rtol=2e-7, atol=0)


def test_context_parallel_bytes_do_not_depend_on_the_length(ranks):
    def sent(seq_len):
        run = Run(replace(HYBRID, pattern="M"), seq_len=seq_len, micro_batch=8).on("cp=2")
        reports = ranks.run(2, train, run)
        return [[t.nbytes for t in transfers(report["launches"], "send")] for report in reports]

    halo, state = 8 * 3 * 80 * 4, 8 * 8 * 8 * 8 * 4  # (b, 3, x + B + C) and (b, H, P, N) in fp32
    assert sent(16) == sent(256) == [[halo, state], [state, halo]]


def attention_shapes(run):
    step = run.build()
    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        step.total_loss(*(t[:1] for t in run.batch(0)))
    q, k, _, context, *_ = attend.call_args.args
    return q.shape[2], k.shape[2], context.documents.lengths


@pytest.mark.parametrize(
    ("cp", "heads"), [(2, (2, 1)), pytest.param(4, (1, 1), marks=pytest.mark.slow)]
)
def test_attention_work_falls_with_cp_and_is_equal_across_ranks(ranks, cp, heads):
    assert ranks.run(cp, attention_shapes, Run().on(f"cp={cp}")) == [(*heads, [15, 17])] * cp


@torch.no_grad()
def last_residual(run, tokens, documents):
    step = run.build(seed=None)
    step.load(wake_the_state)
    step.weights.begin(0)
    context = SequenceContext.of(documents, step.device, step.cp)
    return step.model.run_layers(step.model.embed(tokens[:, step.cp.segment(64)]), context).summed()


@pytest.mark.parametrize("first", [13, 31])
def test_nothing_crosses_a_document_boundary_between_ranks(ranks, first):
    documents = (torch.arange(64) >= first).int()[None]
    tokens = Run(seq_len=64).batch(0)[0][:1, :-1]
    changed = torch.where(documents == 0, (tokens + 1) % HYBRID.vocab_size, tokens)
    before, after = (
        torch.cat(ranks.run(2, last_residual, Run().on("cp=2"), t, documents), dim=1)
        for t in (tokens, changed)
    )
    assert (before != after).any(-1)[0].tolist() == [True] * first + [False] * (64 - first)


LAYERS, WHOLE_STEP = 4, 2  # buckets: one a layer, then the small weights and the embedding


@pytest.mark.parametrize("micro_batch", [4, 1])
def test_kept_weights_are_gathered_and_reduced_once_a_step(ranks, micro_batch):
    seen = kinds(ranks.run(2, train, Run(micro_batch=micro_batch).on("dp=2"))[0]["launches"])
    assert seen.count("allgather") == seen.count("reduce_scatter") == 4  # M, *-, M and the small


@pytest.mark.slow
def test_a_pipeline_too_gathers_and_reduces_once_a_step(ranks):
    run = Run(micro_batch=1).on("dp=2 pp=2 interleave=2")
    for report in ranks.run(4, train, run):
        seen = kinds(report["launches"])
        assert seen.count("allgather") == seen.count("reduce_scatter") == LAYERS / 2 + 1


@pytest.mark.slow
def test_replicas_meet_once_a_step_even_when_shards_meet_each_micro_batch(ranks):
    run = Run(micro_batch=1).on("dp=4 shard_within=2 keep_gathered=0")
    sent = [(t.kind, t.group) for t in transfers(ranks.run(4, train, run)[0]["launches"])]
    assert sent.count(("reduce_scatter", (0, 1))) == 2 * LAYERS + WHOLE_STEP
    assert sent.count(("allreduce", (0, 2))) == LAYERS + WHOLE_STEP
    assert {group for kind, group in sent if kind == "allgather"} == {(0, 1)}


def gathers_before_each_layer(run):
    step, seen = run.build(), []
    for block in step.model.layers:
        block.register_forward_pre_hook(lambda *_: seen.append(kinds(launches).count("allgather")))
    with traffic.record() as launches:
        step.forward_backward(*run.share(0, step.mesh))
    weights = [block.mixer.in_proj.weight for block in step.model.layers]
    places = {(weight.data_ptr(), weight.grad.data_ptr()) for weight in weights}
    return [count - WHOLE_STEP for count in seen], len(places)


def test_gathers_run_one_layer_ahead_into_one_place_for_each_kind(ranks):
    run = Run(replace(HYBRID, pattern="MM-M"), micro_batch=4).on("dp=2 keep_gathered=0")
    assert ranks.run(2, gathers_before_each_layer, run) == [([2, 3, 4, 4], 2)] * 2


def test_the_replay_finds_a_deadlock_that_gloo_would_not():
    def both_ways(peer):
        return [Transfer(kind, (0, 1), peer, 4) for kind in ("send", "recv")]

    assert stuck_ranks([[both_ways(1)], [both_ways(0)]]) == []
    assert stuck_ranks([[[t] for t in both_ways(peer)] for peer in (1, 0)]) == [0, 1]
