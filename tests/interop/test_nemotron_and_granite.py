"""The published Nemotron 3 and Granite 4 models: their settings, their files and the commands."""

import json
import logging
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.cli.train import load_settings
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.check import ExportDiffers
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.formats import format_of
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.model.layers.moe import Router
from mamba2_megatron.model.size import parameter_count
from tests.interop.models import TEXT, assert_same_model, random_tokens, scrambled
from tests.interop.test_import import all_tensors, edit_settings, saved_by_transformers
from tests.interop.test_runs import ANY_MODEL
from tests.training.runs import train

pytestmark = pytest.mark.slow

# What their config.json files say, where that is not the class's default.
NANO_4B = dict(model_type="nemotron_h", hidden_size=3136, intermediate_size=12544)
NANO_4B |= dict(mamba_num_heads=96, mamba_head_dim=80, num_attention_heads=40)
NANO_4B |= dict(hybrid_override_pattern="M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-")
NANO_30B = dict(model_type="nemotron_h", hidden_size=2688, intermediate_size=1856)
NANO_30B |= dict(mamba_num_heads=64, num_key_value_heads=2, routed_scaling_factor=2.5)
NANO_30B |= dict(n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856)
NANO_30B |= dict(moe_shared_expert_intermediate_size=3712)
NANO_30B |= dict(hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME")
TINY = dict(model_type="granitemoehybrid", hidden_size=1536, vocab_size=100352, rms_norm_eps=1e-5)
TINY |= dict(num_hidden_layers=40, layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4)
TINY |= dict(num_attention_heads=12, num_key_value_heads=4, position_embedding_type="nope")
TINY |= dict(mamba_n_heads=48, mamba_d_state=128, tie_word_embeddings=True)
TINY |= dict(num_local_experts=64, num_experts_per_tok=6, intermediate_size=512)
TINY |= dict(embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=6)
TINY |= dict(attention_multiplier=0.0078125)
PUBLISHED = {
    "nemotron_3_nano_4b": NANO_4B,
    "nemotron_3_nano_30b": NANO_30B,
    "granite_4_h_tiny": TINY,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_is_the_published_model(name):
    preset, settings = load_config([f"model={name}"]).model, PUBLISHED[name]
    assert format_of(settings).read(Settings(settings)) == preset
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**settings)
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert parameter_count(preset) == theirs.num_parameters()


@pytest.mark.parametrize("name", ["nemotron_h-latent", "granite-sparse"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_state_dict_under_the_modules_own_names_imports_too(tmp_path, name, file):
    theirs = saved_by_transformers(name, tmp_path / "usual")
    theirs.config.save_pretrained(tmp_path)
    state = {key: t.clone() for key, t in theirs.state_dict().items()}
    assert state.keys() - all_tensors(tmp_path / "usual").keys() - {"lm_head.weight"}
    (save_file if file.endswith("safetensors") else torch.save)(state, tmp_path / file)
    assert_same_model(load_model(tmp_path), load_model(tmp_path / "usual"))


def test_multi_token_prediction_is_dropped_aloud_and_nothing_else_is(tmp_path, caplog):
    saved_by_transformers("nemotron_h-sparse", tmp_path)
    expected, tensors = load_model(tmp_path), all_tensors(tmp_path)
    edit_settings(tmp_path, {"num_nextn_predict_layers": 1})
    save_file(
        tensors | {"mtp.layers.0.enorm.weight": torch.ones(32)}, tmp_path / "model.safetensors"
    )
    with caplog.at_level(logging.WARNING):
        assert_same_model(load_model(tmp_path), expected)
    assert "Dropping the multi-token prediction weights" in caplog.text
    for extra, message in [
        ("backbone.layers.1.mixer.experts.6.up_proj.weight", "has no place"),
        ("model.norm_f.weight", "under two names"),
    ]:
        save_file(tensors | {extra: torch.ones(32)}, tmp_path / "model.safetensors")
        with pytest.raises(UserError, match=message):
            load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("nemotron_h-latent", "parallel.tp=2"), ("granite-sparse", "parallel.ep=2")],
)
def test_the_commands_work_on_an_import(tmp_path, capsys, name, layout):
    theirs, source = saved_by_transformers(name, tmp_path / "in"), str(tmp_path / "in")
    prompt = ["--tokenizer", "bytes", "--prompt", "A state", "--max-new-tokens", "6"]
    capsys.readouterr()  # what libraries print as they are imported
    assert main(["generate", source, *prompt, "--temperature", "0", "--json"]) == 0
    written = theirs.generate(
        torch.tensor([list(b"A state")]), max_new_tokens=6, suppress_tokens=range(257, 272)
    )
    text = bytes(written[0, 7:].tolist())
    assert json.loads(capsys.readouterr().out)["completion"] == text.decode(errors="replace")
    assert len(text) == 6

    (corpus := tmp_path / "text.txt").write_bytes(TEXT)
    data = str(tmp_path / "data")
    assert main(["prepare", str(corpus), "--output", data, "--tokenizer=bytes", "--workers=1"]) == 0
    scores = tmp_path / "scores.json"
    assert main(["eval", source, "--data", data, "--seq-len", "64", "--output", str(scores)]) == 0
    tokens = torch.tensor([list(TEXT[:65])])
    loss = theirs(tokens, labels=tokens).loss.item()
    assert json.loads(scores.read_text())["data"][data]["loss"] == pytest.approx(loss, abs=1e-4)

    barely = ["optim.lr=1e-9", "optim.min_lr=0", "train.steps=1", layout]
    if "nemotron" in name:
        barely.append("model.moe.bias_update_rate=0")
    train(tmp_path / "run", f"train.init_from={source}", *barely, ranks=2, base=ANY_MODEL)
    export(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(all_tensors(tmp_path / "out"), all_tensors(tmp_path / "in"))


def test_only_the_balancing_of_an_import_may_be_changed(tmp_path):
    saved_by_transformers("granite-sparse", tmp_path / "in")
    start = [f"train.init_from={tmp_path / 'in'}", f"run.dir={tmp_path / 'run'}"]
    edit_settings(tmp_path / "in", {"router_aux_loss_coef": 0.0})  # as in Granite 4.0 H Tiny
    assert load_settings(start).model.moe.aux_loss_weight == MoeConfig().aux_loss_weight
    edit_settings(tmp_path / "in", {"router_aux_loss_coef": 0.001, "output_router_logits": True})
    imported = load_settings(start).model
    assert imported.moe.aux_loss_coeff == pytest.approx(0.001 * 3 / 2)
    changed = load_settings([*start, "model.moe.aux_loss_coeff=0.5"]).model
    assert changed == replace(imported, moe=replace(imported.moe, aux_loss_coeff=0.5))
    with pytest.raises(UserError, match=r"model\.moe\.top_k is 4, but train\.init_from"):
        load_settings([*start, "model.moe.top_k=4"])


def test_weights_that_cannot_fit_are_refused_before_any_are_read(tmp_path, monkeypatch):
    saved_by_transformers("granite-sparse", tmp_path)
    monkeypatch.setattr("os.sysconf", lambda name: 256)  # pages, and their size
    with pytest.raises(UserError, match=r"The weights in torch\.float32 would take"):
        load_model(tmp_path)


def test_routers_stay_in_fp32(exported):
    folder = exported(
        scrambled(pattern="*E", mlp="relu2", rotary_fraction=0.0), dtype=torch.bfloat16
    )
    wide = {name for name, t in all_tensors(folder).items() if t.dtype == torch.float32}
    gate = "backbone.layers.1.mixer.gate"
    assert wide == {f"{gate}.weight", f"{gate}.e_score_correction_bias"}


@pytest.mark.parametrize(("tokens", "passes"), [(1, True), (20, False)])
def test_the_check_allows_a_near_tie_between_experts_but_no_wrong_router(
    tmp_path, monkeypatch, tokens, passes
):
    route = Router.forward

    def reroute(self, x):
        choices, *rest = route(self, x)
        choices[:tokens] = (choices[:tokens] + 1) % 8
        return choices, *rest

    ours = scrambled(pattern="*E", moe=MoeConfig(router="softmax"))
    usual = ours(random_tokens(1, 3))
    monkeypatch.setattr(Router, "forward", reroute)
    assert not torch.allclose(ours(random_tokens(1, 3)), usual, atol=0.01)
    if passes:
        export(ours, tmp_path / "out")
    else:
        with pytest.raises(ExportDiffers, match="layer 0"):
            export(ours, tmp_path / "out")
