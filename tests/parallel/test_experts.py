"""A mixture of experts is the one-process run on every layout, expert parallelism among them."""

from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.parallel import expert
from mamba2_megatron.parallel.param_group import local
from tests.parallel import traffic
from tests.parallel.jobs import HYBRID, Run, assert_as_accurate, assert_same_run, boxes, join, train
from tests.ranks import Ranks
from tests.training.cpu_graphs import CpuGraphs

# The balance loss is large, so that a wrong gradient of it would show.
MOE = MoeConfig(experts=8, top_k=3, expert_width=16, shared_width=32, aux_loss_coeff=0.5)
MODELS = {
    "shared": replace(HYBRID, pattern="EM*E", moe=MOE),
    "latent": replace(HYBRID, pattern="EME", mlp="relu2", moe=replace(MOE, latent_width=16)),
    "bare": replace(HYBRID, pattern="EE", moe=replace(MOE, shared_width=0, router="softmax")),
}
CASES = [
    ("shared", "dp=2 ep=2"),
    ("shared", "dp=4 ep=2"),
    ("shared", "dp=2 ep=2 tp=2"),
    ("shared", "cp=2 ep=2"),
    ("shared", "dp=2 ep=2 pp=2 interleave=2"),
    ("shared", "dp=2 ep=2 keep_gathered=0 recompute=full"),
    ("shared", "tp=2 sp=1 cp=2 pp=2 ep=2"),
    ("shared", "dp=2 tp=2 sp=1 tp_chunks=3"),
    ("latent", "dp=2 ep=2 tp=2 sp=1 recompute=full"),
    ("latent", "dp=4 ep=2 shard_within=2 recompute=selective"),
    ("bare", "cp=2 ep=2 recompute=full"),
    ("bare", "dp=4 ep=4 micro_batch=1"),
    ("bare", "dp=6 ep=2 global_batch=12 keep_gathered=0"),  # one shard in three has no expert
]


@cache
def one_process(model, global_batch):
    return train(Run(MODELS[model], steps=2, global_batch=global_batch, micro_batch=global_batch))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_layout_is_the_one_process_run(ranks, model, layout):
    run = Run(MODELS[model], steps=2).on(layout)
    reports = ranks.run(run.world_size, train, run)
    assert_same_run(run.model, reports, one_process(model, run.global_batch))
    assert not traffic.stuck_ranks([report["launches"] for report in reports])


def eager_and_replayed(run):
    if run.device == "cpu":
        return train(run), train(run, graph_backend=CpuGraphs())
    torch.use_deterministic_algorithms(True)
    reports = [train(run, cuda_graphs=on) for on in (False, True)]
    torch.use_deterministic_algorithms(False)
    return reports


def assert_replayed_alike(results):
    for eager, replayed in results:
        assert replayed["replayed"] and not eager["replayed"]
        for key in "loss", "norm", "gradients", "weights":
            torch.testing.assert_close(replayed[key], eager[key], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=1", "cp=2 ep=2 recompute=full", "dp=2 ep=2 pp=2"])
def test_graphs_replay_though_the_routing_changes(ranks, layout):
    run = Run(MODELS["latent"], steps=3, global_batch=4, micro_batch=1).on(layout)
    assert_replayed_alike(ranks.run(run.world_size, eager_and_replayed, run))


def step_with_all_tokens_on_the_first_experts(run):
    """Also the rows of each pass of the experts, and the tokens that went to each rank."""
    step = run.build(seed=None)
    favoured = torch.tensor([9.0, 9, 0, 0, 0, 0, 0, 0])
    step.load(lambda part: favoured if part.name.endswith("expert_bias") else part.initial(0))
    with (
        mock.patch.object(expert, "ExpertsPass", wraps=expert.ExpertsPass) as passes,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
    ):
        step.forward_backward(*run.share(0, step.mesh))
    rows = [len(call.args[2].choice_of_row) for call in passes.call_args_list]
    sent = [call.args[3] for call in exchanges.call_args_list[1:2]]
    return boxes({name: p.grad for name, p in step.parameters.items()}), rows, sent


@pytest.mark.slow
def test_a_rank_that_gets_every_token_gets_it_once_and_works_in_turns(ranks):
    model = replace(MODELS["latent"], pattern="E", moe=replace(MOE, top_k=2))
    run = Run(model).on("dp=4 ep=4")
    gradients, rows, sent = zip(
        *ranks.run(4, step_with_all_tokens_on_the_first_experts, run), strict=True
    )
    expected, *_ = step_with_all_tokens_on_the_first_experts(run.on("dp=1"))
    torch.testing.assert_close(join(model, gradients), join(model, [expected]))
    tokens = run.micro_batch * run.seq_len
    assert all(sizes == [[tokens, 0, 0, 0]] for sizes in sent)
    assert rows[0] == [expert.MOST_LOAD * 2 * tokens] * 2


def train_on_triton(run):
    with mock.patch("mamba2_megatron.kernels.moe.passes.use_triton"):
        return train(run)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_triton_kernels_fit_expert_parallelism(ranks):
    run = Run(replace(MODELS["bare"], pattern="E"), global_batch=4, seq_len=16)
    assert_same_run(run.model, ranks.run(2, train_on_triton, run.on("dp=2 ep=2")), train(run))


def drawn_and_validated(run):
    step = run.build(seed=None)
    for parameter in step.parameters.values():
        local(parameter).detach().fill_(torch.nan)
    step.weights.draw(7)
    rows = torch.arange(3).tensor_split(run.dp)[step.mesh.dp_rank]
    loss = step.total_loss(*(t[rows] for t in run.batch(0))).item()
    return boxes(step.parameters), loss, len(step.model.layers[0].mixer.experts.in_proj)


@pytest.mark.slow
def test_a_rank_holds_its_own_experts_as_one_process_draws_them(ranks):
    run = Run(MODELS["bare"])
    pieces, losses, held = zip(*ranks.run(4, drawn_and_validated, run.on("dp=4 ep=2")), strict=True)
    whole, loss, _ = drawn_and_validated(run)
    torch.testing.assert_close(join(run.model, pieces), join(run.model, [whole]), rtol=0, atol=0)
    assert losses == pytest.approx([loss] * 4) and set(held) == {4}


@pytest.mark.slow
def test_fp8_leaves_the_routed_experts_in_bf16(ranks):
    run = Run(MODELS["latent"], precision="fp8")
    exact = train(replace(run, precision="fp32"))
    assert_as_accurate(run.model, ranks.run(2, train, run.on("dp=2 ep=2")), train(run), exact)


@pytest.mark.parametrize(
    ("model", "layout", "reason"),
    [
        (HYBRID, {"ep": 2}, "model.pattern has none"),
        (MODELS["bare"], {"ep": 3}, "does not divide the 8 experts"),
        (MODELS["bare"], {"ep": 4, "tp": 2}, "the 2 data- and context-parallel"),
        (MODELS["bare"], {"ep": 4, "shard_within": 2}, "within parallel.shard_within=2"),
        (MODELS["bare"], {"engine": "deepspeed"}, "mixture-of-experts layers cannot run at"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_by_name(model, layout, reason):
    assert reason in Job(model, 4, 32, 8, 1).unsupported_reason(ParallelConfig(**layout))


@pytest.mark.parametrize(
    ("ranks", "layout", "within"),
    [
        (16, {"tp": 2}, None),
        (64, {"tp": 2, "ep": 4}, 16),
        (24, {}, 8),
        (20, {}, 10),
        (11, {}, None),
    ],
)
def test_by_default_no_more_ranks_shard_the_experts_than_need_to(ranks, layout, within):
    assert ParallelConfig(**layout).for_experts(8, ranks).shard_within == within
    assert ParallelConfig(**layout).for_experts(0, ranks).shard_within is None


def on_gpu(model, layout):
    """With the real head and state sizes, which the kernels' own tests compile too."""
    small = MODELS[model]
    widths = {name: 4 * n for name, n in vars(small.moe).items() if n and name.endswith("width")}
    moe = replace(small.moe, **widths)
    config = ModelConfig(small.pattern, d_model=128, attn_heads=4, mlp=small.mlp, moe=moe)
    return Run(config, seq_len=128, precision="bf16", device="cuda").on(layout)


@pytest.fixture(scope="module")
def nccl():
    with Ranks("nccl", env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}) as started:
        yield started


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "layout"), CASES)
def test_on_nccl_a_layout_is_as_accurate_as_one_process_and_replays(nccl, model, layout):
    run = replace(on_gpu(model, layout), steps=3)
    results = nccl.run(run.world_size, eager_and_replayed, run)
    assert_replayed_alike(results)
    (alone,) = nccl.run(1, train, run.on("dp=1"))
    exact = train(run.on("dp=1 device=cpu precision=fp32"))
    assert_as_accurate(run.model, [eager for eager, _ in results], alone, exact)
