import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mamba2_megatron import load_model
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.formats import MambaSsm
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.model.size import parameter_count
from tests.interop.models import assert_same_model, random_tokens, scrambled

pytest.importorskip("transformers", "5.23", reason="older ones normalise groups wrongly")

COMMON = dict(vocab_size=272, hidden_size=32)
PAIRS = dict(num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
MAMBA2 = dict(num_hidden_layers=2, num_heads=8, head_dim=8, state_size=8, chunk_size=16)
NEMOTRON = dict(mamba_num_heads=6, mamba_head_dim=12, n_groups=2, ssm_state_size=8, chunk_size=16)
NEMOTRON |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, intermediate_size=48)
NEMOTRON_EXPERTS = dict(n_routed_experts=6, num_experts_per_tok=3, routed_scaling_factor=2.5)
NEMOTRON_EXPERTS |= dict(moe_intermediate_size=24, moe_shared_expert_intermediate_size=40)
GRANITE = PAIRS | dict(layer_types=["mamba", "attention"], shared_intermediate_size=40)
GRANITE |= dict(num_key_value_heads=2, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=16)
GRANITE |= dict(embedding_multiplier=3, residual_multiplier=0.22, logits_scaling=6)
GRANITE |= dict(attention_multiplier=0.7)
THEIRS = {
    "mamba2": ("mamba2", MAMBA2),
    "mamba2-tied": ("mamba2", MAMBA2 | dict(n_groups=1, tie_word_embeddings=True)),
    "llama": ("llama", PAIRS),
    "bamba": (
        "bamba",
        PAIRS
        | dict(
            num_key_value_heads=2,
            attn_layer_indices=[1],
            mamba_n_heads=4,
            mamba_d_state=8,
            mamba_chunk_size=16,
        ),
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | dict(hybrid_override_pattern="M*-")),
    "nemotron_h-sparse": (
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS | dict(hybrid_override_pattern="ME*-E"),
    ),
    "nemotron_h-latent": (
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS | dict(hybrid_override_pattern="M*E", moe_latent_size=16),
    ),
    "granite": (
        "granitemoehybrid",
        GRANITE | dict(num_local_experts=0, position_embedding_type="rope"),
    ),
    "granite-sparse": (
        "granitemoehybrid",
        GRANITE | dict(num_local_experts=6, num_experts_per_tok=3, tie_word_embeddings=True),
    ),
}


def their_config(name):
    kind, settings = THEIRS[name]
    return transformers.AutoConfig.for_model(kind, **COMMON, **settings)


@torch.no_grad()
def saved_by_transformers(name, folder, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(their_config(name)).eval()
    routers_biases = [t for name, t in model.named_buffers() if name.endswith("correction_bias")]
    for weight in (*model.parameters(), *routers_biases):
        weight += torch.randn_like(weight) * weight.shape[-1] ** -0.5
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return model.float()


def all_tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def edit_settings(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", THEIRS)
def test_what_transformers_saved_is_the_same_function_and_goes_back(tmp_path, name):
    theirs, tokens = saved_by_transformers(name, tmp_path / "in"), random_tokens(1, 200)
    torch.testing.assert_close(
        load_model(tmp_path / "in")(tokens), theirs(tokens).logits, rtol=0, atol=1e-4
    )
    export(tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(
        all_tensors(tmp_path / "out"), all_tensors(tmp_path / "in"), rtol=0, atol=0
    )


def test_dtypes(tmp_path):
    theirs = saved_by_transformers("mamba2", tmp_path, torch.bfloat16)
    assert load_model(tmp_path).lm_head.weight.equal(theirs.lm_head.weight)
    narrow = load_model(tmp_path, dtype=torch.bfloat16)
    assert narrow(random_tokens(1, 3)).dtype == torch.bfloat16
    assert narrow.layers[0].mixer.dt_bias.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mamba2", {"model_type": "mamba"}),
        ("mamba2", {"use_bias": True}),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}),
        ("mamba2", {"hidden_act": "gelu"}),
        ("mamba2", {"hidden_size": "32"}),
        ("mamba2", {"num_hidden_layers": 0}),
        ("mamba2", {"tie_word_embeddings": True}),
        ("mamba2", {"quantization_config": {"bits": 4}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}),
        ("llama", {"rope_scaling": {"type": "linear"}}),
        ("llama", {"attention_bias": True}),
        ("bamba", {"mamba_conv_bias": False}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mamba1", "mlp"]}),
        ("nemotron_h", {"sliding_window": 16}),
        ("nemotron_h", {"intermediate_size": [48]}),
        ("nemotron_h-sparse", {"n_group": 2}),
        ("nemotron_h-sparse", {"norm_topk_prob": False}),
        ("nemotron_h-sparse", {"n_shared_experts": 2}),
        ("granite", {"position_embedding_type": "alibi"}),
        ("granite", {"layer_types": ["mamba"]}),
        ("granite", {"mamba_proj_bias": True}),
        ("granite", {"rope_parameters": {"rope_type": "yarn"}}),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(tmp_path, name, changes):
    if "tie_word_embeddings" in changes:  # only the weights show that this is wrong
        saved_by_transformers(name, tmp_path)
    else:
        their_config(name).save_pretrained(tmp_path)
    edit_settings(tmp_path, changes)
    with pytest.raises(UserError) as caught:
        load_model(tmp_path)
    assert next(iter(changes)) in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"backbone\.layers\.1\..*has no place"),
        ({"num_hidden_layers": 3}, r"backbone\.layers\.2\..*have none"),
        ({"num_hidden_layers": 10**6}, "1,000,000 layers"),
        ({"state_size": 16}, r"in_proj\.weight of shape"),
    ],
)
def test_weights_must_fit_their_settings(tmp_path, changes, message):
    saved_by_transformers("mamba2", tmp_path)
    edit_settings(tmp_path, changes)
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_damaged_files_are_named_and_edited_ones_load(tmp_path):
    saved_by_transformers("llama", tmp_path)
    expected, path = load_model(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_same_model(load_model(tmp_path), expected)
    shard = min(tmp_path.glob("*.safetensors"))
    for damage in (lambda: os.truncate(shard, shard.stat().st_size - 1), shard.unlink):
        damage()
        with pytest.raises(UserError, match=shard.name):
            load_model(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_loads_as_weights_only(exported, tmp_path):
    ours = scrambled(pattern="M")
    path = exported(ours, library="mamba_ssm") / "pytorch_model.bin"
    weights = torch.load(path)
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    assert_same_model(load_model(path.parent), ours)
    torch.save(weights | {"extra": MakesAFolder(tmp_path / "ran")}, path)
    with pytest.raises(UserError, match="more than weights"):
        load_model(path.parent)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        (dict(pattern="M*"), "model.layers.0.shared_mlp.output_linear.weight"),
        (dict(pattern="*-", mlp="relu2", rotary_fraction=0.0), "lm_head.weight"),
        (dict(pattern="*E", moe=MoeConfig(router="softmax")), "only the shared expert's zeros"),
    ],
)
def test_fillers_and_copies_that_have_changed_are_kept(exported, settings, changed):
    ours = scrambled(**settings)
    folder = exported(ours)
    tensors = {name: t.clone() for name, t in all_tensors(folder).items()}
    for name in tensors:
        if name == changed or not tensors[name].any():
            tensors[name] += torch.randn_like(tensors[name]) / 3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    theirs, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), random_tokens(1, 9)
    torch.testing.assert_close(load_model(folder)(tokens), theirs(tokens).logits, rtol=0, atol=1e-4)
    assert not torch.allclose(ours(tokens), theirs(tokens).logits, atol=0.01)


RELEASED = dict(d_model=2560, n_layer=64, vocab_size=50277, pad_vocab_size_multiple=16)
ATTENTION = dict(num_heads=30, head_dim=128, d_conv=4, rotary_emb_dim=64)
ATTENTION |= dict(causal=True, qkv_proj_bias=False, out_proj_bias=False)
RELEASED_HYBRID = RELEASED | dict(
    ssm_cfg={"layer": "Mamba2"}, attn_layer_idx=[9, 18, 27, 36, 45, 56], attn_cfg=ATTENTION
)


def test_the_released_models_have_the_papers_sizes():
    pure = MambaSsm().read(Settings(RELEASED | {"ssm_cfg": {"layer": "Mamba2"}}))
    assert parameter_count(pure) == 2_702_599_680
    assert parameter_count(MambaSsm().read(Settings(RELEASED_HYBRID))) == 2_697_590_880


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("ssm_cfg", "layer", None),
        ("ssm_cfg", "norm_before_gate", True),
        ("ssm_cfg", "D_has_hdim", True),
        ("ssm_cfg", "dt_limit", [0, 1]),
        ("attn_cfg", "causal", None),
        ("attn_cfg", "rotary_emb_interleaved", True),
        ("attn_cfg", "softmax_scale", 1.0),
    ],
)
def test_mamba_ssm_settings_are_refused_by_name(section, key, value):
    settings = RELEASED_HYBRID | {section: RELEASED_HYBRID[section] | {key: value}}
    with pytest.raises(UserError, match=rf"{section}\.{key} is"):
        MambaSsm().read(Settings(settings))


def test_a_hub_name_fetches_one_kind_of_weights_and_no_code(exported, tmp_path, monkeypatch):
    ours, requests = scrambled(pattern="M*", attn_conv=2), []
    remote, cache = exported(ours, shard_bytes=50_000), tmp_path / "cache"
    (remote / "pytorch_model.bin").write_text("a second copy")
    cache.mkdir()

    def snapshot_download(name, allow_patterns):
        requests.append(name)
        for path in [path for pattern in allow_patterns for path in remote.glob(pattern)]:
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    for mistyped in ("out/missing", "missing", "./a/b", "a/b/c", str(tmp_path / "missing")):
        with pytest.raises(UserError, match="does not exist"):
            load_model(mistyped)
    assert not requests
    assert_same_model(load_model("owner/model"), ours)
    assert not [*cache.glob("*.bin"), *cache.glob("*.py")]
