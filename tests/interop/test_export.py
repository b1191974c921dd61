import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import CONF_DIR, load_config
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop import export as export_module
from mamba2_megatron.interop.check import ExportDiffers
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.formats import (
    GraniteMoeHybrid,
    Mamba2,
    MambaSsm,
    Wrapped,
    format_for_export,
)
from mamba2_megatron.interop.formats.rows import stacked_shape
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.layers.attention import Attention
from tests.interop.models import (
    TEXT,
    assert_same_model,
    config,
    greedy,
    random_tokens,
    save_checkpoint,
    scrambled,
    trained,
)

pytestmark = pytest.mark.usefixtures("private_module_cache")
pytest.importorskip("transformers", "5.23", reason="older ones normalise groups wrongly")

ROOT = Path(__file__).parents[2]
OLD_TRANSFORMERS = ROOT / ".venv/old-transformers"
WRAPPER = "Mamba2Megatron"
GRANITE = "GraniteMoeHybrid"
SOFTMAX = MoeConfig(experts=4, expert_width=16, router="softmax")
SIGMOID = MoeConfig(experts=4, latent_width=16, routed_scale=2.5)
CASES = [
    ("Mamba2", dict(pattern="MM")),
    ("Mamba2", dict(pattern="MM", n_groups=2, tie_embeddings=False, d_conv=3, expand=4)),
    ("Mamba2", dict(pattern="MM", n_groups=8, norm_eps=1e-3)),
    (GRANITE, dict(pattern="M-*-", rotary_base=500.0)),
    (GRANITE, dict(pattern="M-*-", n_groups=2, rotary_fraction=1.0, mamba_heads=4)),
    (GRANITE, dict(pattern="-M--", attn_head_dim=12, residual_multiplier=0.3, logits_scaling=2.0)),
    (GRANITE, dict(pattern="M*E", rotary_fraction=0.0, moe=SOFTMAX)),
    ("Bamba", dict(pattern="M*M", attn_heads=6, tie_embeddings=False)),
    ("Llama", dict(pattern="*-*-", head_dim=24, attn_head_dim=16, rotary_fraction=0.25)),
    ("Llama", dict(pattern="*-*-", rotary_fraction=1.0, attn_head_dim=16, attn_heads=4)),
    ("NemotronH", dict(pattern="M-*--M", mlp="relu2", rotary_fraction=0.0, n_groups=8)),
    ("NemotronH", dict(pattern="M-", mlp="relu2", tie_embeddings=False, mamba_heads=5)),
    ("NemotronH", dict(pattern="EM*", mlp="relu2", rotary_fraction=0.0, moe=SIGMOID)),
    (WRAPPER, dict(pattern="M*", attn_conv=4, n_groups=2)),
    (WRAPPER, dict(pattern="*E-", mlp="relu2", tie_embeddings=False, logits_scaling=2.0)),
]


@pytest.mark.parametrize(("kind", "settings"), CASES)
@pytest.mark.slow
def test_transformers_computes_the_same_function(exported, kind, settings):
    ours = trained(**settings)
    folder, trust = exported(ours, shard_bytes=50_000), {"trust_remote_code": kind == WRAPPER}
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **trust)
    assert type(theirs).__name__ == f"{kind}ForCausalLM"
    assert not any(report.values())
    assert len(list(folder.glob("model-*.safetensors"))) > 1

    tokens = random_tokens(1, 530)  # three of their chunks, and nine of ours
    with torch.no_grad():
        torch.testing.assert_close(theirs(tokens).logits, ours(tokens), rtol=0, atol=1e-4)
    prompt = AutoTokenizer.from_pretrained(folder, **trust)("A state", return_tensors="pt")
    written = theirs.generate(**prompt, max_new_tokens=8)[0, 7:].tolist()
    assert written == greedy(ours, TEXT[:7], 8)
    assert theirs.generation_config.eos_token_id == 256
    assert_same_model(load_model(folder), ours)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_any_architecture_passes_its_check_and_comes_back(exported, seed):
    choose = random.Random(seed).choice
    ours = scrambled(
        pattern="".join(choose("MM*-E") for _ in range(choose([1, 2, 3, 5]))),
        vocab_size=choose([257, 272]),
        tie_embeddings=choose([True, False]),
        n_groups=choose([1, 2, 4]),
        d_conv=choose([2, 4]),
        attn_heads=choose([None, 2, 6]),
        attn_conv=choose([0, 0, 0, 3]),
        rotary_fraction=choose([0.0, 0.25, 1.0]),
        mlp=choose(["swiglu", "relu2"]),
        moe=choose([SOFTMAX, SIGMOID]),
        mamba_heads=choose([None, None, 4, 12]),
        embedding_multiplier=choose([1.0, 1.0, 1.0, 3.0]),
    )
    assert_same_model(load_model(exported(ours)), ours)
    if MambaSsm().unsupported_reason(ours.config) is None:
        assert_same_model(load_model(exported(ours, "own", library="mamba_ssm")), ours)


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(path.stem for path in CONF_DIR.glob("model/*.yaml")))
def test_every_preset_has_an_exact_class(preset):
    from transformers import AutoConfig

    model = load_config([f"model={preset}"]).model
    target = format_for_export(model, "hf")
    assert isinstance(target, Wrapped) == (preset == "mamba2_attn_2_7b")
    fitted = target.fit(model).config
    settings = target.write(fitted)
    assert target.tensors(target.read(Settings(settings))).keys() == target.tensors(fitted).keys()
    if not isinstance(target, Wrapped):
        with torch.device("meta"):
            theirs = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(target.model_type, **settings)
            )
        expected = {}
        for name, t in theirs.state_dict().items():
            names = target.stored_as(name, t.shape)
            expected |= dict.fromkeys(names, t.shape[1:] if len(names) > 1 else t.shape)
        if fitted.tie_embeddings:
            del expected["lm_head.weight"]
        assert expected == {k: stacked_shape(rows) for k, rows in target.tensors(fitted).items()}


IN_OLD_TRANSFORMERS = """
import sys, torch, transformers
assert transformers.__version__ == "4.57.6"
tokens, found = torch.load(sys.argv[1]), {}
for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    except (KeyError, ValueError) as error:
        found[folder] = str(error)
        continue
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    written = model.generate(**tokenizer("A state", return_tensors="pt"), max_new_tokens=8)
    found[folder] = model(tokens).logits.detach(), written[0, 7:].tolist()
torch.save(found, sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not OLD_TRANSFORMERS.exists(), reason="run install_old_transformers.sh")
def test_transformers_4_is_right_or_fails_loudly(exported, tmp_path):
    models = [trained(**settings) for _, settings in CASES]
    folders = [str(exported(model, f"out{i}")) for i, model in enumerate(models)]
    tokens, exchange = random_tokens(1, 300), tmp_path / "exchange.pt"
    torch.save(tokens, exchange)
    env = {"PYTHONPATH": f"{OLD_TRANSFORMERS}:{ROOT}", "HF_MODULES_CACHE": str(tmp_path / "old")}
    command = [sys.executable, "-c", IN_OLD_TRANSFORMERS, exchange, *folders]
    subprocess.run(command, env=os.environ | env, check=True)
    for (kind, _), ours, found in zip(CASES, models, torch.load(exchange).values(), strict=True):
        if kind == "NemotronH":
            assert "nemotron_h" in found
        elif ours.config.n_groups > 1 and kind != WRAPPER:
            assert "several groups need transformers>=5.23.0" in found
        else:
            torch.testing.assert_close(found[0], ours(tokens), rtol=0, atol=1e-4)
            assert found[1] == greedy(ours, TEXT[:7], 8)


def test_limits_are_stated_on_export_and_in_the_card(tmp_path, capsys):
    for name, settings, expected in [
        ("groups", dict(pattern="M", n_groups=2), "transformers 5.23.0 or later"),
        ("wrapped", dict(pattern="*", attn_conv=2), "trust_remote_code=True"),
        ("fillers", dict(pattern="M*"), "all-zero layers: 2 of 4"),
    ]:
        source = save_checkpoint(scrambled(**settings), tmp_path / name)
        assert main(["export", str(source), str(source / "out")]) == 0
        printed = capsys.readouterr().err
        assert expected in printed and "no tokenizer" in printed
        assert expected in (source / "out/README.md").read_text()


def test_a_transformers_too_old_for_the_check_is_named(exported, monkeypatch):
    monkeypatch.setattr("mamba2_megatron.interop.check.version", lambda _: "5.9.0")
    ours = scrambled(pattern="M", n_groups=2)
    with pytest.raises(UserError, match=r"needs transformers 5\.23\.0"):
        exported(ours)
    assert_same_model(load_model(exported(ours, "unchecked", check=False)), ours)


def test_the_wrapper_ignores_padding_and_trains(exported, tmp_path):
    ours = scrambled(pattern="M*", attn_conv=4)
    theirs = AutoModelForCausalLM.from_pretrained(exported(ours), trust_remote_code=True)
    tokens, mask = random_tokens(1, 20), (torch.arange(20) >= 6).long()[None]
    torch.testing.assert_close(theirs(tokens, mask).logits[:, 6:], ours(tokens[:, 6:]))
    expected = torch.nn.functional.cross_entropy(ours(tokens)[0, :-1], tokens[0, 1:])
    torch.testing.assert_close(theirs(tokens, labels=tokens).loss, expected)
    theirs.save_pretrained(tmp_path / "again")
    assert_same_model(load_model(tmp_path / "again"), ours)


def test_a_narrow_dtype_spares_the_recurrence(exported):
    ours = scrambled(pattern="M")
    folder = exported(ours, dtype=torch.bfloat16)
    wide = {
        k for k, t in load_file(folder / "model.safetensors").items() if t.dtype != torch.bfloat16
    }
    assert wide == {f"backbone.layers.0.mixer.{name}" for name in ("A_log", "dt_bias", "D")}
    assert AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.dtype == torch.bfloat16
    ours.embedding.weight.data[0, 0] = 1e6
    with pytest.raises(UserError, match=r"embedding\.weight is not finite in torch\.float16"):
        exported(ours, "overflows", dtype=torch.float16)


def swap_up_and_gate(monkeypatch):
    monkeypatch.delattr(GraniteMoeHybrid, "_stack")


def leave_the_heads_rows_in_our_order(monkeypatch):
    monkeypatch.setattr(GraniteMoeHybrid, "rotates_whole_heads", False)


def normalise_across_groups(monkeypatch):
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid

    Norm = modeling_granitemoehybrid.GraniteMoeHybridRMSNormGated
    build = Norm.__init__
    monkeypatch.setattr(Norm, "__init__", lambda self, n, group_size, eps: build(self, n, n, eps))


def lose_an_attention_window(monkeypatch):
    """As if our attention had gained a window of 300 tokens, and the format had not been told."""
    attend = F.scaled_dot_product_attention
    forward = Attention.forward

    def in_a_window(q, k, v, *_, is_causal=True, attn_mask=None, **options):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        return attend(q, k, v, (distance >= 0) & (distance < 300), **options)

    def windowed(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(F, "scaled_dot_product_attention", in_a_window)
            return forward(*arguments)

    monkeypatch.setattr(Attention, "forward", windowed)


def damage_the_file(monkeypatch):
    write = export_module.write_safetensors

    def write_and_damage(folder, *arguments):
        write(folder, *arguments)
        path = folder / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))

    monkeypatch.setattr(export_module, "write_safetensors", write_and_damage)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        swap_up_and_gate,
        leave_the_heads_rows_in_our_order,
        normalise_across_groups,
        lose_an_attention_window,
        damage_the_file,
    ],
)
def test_a_wrong_export_leaves_nothing(tmp_path, monkeypatch, fault):
    source = save_checkpoint(scrambled(pattern="M-*-", n_groups=2), tmp_path / "source")
    fault(monkeypatch)
    with pytest.raises(ExportDiffers):
        export(source, tmp_path / "exports/out")
    assert list(tmp_path.iterdir()) == [source]


def test_existing_work_is_kept(tmp_path, monkeypatch):
    first, second = scrambled(pattern="MM"), scrambled(pattern="M")
    sources = [save_checkpoint(m, tmp_path / name) for m, name in [(first, "a"), (second, "b")]]
    (out := tmp_path / "out").mkdir()
    export(sources[0], out, shard_bytes=50_000)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        export(sources[1], out)
    for other in (sources[0], out / "notes.txt"):
        with pytest.raises(UserError, match="no earlier export"):
            export(sources[1], other, overwrite=True)
    with pytest.raises(UserError, match="the source itself"):
        export(out, out, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(ExportDiffers):
        write = Mamba2.write
        patch.setattr(Mamba2, "write", lambda *a: write(*a) | {"layer_norm_epsilon": 0.1})
        export(sources[1], out, overwrite=True)
    assert_same_model(load_model(out), first)

    export(sources[1], out, overwrite=True)
    assert_same_model(load_model(out), second)
    assert (out / "notes.txt").read_text() == "mine"
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


def test_mamba_ssm_gets_one_state_dict_or_a_reason(exported):
    ours = scrambled(pattern="M*", attn_conv=4)
    folder = exported(ours, library="mamba_ssm")
    expected = {f"backbone.{name}": tensor for name, tensor in ours.state_dict().items()}
    expected["lm_head.weight"] = ours.embedding.weight
    torch.testing.assert_close(torch.load(folder / "pytorch_model.bin"), expected, rtol=0, atol=0)
    assert json.loads((folder / "config.json").read_text())["attn_layer_idx"] == [1]
    for key, value in dict(mlp="relu2", mlp_width=100, norm_eps=1e-6).items():
        with pytest.raises(UserError, match=f"mamba_ssm cannot express model.{key}"):
            format_for_export(config(pattern="M-", **{key: value}), "mamba_ssm")


MEASURE_MEMORY = """
import sys
from pathlib import Path
from mamba2_megatron.interop.export import export

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

folder = Path(sys.argv[1])
export(folder / "small", folder / "warm")
before = peak()
for library in ("hf", "mamba_ssm"):
    export(folder / "large", folder / library, library=library, shard_bytes=10_000_000)
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.exhaustive
def test_memory_stays_far_below_the_model(tmp_path):
    save_checkpoint(scrambled(pattern="M"), tmp_path / "small")
    large = LanguageModel(config(pattern="M" * 32, d_model=512, head_dim=64))
    save_checkpoint(large, tmp_path / "large")
    command = [sys.executable, "-c", MEASURE_MEMORY, tmp_path]
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # as malloc treats real models' weights
    growth = int(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env).stdout)
    assert growth < sum(weight.nbytes for weight in large.parameters()) / 3
