"""An optimizer from one file outside the package, through the real trainer."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from mamba2_megatron import load_model
from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.param_spec import by_parameter
from tests.training import faults
from tests.training.runs import SMALL, assert_same_run, column, rows, tensors, train

pytestmark = pytest.mark.slow

LION = "optim=lion", "optim.options.beta2=0.95", f"--plugin={Path(__file__).with_name('lion.py')}"


@pytest.fixture(scope="module")
def lion_run(tmp_path_factory):
    """On two ranks. Step 3 has a gradient that is not finite, on one of them."""
    run_dir = tmp_path_factory.mktemp("lion")
    fault = {0: partial(faults.poison_gradient, {3})}
    train(run_dir, *LION, "checkpoint.keep=null", ranks=2, faults=fault)
    return run_dir


def after_step_4(source, run_dir):
    later = shutil.ignore_patterns("step_000006", "step_000008")
    return shutil.copytree(source, run_dir, ignore=later)


def test_a_plugins_optimizer_on_two_ranks_is_a_textbook_loop(lion_run):
    config = load_config(SMALL)
    data = TrainingData(config.data, seed=0, vocab_size=config.model.vocab_size)
    model = LanguageModel(config.model)
    model.load_stored({part.name: part.initial(0) for part in model.param_specs})
    weights = dict(model.named_parameters())
    momenta = {name: 0 * weight.detach() for name, weight in weights.items() if "_proj" in name}
    groups = [
        {"params": [weight], "weight_decay": 0 if name.endswith(("A_log", "D", "dt_bias")) else 0.1}
        for name, weight in weights.items()
        if name not in momenta
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))

    assert column(lion_run, "skipped") == [step == 3 for step in range(1, 9)]
    for index, row in enumerate(rows(lion_run)):
        tokens = data.read(range(4 * index, 4 * index + 4)).tokens
        loss = cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-4)
        if row["skipped"]:
            continue
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in adamw.param_groups:
            group["lr"] = row["lr"]
        adamw.step()
        for name, momentum in momenta.items():
            weight, gradient = weights[name].data, weights[name].grad
            weight -= row["lr"] * (0.1 * weight + 0.2 * (0.9 * momentum + 0.1 * gradient).sign())
            momenta[name] = 0.95 * momentum + 0.05 * gradient

    # Lion's update hides a wrong scale of the gradient. Its momentum does not.
    saved, parts = tensors(lion_run), by_parameter(model.param_specs)
    for name, momentum in momenta.items():
        found = torch.cat([saved[f"{part.name}/momentum"] for part in parts[name]])
        assert (found - momentum[: len(found)]).norm() < 1e-3 * momentum.norm()
        assert f"{parts[name][0].name}/exp_avg" not in saved


def test_a_plugins_optimizer_resumes_with_the_same_bits(lion_run, tmp_path):
    run_dir = after_step_4(lion_run, tmp_path / "run")
    assert "Resuming" in train(run_dir, *LION, ranks=2)
    assert_same_run(run_dir, lion_run)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_plugins_optimizer_goes_on_under_deepspeed(lion_run, tmp_path, stage):
    run_dir = after_step_4(lion_run, tmp_path / "run")
    train(run_dir, "parallel.engine=deepspeed", f"parallel.zero_stage={stage}", *LION, ranks=2)
    assert column(run_dir, "loss") == pytest.approx(column(lion_run, "loss"), rel=1e-4)
    found, expected = tensors(run_dir), tensors(lion_run)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() < 1e-3 * tensor.norm(), name


def test_the_checkpoint_names_the_plugin_and_its_weights_load_without_it(lion_run):
    optim = open_checkpoint(lion_run).manifest.config["optim"]
    assert (optim["name"], optim["plugins"]) == ("lion", ["lion"])
    assert optim["options"] == {"beta1": 0.9, "beta2": 0.95, "lr_scale": 0.2}
    assert load_model(lion_run)(torch.zeros(1, 4, dtype=torch.long)).isfinite().all()
