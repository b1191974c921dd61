from dataclasses import asdict

import pytest

from mamba2_megatron.cli.train import load_settings
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.names import flatten
from tests.marks import slow
from tests.training.runs import assert_same_run, train

pytestmark = pytest.mark.usefixtures("warnings")

# What docs/performance.md was measured with.
MEASURED = [
    "optim=muon",
    "optim.schedule=wsd",
    "optim.decay_share=0.4",
    "optim.weight_decay_roles=[linear,embedding,lm_head]",
    "optim.options.momentum=0.9",
]


@pytest.mark.parametrize(
    "model",
    ["mamba2_130m", *slow("mamba2_370m", "mamba2_780m", "mamba2_1_3b", "mamba2_2_7b", "hybrid_8b")],
)
def test_a_preset_gets_the_measured_settings_at_the_manuals_rate(model, warnings):
    fast = load_config([f"model={model}", "recipe=fast"])
    rate = 1.2e-2 * 512 / fast.model.d_model * (714 / fast.train.steps) ** 0.32
    spelt_out = load_config([f"model={model}", *MEASURED, f"optim.lr={rate:.1e}"])
    assert flatten(asdict(fast)) == flatten(asdict(spelt_out))
    assert warnings == []


def test_an_experiment_can_choose_it_and_wins_over_it(write):
    text = "defaults:\n  - override /recipe: fast\nmodel:\n  d_model: 1024\ntrain:\n  steps: 50\n"
    config = load_config(["experiment=mine"], write("experiment/mine.yaml", text))
    assert (config.optim.name, config.optim.lr, config.train.steps) == ("muon", 2.3e-3, 50)


def test_a_users_recipe_of_that_name_gets_nothing_of_ours(write):
    text = "data:\n  seq_len: 8\ntrain:\n  global_batch: 2\n  steps: 5\noptim:\n  lr: 0.5\n"
    config = load_config(["recipe=fast"], write("recipe/fast.yaml", text))
    assert (config.optim.name, config.optim.lr, config.train.steps) == ("adamw", 0.5, 5)


@pytest.mark.slow
def test_it_resumes_and_a_branch_keeps_its_parents_sizes_and_rate(tmp_path):
    own = "recipe=fast", "optim.lr=0.01"
    train(tmp_path / "whole", *own)
    train(tmp_path / "resumed", *own, "train.stop_at=3")
    train(tmp_path / "resumed", *own)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    branch = load_settings([f"train.branch_from={tmp_path}/whole", "recipe=fast"])
    assert (branch.data.seq_len, branch.train.global_batch, branch.train.steps) == (32, 4, 8)
    assert (branch.optim.name, branch.optim.lr) == ("muon", 0.01)
