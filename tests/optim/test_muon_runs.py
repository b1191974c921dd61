"""Muon and the z-loss through the real trainer."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.model.language_model import LanguageModel
from tests.optim.test_plugin import after_step_4
from tests.training import faults
from tests.training.runs import SMALL, assert_same_run, column, rows, tensors, train

pytestmark = pytest.mark.slow

DECAYED = "optim.weight_decay=1", "optim.weight_decay_roles=[linear,embedding]"
RECIPE = "optim=muon", "train.z_loss=0.01", *DECAYED
LAYOUT = "parallel.tp=2", "parallel.sp=true", "parallel.tp_chunks=3"


@pytest.fixture(scope="module")
def muon_run(tmp_path_factory):
    """On tp 2 x dp 2. Step 3 has a gradient that is not finite, on one rank."""
    run_dir = tmp_path_factory.mktemp("muon")
    fault = {0: partial(faults.poison_gradient, {3})}
    train(run_dir, *RECIPE, *LAYOUT, "checkpoint.keep=null", ranks=4, faults=fault)
    return run_dir


def test_muon_with_a_z_loss_on_four_ranks_is_a_textbook_loop(muon_run):
    config = load_config(SMALL)
    data = TrainingData(config.data, seed=0, vocab_size=config.model.vocab_size)
    model = LanguageModel(config.model)
    weights = model.stored_views()
    matrices = [name for name in weights if "_proj" in name and not name.endswith(".dt")]
    muon = torch.optim.Muon(
        [weights[name] for name in matrices], weight_decay=1, adjust_lr_fn="match_rms_adamw"
    )
    groups = [
        {"params": [weight], "weight_decay": float("_proj" in name or "embedding" in name)}
        for name, weight in weights.items()
        if name not in matrices
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    assert column(muon_run, "skipped") == [step == 3 for step in range(1, 9)]
    for index, row in enumerate(rows(muon_run)):
        tokens = data.read(range(4 * index, 4 * index + 4)).tokens
        logits = model(tokens[:, :-1]).flatten(0, 1)
        loss = cross_entropy(logits, tokens[:, 1:].flatten())
        z_loss = 0.01 * logits.logsumexp(1).square().mean()
        assert (row["loss"], row["z_loss"]) == pytest.approx((loss.item(), z_loss.item()), rel=1e-3)
        if row["skipped"]:
            continue
        model.zero_grad()
        (loss + z_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for name, parameter in model.named_parameters():
            parts = [weights[part.name] for part in model.param_specs if part.parameter == name]
            for part, gradient in zip(parts, parameter.grad.split([*map(len, parts)]), strict=True):
                part.grad = gradient
        for optimizer in muon, adamw:
            for group in optimizer.param_groups:
                group["lr"] = row["lr"]
            optimizer.step()

    saved = tensors(muon_run)
    for part in model.param_specs:
        expected = weights[part.name]
        assert (saved[part.name] - expected).norm() < 0.1 * (expected - part.initial(0)).norm()
    for name in matrices:
        momentum = muon.state[weights[name]]["momentum_buffer"]
        assert (saved[f"{name}/momentum"] - momentum).norm() < 0.03 * momentum.norm()
        assert f"{name}/exp_avg" not in saved


def test_muon_resumes_with_the_same_bits(muon_run, tmp_path):
    run_dir = after_step_4(muon_run, tmp_path / "run")
    assert "Resuming" in train(run_dir, *RECIPE, *LAYOUT, ranks=4)
    assert_same_run(run_dir, muon_run)


def test_muon_goes_on_on_another_layout(muon_run, tmp_path):
    run_dir = after_step_4(muon_run, tmp_path / "run")
    train(run_dir, *RECIPE, "parallel.pp=2", ranks=2)
    for key in "loss", "z_loss":
        assert column(run_dir, key) == pytest.approx(column(muon_run, key), rel=1e-3)
    found = tensors(run_dir)
    for name, expected in tensors(muon_run).items():
        if name.endswith("/momentum"):
            assert (found[name] - expected).norm() < 0.02 * expected.norm(), name


def test_deepspeed_takes_the_z_loss_and_the_roles_that_decay(tmp_path):
    settings = "train.z_loss=0.01", *DECAYED, "train.stop_at=4", "train.micro_batch=1"
    ours, zero = tmp_path / "ours", tmp_path / "zero"
    train(ours, *settings)
    train(zero, *settings, "parallel.engine=deepspeed", ranks=2)
    for key in "loss", "z_loss", "grad_norm":
        assert column(zero, key) == pytest.approx(column(ours, key), rel=1e-4)
    found = tensors(zero)
    for name, expected in tensors(ours).items():
        assert (found[name] - expected).norm() < 1e-3 * expected.norm(), name
