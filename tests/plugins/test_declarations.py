"""What a kind has not declared is refused, and never runs wrongly."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.generation.stream import generate
from mamba2_megatron.model.kind import Supports
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.planning.plan import make_plan
from tests.parallel.jobs import Run
from tests.plugins.mixture import MixtureKind
from tests.training.cpu_graphs import CpuGraphs
from tests.training.runs import ROOT


@pytest.fixture
def plugin(monkeypatch):
    """Offers a variant of the mixture, and gives a model that has it."""

    def offer(change=None, **attributes):
        def build(self, index, compute):
            mixer = MixtureKind.build(self, index, compute)
            if change:
                change(mixer)
            return mixer

        kind = type("Variant", (MixtureKind,), {"build": build, **attributes})
        monkeypatch.setitem(sys.modules, "variant", SimpleNamespace(LAYER_KINDS=[kind]))
        return ModelConfig(pattern="XM", plugins=["variant"])

    return offer


def settings(*overrides):
    return load_config(["model.pattern=XM", *overrides], plugins=["variant"])


@pytest.mark.parametrize(
    "setting",
    [
        "parallel.tp=2",
        "parallel.cp=2",
        "parallel.engine=deepspeed",
        "train.precision=fp8",
        "data.reset_at_documents=true",
    ],
)
def test_a_kind_supports_nothing_by_default(plugin, setting):
    plugin(supports=Supports())
    settings("parallel.pp=2").for_ranks(4)
    with pytest.raises(UserError, match=f"mixture layers cannot run at {setting}"):
        settings(setting).for_ranks(2)


def test_nor_does_it_replay_pad_generate_or_get_an_estimate(plugin):
    config = plugin(supports=Supports())
    run = Run(config, packed=False)
    step = run.build(graph_backend=CpuGraphs())
    step.forward_backward(*run.batch(0))
    assert not step.graph.is_recorded

    model, tokens = LanguageModel(config), torch.ones(1, 4, dtype=torch.long)
    assert torch.equal(model(tokens, torch.ones(1, 4)), model(tokens))
    with pytest.raises(UserError, match="neither packed documents nor padding"):
        model(tokens, torch.tensor([[0, 1, 1, 1]]))
    with pytest.raises(UserError, match="mixture layers has no cache"):
        generate(model, [[1]], 1)
    plan = make_plan(settings(), 2, Cluster(), open_data=False)
    assert (plan.given, plan.layouts, plan.without_cost) == (None, [], "mixture layers")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.register_buffer("mask", torch.ones(4)), r"holds mask as \(4,\)"),
        (lambda m: m.param_specs.pop(0), "holds experts as .* give nothing"),
        (lambda m: setattr(m, "router", torch.nn.Linear(64, 5, False)), r"as \(5, 64\)"),
        (lambda m: m.param_specs.append(replace(m.param_specs.pop(), split=0)), "split=None"),
    ],
)
def test_every_tensor_must_be_declared(plugin, change, message):
    with pytest.raises(UserError, match=message):
        LanguageModel(plugin(change))


@pytest.mark.parametrize(("name", "value"), [("has_aux_loss", False), ("statistic_shapes", {})])
def test_so_must_all_that_it_returns(plugin, name, value):
    model = LanguageModel(plugin(lambda mixer: setattr(mixer, name, value)))
    with pytest.raises(ValueError, match=name):
        model(torch.ones(1, 4, dtype=torch.long))


def test_letters_and_options_are_checked(plugin):
    with pytest.raises(UserError, match=r"'XM'.* add --plugin"):
        ModelConfig(pattern="XM").check()
    with pytest.raises(UserError, match="needs the plugin absent"):
        ModelConfig(pattern="XM", plugins=["absent"]).check()
    plugin()
    assert settings().model.options == {"balances": True}
    assert settings("model.pattern=MM").model.plugins == []
    with pytest.raises(UserError, match=r"options\.balance is read by no layer.*: balances"):
        settings("model.options.balance=false").for_ranks(1)
    with pytest.raises(UserError, match=r"model\.options\.balances"):
        settings("model.options.balances=often")
    plugin(letter="M")
    with pytest.raises(UserError, match="Variant, of the plugin variant, has the letter 'M'"):
        settings()


@pytest.mark.slow
def test_an_installed_plugin_needs_no_option(tmp_path):
    (installed := tmp_path / "mine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entry = "[mamba2_megatron.plugins]\nmine = tests.plugins.mixture\n"
    (installed / "entry_points.txt").write_text(entry)
    command = [sys.executable, "-m", "mamba2_megatron", "train", "--show", "model.pattern=XM"]
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "plugins:\n  - tests.plugins.mixture\n  options:\n    balances: true" in shown
