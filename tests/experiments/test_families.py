"""The experiments in conf/ are the paper's, and each of them trains."""

import math
import re

import pytest

from mamba2_megatron.config.family import load_family, member_names
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import parameter_count
from tests.marks import exhaustive
from tests.training.runs import ROOT, column, train

ABLATIONS = [n for family in ("attention", "block", "heads", "maps") for n in member_names(family)]
# The other counts of attention layers run the same code as attention/06.
ALIKE = [name for name in ABLATIONS if re.fullmatch(r"attention/(?!06)\d+", name)]
# Each keeps its layers and its variant.
NARROW = (
    *("model.d_model=32", "model.vocab_size=272", "model.head_dim=8", "model.d_state=16"),
    *("model.attn_heads=2", "model.attn_head_dim=8", "model.mlp_width=32"),
    *("data=builtin", "data.seq_len=16", "train.global_batch=2", "train.steps=4"),
    *("train.valid_every=0", "checkpoint.every=0"),
)
MILLIONS_IN_THE_PAPER = {
    "block/sequential": 129.3,
    "block/sequential_norm": 129.3,
    "block/parallel": 126.5,
    "block/parallel_norm": 126.5,
    "heads/multi_value": 126.5,
    "heads/multi_query": 126.5,
    "heads/multi_key": 126.5,
    "heads/multi_head": 127.6,
    "heads/multi_state": 129.6,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(n for n in ABLATIONS if n not in ALIKE), *exhaustive(*ALIKE)])
def test_an_ablation_trains(name, tmp_path):
    train(tmp_path, f"experiment={name}", base=NARROW)
    losses = column(tmp_path, "loss")
    assert losses[0] == pytest.approx(math.log(272), abs=0.2)
    assert losses[-1] < losses[0]
    assert not any(column(tmp_path, "skipped"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["attention", "block", "heads", "maps"])
def test_a_familys_members_are_different_models_of_one_size_and_recipe(family):
    configs = {member.name: member.config for member in load_family(family)}
    assert len({repr(config.model) for config in configs.values()}) == len(configs)
    assert len({repr((c.data, c.optim, c.train.steps)) for c in configs.values()}) == 1
    sizes = {name: parameter_count(config.model) / 1e6 for name, config in configs.items()}
    assert max(sizes.values()) < 1.035 * min(sizes.values())
    for name in sizes.keys() & MILLIONS_IN_THE_PAPER:
        assert sizes[name] == pytest.approx(MILLIONS_IN_THE_PAPER[name], abs=0.15)
    for name in filter(re.compile(r"attention/\d").match, configs):
        pattern = configs[name].model.pattern
        assert (len(pattern), pattern.count("*")) == (48, int(name[-2:]))
        assert "**" not in pattern


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "width", "layers", "heads", "steps", "lr"),
    [
        ("125m", 768, 12, 12, 4800, 3e-3),
        ("350m", 1024, 24, 16, 13500, 1.5e-3),
        ("760m", 1536, 24, 16, 29000, 1.25e-3),
        ("1_3b", 2048, 24, 32, 50000, 1e-3),
    ],
)
def test_the_scaling_runs_follow_the_papers_table(size, width, layers, heads, steps, lr):
    mamba, transformer = (member.config for member in load_family(f"scaling/*_{size}"))
    assert (mamba.model.pattern, transformer.model.pattern) == ("MM" * layers, "*-" * layers)
    assert transformer.model.query_heads == heads
    for config in mamba, transformer:
        assert (config.model.d_model, config.train.steps, config.optim.lr) == (width, steps, lr)
        assert config.tokens_per_step == 2**19
    counts = parameter_count(mamba.model), parameter_count(transformer.model)
    assert counts[0] == pytest.approx(counts[1], rel=0.05)


def test_a_misspelt_member_is_answered_with_the_members():
    with pytest.raises(UserError, match="maps/relu, maps/relu_denominator"):
        load_config(["experiment=maps/rleu"])


def test_the_manual_names_every_ablation():
    page = (ROOT / "docs/experiments.md").read_text()
    assert not [name for name in ABLATIONS if f"`{name.partition('/')[2]}`" not in page]
