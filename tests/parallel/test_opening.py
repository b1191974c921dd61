"""Opening a step ahead changes no bit, whatever comes between it and the step."""

from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch

from mamba2_megatron.checkpoint.shards import ShardedTensors, write_shard
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.linear import ParallelLinear
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_group import local
from mamba2_megatron.training.engine import TorchEngine
from tests.parallel.jobs import HYBRID, Run

FP8_RUN = Run(replace(HYBRID, pattern="-M--", mlp_width=64), precision="fp8", micro_batch=4)


def losses(run, ahead, **options):
    step, seen = run.build(**options), []
    masters = [local(p).detach() for p in step.parameters.values()]
    for index, between in enumerate(["nothing", "validation", "restoring", "loading", "nothing"]):
        batch = run.share(index, step.mesh)
        seen += [step.forward_backward(*batch).item(), step.gradient_norm().item()]
        for master, parameter in zip(masters, step.parameters.values(), strict=True):
            master -= 0.05 * local(parameter.grad)
        if ahead:
            step.weights.open_ahead()
        if between == "validation":
            seen.append(step.total_loss(*batch).item())
        elif between == "restoring":
            torch._foreach_mul_(masters, 0.9)
            step.weights.discard_opening()
        elif between == "loading":
            step.load(lambda part: part.initial(1))
    return seen


def with_and_without(run):
    return losses(run, ahead=True), losses(run, ahead=False)


@pytest.mark.slow
def test_on_one_rank():
    ahead, plain = with_and_without(Run(global_batch=4, precision="bf16", seq_len=8))
    assert ahead == plain


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2", "dp=2 keep_gathered=0", "pp=2 dp=2 keep_gathered=0"])
def test_under_fsdp(ranks, layout):
    run = Run(seq_len=8).on(layout)
    for ahead, plain in ranks.run(run.world_size, with_and_without, run):
        assert ahead == plain


def with_bf16_ends(run):
    return losses(run, ahead=True, first_last_layers_bf16=1)


def test_only_the_inner_layers_are_in_fp8():
    blocks = FP8_RUN.build(first_last_layers_bf16=1).model.blocks
    linears = [[m for m in block.modules() if isinstance(m, ParallelLinear)] for block in blocks]
    in_fp8 = [{linear.compute.fp8 for linear in some} for some in linears]
    assert in_fp8 == [{False}, {True}, {True}, {False}]


@pytest.mark.slow
def test_bf16_and_fp8_layers_can_take_turns_in_the_same_memory(ranks):
    kept, shared = (FP8_RUN.on(f"dp=2 keep_gathered={keep}") for keep in (1, 0))
    [found, _] = ranks.run(2, with_bf16_ends, shared)
    assert found == ranks.run(2, with_bf16_ends, kept)[0]
    assert found != ranks.run(2, losses, kept, True)[0]


def test_a_rollback_undoes_the_opening(tmp_path):
    config = load_config(["data.seq_len=8", "train.global_batch=2"]).for_ranks(1)
    engine = TorchEngine(config, Mesh(config.parallel), torch.device("cpu"))
    engine.load(lambda part: part.initial(0))
    path = tmp_path / "state.safetensors"
    write_shard(path, dict(chain(*engine.tensors().values())))
    stored, batch = ShardedTensors([path]), Batch(torch.arange(18).view(2, 9), None)
    first = engine.step(batch, lr=0.1)
    engine.restore(SimpleNamespace(weights=stored, moments=stored), updates=0)
    assert engine.step(batch, lr=0.1) == first != engine.step(batch, lr=0.1)
