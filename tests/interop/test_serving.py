"""Which class an export gets, and what it says about where it runs."""

import json
import random

import pytest
import torch
import transformers

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.formats import Llama, format_for_export
from mamba2_megatron.interop.formats.settings import Settings
from tests.interop.models import assert_same_model, config, save_checkpoint, scrambled

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("mamba2_130m", "Mamba2"),
        ("transformerpp_2_7b", "Llama"),
        ("mamba2_mlp_2_7b", "GraniteMoeHybrid"),
        ("mamba2_mlp_attn_2_7b", "GraniteMoeHybrid"),
        ("granite_4_h_tiny", "GraniteMoeHybrid"),
        ("hybrid_8b", "NemotronH"),
        ("nemotron_3_nano_30b", "NemotronH"),
    ],
)
def test_a_preset_gets_a_class_that_is_served(preset, name):
    model = load_config([f"model={preset}"]).model
    target = format_for_export(model, "hf")
    fitted = target.fit(model).config
    assert target.name == name and not target.unserved_by_vllm(fitted)
    assert not target.unserved_by_llama_cpp(fitted)


@pytest.mark.parametrize(
    ("fraction", "options", "vllm", "llama_cpp"),
    [
        (0.0, [], "should serve it", "runs it"),
        (1.0, [], "should serve it", "runs it"),
        (0.5, [], "should serve it", "runs it"),
        (1.0, ["--class", "bamba"], "does not serve it", "runs it"),
        (0.5, ["--class", "Bamba"], "does not serve it", "must not run it"),
        (0.0, ["--class", "Bamba"], "does not serve it", "must not run it"),
        (0.0, ["--class", "wrapper"], "does not serve it", "does not run it"),
    ],
)
def test_the_command_and_the_card_say_where_it_runs(
    tmp_path, capsys, fraction, options, vllm, llama_cpp
):
    ours, out = scrambled(pattern="M-*-", rotary_fraction=fraction), tmp_path / "out"
    assert main(["export", str(save_checkpoint(ours, tmp_path / "in")), str(out), *options]) == 0
    for text in (capsys.readouterr().err, (out / "README.md").read_text()):
        assert f"vLLM {vllm}" in text and f"llama.cpp {llama_cpp}" in text
    settings = json.loads((out / "config.json").read_text())
    assert ("lm_config" in settings) == (llama_cpp == "must not run it")
    assert ("BambaForCausalLM" in settings["architectures"]) == (fraction > 0 or "Bamba" in options)
    assert_same_model(load_model(out), ours)


def test_a_class_that_is_not_exact_is_refused_with_those_that_are():
    model = config(pattern="M-*-")
    for library, name, message in [
        ("hf", "NemotronH", r"model\.rotary_fraction=0\.5.*GraniteMoeHybrid, Bamba, wrapper"),
        ("hf", "Jamba", "Choose from Mamba2, Llama"),
        ("mamba_ssm", "Bamba", "Leave out --class"),
    ]:
        with pytest.raises(UserError, match=message):
            format_for_export(model, library, name)


def test_transformers_turns_our_pairs_and_stops_the_others():
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    choose = random.Random(0).choice
    for _ in range(100):
        P = choose([8, 64, 80, 256])
        R = choose(range(0, P + 1, 2))
        base = choose([2.0, 500.0, 1e4, 5e6])
        model = config(
            pattern="*-", attn_heads=2, attn_head_dim=P, rotary_fraction=R / P, rotary_base=base
        )
        if Llama().unsupported_reason(model):
            assert R < P / 4 and format_for_export(model, "hf").name == "Bamba"
            continue
        theirs = transformers.LlamaConfig(**Llama().write(model))
        expected = [base ** (-i / R) if i < R else 0 for i in range(0, P, 2)]
        found = LlamaRotaryEmbedding(theirs).inv_freq
        torch.testing.assert_close(found, torch.tensor(expected).float(), rtol=1e-5, atol=1e-19)
        back = Llama().read(Settings(theirs.to_dict()))
        assert (back.rotary_dim, back.rotary_base) == (R, base)


@pytest.mark.parametrize("pattern", ["*-", "M-*-"])
def test_llama_cpps_converter_finds_our_frequencies_where_it_looks(pattern):
    """tools/check_llama_cpp.py runs the real one."""
    model = config(pattern=pattern, rotary_fraction=0.5, rotary_base=500.0)
    target = format_for_export(model, "hf")
    written = target.write(model)
    section = written["rope_parameters"]
    if pattern == "*-":
        length = "original_max_position_embeddings"
        assert written.get(length, 8192) == section[length]
        return
    assert section["full_attention"] == {"rope_type": "default", "rope_theta": 500.0}
    assert written["attn_rotary_emb"] == model.attn_head_dim // 2
    theirs = transformers.AutoConfig.for_model(target.model_type, **written)
    assert "full_attention" not in theirs.rope_parameters  # vLLM would take it for a layer's own


def test_a_copy_that_transformers_saved_imports_as_the_same_weights(exported, tmp_path):
    ours = scrambled(pattern="M-*-")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported(ours))
    theirs.save_pretrained(tmp_path / "copy")
    back = load_model(tmp_path / "copy")
    assert back.config.rotary_fraction == 0.5
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), rtol=0, atol=0)
