from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mamba2_megatron.config.load import CONF_DIR, load_config
from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import flops_per_token, param_specs, parameter_count
from tests.parallel.jobs import HYBRID

PARAMETERS = {
    # Those of the released models.
    "mamba2_130m": 128_989_632,
    "mamba2_370m": 368_346_624,
    "mamba2_780m": 780_161_280,
    "mamba2_1_3b": 1_343_757_312,
    "mamba2_2_7b": 2_702_599_680,
    "mamba2_attn_2_7b": 2_697_590_880,
    "nemotron_3_nano_4b": 3_973_556_832,
    "nemotron_3_nano_30b": 31_577_937_344,
    "granite_4_h_tiny": 6_939_037_248,
    # These hold a preset still, since checkpoints depend on it.
    "mamba2_mlp_2_7b": 2_674_042_880,
    "mamba2_mlp_attn_2_7b": 2_618_044_480,
    "transformerpp_2_7b": 2_666_457_600,
    "hybrid_8b": 6_969_324_544,
    "tiny": 130_080,
    "tiny_hybrid": 160_048,
    "tiny_moe": 210_736,
}


@pytest.mark.parametrize("preset", sorted(path.stem for path in CONF_DIR.glob("model/*.yaml")))
def test_parameter_count(preset):
    config = load_config([f"model={preset}"]).model
    with torch.device("meta"):
        built = sum(p.numel() for p in LanguageModel(config).parameters())
    assert built == parameter_count(config) == PARAMETERS[preset]


@pytest.mark.parametrize("preset", ["tiny", "tiny_hybrid"])
@pytest.mark.parametrize("groups", [1, 4])
def test_the_tiny_presets_fit_four_ranks_on_any_axis(preset, groups):
    config = load_config([f"model={preset}", f"model.n_groups={groups}"]).model
    config.check()
    for axis in ("tp", "cp", "pp"):
        assert not Job(config, 4, 128, 16, 1).unsupported_reason(
            ParallelConfig(**{axis: 4}, sp=True)
        )


def test_checkpoint_names_and_shapes_never_change():
    config = replace(HYBRID, pattern="M*-", tie_embeddings=False)
    shapes = {part.name.replace("layers.", ""): part.shape for part in param_specs(config)}

    def parts(name, rows, *rest):
        return {f"{name}.{part}": (count, *rest) for part, count in rows.items()}

    xBC, qkv = {"x": 64, "B": 8, "C": 8}, {"q": 32, "k": 16, "v": 16}
    assert shapes == {
        **dict.fromkeys(["embedding.weight", "lm_head.weight"], (104, 32)),
        **dict.fromkeys(
            ["0.norm.weight", "1.norm.weight", "2.norm.weight", "norm_f.weight"], (32,)
        ),
        **parts("0.mixer.in_proj.weight", {"z": 64, **xBC, "dt": 8}, 32),
        **parts("0.mixer.conv1d.weight", xBC, 1, 4),
        **parts("0.mixer.conv1d.bias", xBC),
        **parts("0.mixer", {"dt_bias": 8, "A_log": 8, "D": 8, "norm.weight": 64}),
        "0.mixer.out_proj.weight": (32, 64),
        **parts("1.mixer.in_proj.weight", qkv, 32),
        **parts("1.mixer.conv1d.weight", qkv, 1, 4),
        **parts("1.mixer.conv1d.bias", qkv),
        "1.mixer.out_proj.weight": (32, 32),
        **parts("2.mixer.in_proj.weight", {"up": 48, "gate": 48}, 32),
        "2.mixer.out_proj.weight": (32, 48),
    }


def test_flops_are_the_projections_and_the_mixing():
    T = 16
    with FlopCounterMode(display=False) as counter:
        LanguageModel(HYBRID)(torch.zeros(1, T, dtype=torch.long)).sum().backward()
    projections = counter.get_flop_counts()["Global"][torch.ops.aten.mm] // T
    states, attention = 2 * 64 * 8, 2 * 32 * T // 2  # update and read; scores and values
    assert flops_per_token(HYBRID, T) == projections + 6 * (2 * states + attention)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pattern": "MA"}, r"model.pattern .* \* for attention"),
        ({"pattern": ""}, "model.pattern"),
        ({"d_model": 0}, "model.d_model is 0. It must be above zero"),
        ({"norm_eps": float("nan")}, "model.norm_eps"),
        ({"attn_conv": -1}, "model.attn_conv .* zero or more"),
        ({"attn_conv": 1}, "model.attn_conv"),
        ({"d_conv": 1}, "model.d_conv"),
        ({"head_dim": 24}, "model.head_dim .* 64 channels.* 8, 16, 32"),
        ({"n_groups": 3}, "model.n_groups .* 8 Mamba-2 heads.* 1, 2, 4"),
        ({"attn_kv_heads": 3}, "model.attn_kv_heads"),
        ({"attn_head_dim": 24}, "model.attn_head_dim .* does not divide"),
        ({"attn_head_dim": 4}, "multiple of 8"),
        ({"rotary_fraction": 0.3}, "model.rotary_fraction"),
        ({"rotary_fraction": 2}, "model.rotary_fraction"),
        ({"mlp": "gelu"}, "swiglu or relu2"),
    ],
    ids=str,
)
def test_an_impossible_shape_is_refused_by_name(changes, message):
    with pytest.raises(UserError, match=message):
        replace(HYBRID, **changes).check()
