"""Megatron's own training step on NCCL ranks that share one card, in bf16 on the Triton kernels."""

import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.interop.megatron import host
from tests.interop.megatron.cases import Case, assert_trains_exactly, exact, gradient_errors, logits
from tests.model.oracle import relative_error
from tests.ranks import Ranks

pytestmark = pytest.mark.gpu
needs_mamba_ssm = pytest.mark.skipif(
    not importlib.util.find_spec("mamba_ssm"), reason="the stock mixer needs mamba_ssm"
)
HAS_TRANSFORMER_ENGINE = importlib.util.find_spec("transformer_engine") is not None
needs_transformer_engine = pytest.mark.skipif(
    not HAS_TRANSFORMER_ENGINE, reason="needs Transformer Engine"
)

# The real head and state sizes. Without Transformer Engine, Megatron's attention can neither
# span context ranks nor take packed documents.
PURE = Case("MM", d_model=256, head_dim=64, d_state=128, length=144, steps=2, bf16=True)
CASES = {
    "hybrid": replace(PURE, pattern="M*-M"),
    "pure": PURE,
    "packed": replace(PURE, documents=(40, 64, 8)),
}


@pytest.fixture(scope="module")
def run():
    with Ranks("nccl", timeout=120, env=host.ENV) as ranks:
        yield lambda job, case, *args: ranks.run(case.ranks, host.in_megatron, job, case, *args)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("hybrid", "tp=2 sp=1 pp=2"),
        ("hybrid", "tp=2 dp=2 sharded=1"),
        ("pure", "cp=2 pp=2 sharded=1"),
        ("pure", "cp=4"),
        ("packed", "tp=2 sp=1 cp=2"),
        pytest.param("hybrid", "cp=2", marks=needs_transformer_engine),
    ],
)
def test_a_layout_trains_as_the_oracle_does(run, model, layout):
    case = CASES[model].on(layout)
    reports = run(host.train, case)
    print("largest gradient error", max(gradient_errors(case, reports).values()))
    assert_trains_exactly(case, reports)


@needs_mamba_ssm
@pytest.mark.parametrize("model", ["pure", "packed"])
def test_gradients_are_as_accurate_as_the_stock_mixers(run, model):
    case = CASES[model]
    reports = [run(host.train, replace(case, stock=stock)) for stock in (False, True)]
    ours, stock = (gradient_errors(case, report) for report in reports)
    print("largest gradient error: ours", max(ours.values()), "stock", max(stock.values()))
    for report in reports:
        assert_trains_exactly(case, report)
    assert not [name for name in ours if ours[name] > max(2 * stock[name], 0.02)]


@needs_mamba_ssm
@needs_transformer_engine
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_fp8_is_as_accurate_as_with_the_stock_mixer(run, recipe):
    in_bf16 = replace(PURE, pattern="M*-", heads=16)  # so that 16 divides the projection's width
    case = replace(in_bf16, fp8=recipe)
    reports = [run(host.train, each) for each in (case, replace(case, stock=True), in_bf16)]
    ours, stock, bf16 = (sum(gradient_errors(case, report).values()) for report in reports)
    print("sum of the gradients' errors: ours", ours, "stock", stock, "in bf16", bf16)
    assert 2 * bf16 < ours < 1.25 * stock
    assert reports[0][0]["losses"] == pytest.approx(exact(case)["losses"], abs=0.1)


@needs_transformer_engine
@pytest.mark.parametrize("plain_first", [False, True])
def test_a_checkpoint_moves_between_plain_layers_and_transformer_engine(run, tmp_path, plain_first):
    case = replace(CASES["hybrid"], steps=3, sharded=True)
    run(host.save_after_one_step, replace(case, plain=plain_first), tmp_path)
    # The library's norm and attention ask for an `_extra_state`, which holds only FP8's scales.
    strictness = "log_unexpected" if plain_first else "assume_ok_unexpected"
    (losses,) = run(host.resume, replace(case, plain=not plain_first), tmp_path, True, strictness)
    assert losses == pytest.approx(exact(case)["losses"][1:], abs=0.02)


@needs_mamba_ssm
def test_logits_are_as_accurate_as_the_stock_mixers(run):
    weights = {name: t.double() for name, t in PURE.weights().items()}
    expected = logits(PURE, weights, PURE.tokens(0)[:, :-1])
    jobs = [(host.score, PURE), (host.generate, PURE, [140, 1, 1, 2])]
    *ours, stock = (run(*job)[0] for job in [*jobs, (host.score, replace(PURE, stock=True))])
    errors = [relative_error(found, expected) for found in (*ours, stock)]
    print("logits' error: ours, ours in pieces, stock", errors)
    assert max(errors) < min(1.5 * errors[-1], 0.03)


@needs_mamba_ssm
def test_the_stock_mixers_checkpoint_resumes_with_its_optimizer_state(run, tmp_path):
    case = replace(PURE, steps=3, sharded=True)
    run(host.save_after_one_step, replace(case, stock=True), tmp_path)
    (ours,), (stock,) = (run(host.resume, replace(case, stock=s), tmp_path, True) for s in (0, 1))
    assert ours == pytest.approx(stock, abs=0.01)
    assert ours[0] == pytest.approx(exact(PURE)["losses"][1], abs=0.02)


@needs_mamba_ssm
def test_a_seed_gives_the_stock_mixers_initial_weights(run):
    case = replace(PURE, bf16=False)
    (ours,), (stock,) = (run(host.describe, replace(case, stock=s)) for s in (False, True))
    for name, expected in stock.items():
        torch.testing.assert_close(ours[name]["values"], expected["values"], msg=name)


MEGATRON_LM = """
--spec mamba2_megatron.interop.megatron stack_spec
--hybrid-layer-pattern M*-M --hidden-size 256 --num-attention-heads 4 --mamba-num-groups 2
--normalization RMSNorm --disable-bias-linear --position-embedding-type none --bf16
--seq-length 144 --max-position-embeddings 144 --micro-batch-size 2 --global-batch-size 2
--tokenizer-type NullTokenizer --vocab-size 64 --num-workers 0 --use-distributed-optimizer
--train-iters 30 --lr 1e-3 --log-interval 1 --eval-iters 0 --eval-interval 100
--no-persist-layer-norm --no-gradient-accumulation-fusion --no-one-logger
"""
if not HAS_TRANSFORMER_ENGINE:
    MEGATRON_LM += "--transformer-impl local --no-masked-softmax-fusion --no-rope-fusion"


def test_megatron_lm_trains_with_our_spec_on_its_command_line():
    if not importlib.util.find_spec("megatron.training"):
        pytest.skip("this release of megatron-core does not ship the training loop")
    launch = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, "-m", "tests.interop.megatron.pretrain", *MEGATRON_LM.split()]
    env = os.environ | host.ENV | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    losses = [float(loss) for loss in re.findall(r"lm loss: (\S+)", done.stdout + done.stderr)]
    print("losses", losses)
    assert len(losses) == 30 and losses[0] > 4 and losses[-1] < 1
