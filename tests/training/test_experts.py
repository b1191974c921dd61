"""A mixture of experts through the trainer: Muon, the router's biases, and checkpoints."""

import shutil
from functools import partial

import pytest
import torch

from mamba2_megatron.config.load import load_config
from tests.training import faults
from tests.training.runs import SMALL, assert_same_run, assert_same_tensors, rows, tensors, train

pytestmark = pytest.mark.slow

MOE = "model=tiny_moe", "model.pattern=ME", "model.mlp=swiglu", "optim=muon", *SMALL[1:]
EP2 = "parallel.ep=2", "train.micro_batch=1"  # on four ranks, so FSDP shards the experts too
BIAS = "layers.1.mixer.router.expert_bias"
train_moe = partial(train, base=MOE)


@pytest.fixture(scope="module")
def at_ep2(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("ep2")
    train_moe(run_dir, *EP2, "train.stop_at=4", "checkpoint.keep=null", ranks=4)
    return run_dir


def test_muon_and_the_biases_follow_one_process(at_ep2, run_dir):
    train_moe(run_dir, "train.stop_at=2")
    found, expected = tensors(at_ep2 / "checkpoints/step_000002"), tensors(run_dir)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 5e-3 * tensor.norm(), name
    assert torch.equal(found[BIAS], expected[BIAS]) and found[BIAS].abs().max() == 0.002
    for ours, theirs in zip(rows(at_ep2), rows(run_dir), strict=False):
        for key in "loss", "aux_loss", "layers.1.load.0":
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)


def test_a_checkpoint_moves_to_another_ep(at_ep2, tmp_path):
    # A skipped step changes nothing, so its checkpoint is whatever the ranks loaded.
    moved = shutil.copytree(at_ep2, tmp_path / "moved")
    skip = {0: partial(faults.poison_gradient, {1})}
    train_moe(moved, "parallel.ep=4", "train.stop_at=5", ranks=4, faults=skip)
    assert_same_tensors(moved, at_ep2)


def test_the_same_ep_resumes_with_the_same_bits(at_ep2, tmp_path):
    resumed = shutil.copytree(at_ep2, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/step_000004")
    train_moe(resumed, *EP2, "train.stop_at=4", ranks=4)
    assert_same_run(resumed, at_ep2)


@pytest.mark.parametrize("model", ["tiny_moe", "granite_4_h_tiny"])
def test_no_expert_starves_under_a_presets_balancing(run_dir, model):
    moe = load_config([f"model={model}"]).model.moe
    balance = f"model.moe.router={moe.router}", f"model.moe.aux_loss_coeff={moe.aux_loss_weight}"
    short = "data.seq_len=32", "train.global_batch=8", "train.steps=60", "train.valid_samples=2"
    train(run_dir, *balance, *short, base=("model=tiny_moe", "model.pattern=MEE", "optim=muon"))
    last = [row for row in rows(run_dir) if "loss" in row][-20:]
    loads = [[row[f"layers.{n}.load.{e}"] for n in (1, 2) for e in range(8)] for row in last]
    assert torch.tensor(loads).mean(0).min() > 0.3
