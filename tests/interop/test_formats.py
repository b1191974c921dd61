"""A format takes only what it lists, so nothing new can be lost in an export."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import mamba2_megatron
from mamba2_megatron import load_model, save_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.formats import GraniteMoeHybrid, Wrapped, format_for_export
from mamba2_megatron.model.layers import LAYER_KINDS
from mamba2_megatron.model.layers.attention import AttentionKind
from mamba2_megatron.plugins import import_plugin
from tests.interop.models import SMALL, assert_same_model, config, random_tokens, scrambled

PLUGIN = """
from mamba2_megatron.model.layers.mlp import MlpKind


class SecondMlp(MlpKind):
    letter = "F"
    name = "second MLP"


LAYER_KINDS = [SecondMlp]
"""


@dataclass
class WithWindow(ModelConfig):
    attn_window: int = 96


def assert_only_the_wrapper_takes(model, reason):
    assert isinstance(format_for_export(model, "hf"), Wrapped)
    with pytest.raises(UserError, match=f"mamba_ssm cannot express .*{reason}"):
        format_for_export(model, "mamba_ssm")


def test_a_setting_that_no_format_lists_goes_to_the_wrapper(monkeypatch):
    assert_only_the_wrapper_takes(WithWindow(pattern="M-*-", **SMALL), "model.attn_window=96")
    monkeypatch.setattr(AttentionKind, "settings", (*AttentionKind.settings, "attn_window"))
    assert_only_the_wrapper_takes(WithWindow(pattern="M-*-", **SMALL), "model.attn_window=96")
    assert isinstance(format_for_export(WithWindow(pattern="M-", **SMALL), "hf"), GraniteMoeHybrid)


def test_so_does_a_setting_of_the_experts():
    @dataclass
    class WithCapacity(MoeConfig):
        capacity: float = 1.25

    for router, mlp in [("softmax", "swiglu"), ("sigmoid", "relu2")]:
        settings = dict(pattern="ME", mlp=mlp)
        assert format_for_export(config(**settings, moe=MoeConfig(router=router)), "hf").native
        limited = config(**settings, moe=WithCapacity(router=router))
        assert isinstance(format_for_export(limited, "hf"), Wrapped)


def test_only_the_formats_name_kinds_and_one_file_gives_them_the_names():
    package = Path(mamba2_megatron.__file__).parent
    texts = {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}

    def files_with(words):
        return {path for path, text in texts.items() if re.search(words, text)}

    classes = files_with("|".join(kind.__name__ for kind in LAYER_KINDS))
    assert {p for p in classes if p.parent.name != "layers"} == {Path("interop/formats/kinds.py")}
    assert {p.parent for p in files_with(r"formats\.kinds")} == {Path("interop/formats")}


@pytest.mark.usefixtures("private_module_cache")
def test_a_plugins_layers_go_to_the_wrapper_which_never_imports_them(tmp_path, capsys, request):
    (plugin := tmp_path / "second_mlp.py").write_text(PLUGIN)
    request.addfinalizer(lambda: sys.modules.pop("second_mlp", None))
    settings = dict(pattern="MF", plugins=[import_plugin(str(plugin))])
    assert_only_the_wrapper_takes(config(**settings), "second MLP layers")
    ours, out = scrambled(**settings), tmp_path / "out"
    command = ["export", str(save_model(ours, tmp_path / "saved")), str(out)]

    del sys.modules["second_mlp"]
    assert main(command) == 2 and "--plugin second_mlp" in capsys.readouterr().err
    assert main([*command, "--plugin", str(plugin)]) == 0
    card = (out / "README.md").read_text()
    assert "import second_mlp" in card and "`F` is second MLP" in card
    assert_same_model(load_model(out), ours)
    theirs = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    torch.testing.assert_close(theirs(random_tokens(1, 9)).logits, ours(random_tokens(1, 9)))

    del sys.modules["second_mlp"]
    with pytest.raises(UserError, match="needs the plugin second_mlp"):
        AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert "second_mlp" not in sys.modules
