"""The manual's own example, taken from its page, through every command."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.generation.stream import generate
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.plugins import import_plugin
from tests.docs.pages import ROOT, write_files
from tests.model import oracle
from tests.training.runs import assert_same_run, column, train

MODEL = "model.pattern=MW-W", "model.options.window=5", "data.reset_at_documents=true"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    write_files(ROOT / "docs/extending.md", folder)
    return f"--plugin={folder / 'sliding_window.py'}"


@pytest.fixture
def unloaded(monkeypatch):
    """The plugin is not loaded before a test, nor after."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("sliding_window", None)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, plugin):
    train(folder := tmp_path_factory.mktemp("run"), plugin, *MODEL, "parallel.tp=2", ranks=2)
    return folder


def test_it_is_attention_over_the_last_tokens(plugin, unloaded):
    name = import_plugin(plugin.removeprefix("--plugin="))
    model = LanguageModel(ModelConfig("W", plugins=[name], options={"window": 5}))
    model.load_stored(lambda part: 3 * part.initial(0))
    attention = replace(model.config, pattern="*", attn_head_dim=16, rotary_fraction=1)
    weights = {name: t.double() for name, t in model.stored_views().items()}
    tokens = torch.randint(272, (12,), generator=torch.Generator().manual_seed(0))
    windows = (tokens[max(end - 5, 0) : end] for end in range(1, 13))
    expected = torch.stack([oracle.document_logits(attention, weights, w)[-1] for w in windows])
    assert oracle.relative_error(model(tokens[None])[0], expected) < 1e-5


@pytest.mark.slow
def test_it_trains_on_two_ranks_as_on_one_and_resumes(run_dir, plugin, tmp_path):
    train(tmp_path / "one", plugin, *MODEL)
    for key in "loss", "grad_norm":
        assert column(run_dir, key) == pytest.approx(column(tmp_path / "one", key), rel=1e-4)
    train(tmp_path / "two", plugin, *MODEL, "parallel.tp=2", "train.stop_at=3", ranks=2)
    assert "--plugin" in train(tmp_path / "two", *MODEL, expect=2)
    train(tmp_path / "two", plugin, *MODEL, "parallel.tp=2", ranks=2)
    assert_same_run(tmp_path / "two", run_dir)


@pytest.mark.slow
def test_it_plans(plugin, unloaded, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # away from the quick start's run, which a plan would check
    assert main(["plan", plugin, "--gpus=2", "--json", *MODEL]) == 0
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    assert {(each["parallel"]["tp"], each["parallel"]["cp"]) for each in layouts} == {
        (1, 1),
        (2, 1),
    }
    assert all("sliding_window.py" in each["command"] for each in layouts)


@pytest.mark.slow
def test_it_generates_and_exports_but_only_when_loaded(run_dir, plugin, unloaded, tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    export = ["export", str(run_dir), str(tmp_path / "export")]
    sys.path.append(plugin.removeprefix("--plugin=").removesuffix("sliding_window.py"))
    assert main(export) == 2
    assert "--plugin sliding_window" in capsys.readouterr().err
    assert "sliding_window" not in sys.modules  # though it could have been imported
    assert main([*export, plugin]) == 0

    ours = load_model(run_dir, device="cpu")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    prompts = [list(b"The window"), list(b"is")]
    for prompt, new in zip(prompts, generate(ours, prompts, 12), strict=True):
        text = torch.tensor([prompt + new])
        torch.testing.assert_close(theirs(text).logits, logits := ours(text))
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new
