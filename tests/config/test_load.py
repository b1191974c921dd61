import re
import sys
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.config.files import CONF_DIR
from mamba2_megatron.config.limits import LIMITS
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.phases import Position, timeline
from mamba2_megatron.errors import UserError


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("+train.extra=1", "no setting train.extra"),
        ("model=mamba2_13m", "hybrid_8b, mamba2_130m, mamba2_1_3b"),
        ("optim.lr=abc", "optim.lr: Value 'abc'"),
        ("optim.lr=nan", "optim.lr must be 0 or more"),
        ("optim.warmup_share=100", "set optim.warmup_steps"),
        ("train.steps=0", "train.steps must be 1 or more"),
        ("train.micro_batch=5", "not a multiple of train.micro_batch=5"),
        ("train.precision=fp16", "one of auto, fp32, bf16, fp8"),
        ("run.allow_changes=optim.lr", "Put it in brackets: 'run.allow_changes=[...]'"),
        ("data.end_token=50256", "outside the model's vocabulary of 272"),
        ("model.head_dim=48", "model.head_dim is 48"),
        ("data.seq_len=0", "data.seq_len must be 1 or more"),
        ("data.train=[a=b]", "Put quotes"),
        ("parallel.tp=2", "does not divide the 1 rank"),
        ("checkpoint.keep=0", "checkpoint.keep must be 1 or more"),
        ("run.dir=", "run.dir is empty"),
        ("run.dir=runs/${now:%H}", "must not depend on the clock"),
        ("files", "KEY=VALUE"),
        ("run.dir=s3://bucket/run", "run.dir=s3://bucket/run is a URL"),
        ("run.dir=s3:/bucket/run", "is a URL"),
        ("run.allow_changes=[optim.rl]", "names optim.rl. There is no setting optim.rl. Did you"),
        ("run.profile_steps=[0,1]", "steps count from 1"),
        ("experiment=[pile_130m,pile_370m]", "name one file"),
        ("run.dir=~nobody-has-this-name/run", "no known home folder"),
        ("run.wandb.project=", "run.wandb.project is empty"),
        ("model.d_model=1000000000", "model.d_model is 1,000,000,000, and the limit is 65,536"),
        ("train.global_batch=10000000000", "and the limit is 1,048,576"),
        ("model=mamba2_130m train.global_batch=1000000", "x data.seq_len is 2,048,000,000"),
        pytest.param(f"model.pattern={'M' * 1025}", "is 1,025, and the limit is 1,024", id="deep"),
        ("parallel.tp=100000000000", "and the limit is 65,536"),
    ],
)
def test_a_mistake_is_named_with_its_fix(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(override.split()).for_ranks(1)


@pytest.mark.parametrize(
    ("model", "lr", "steps"),
    [
        ("130m", 3e-3, 4800),
        ("370m", 1.5e-3, 13500),
        ("780m", 1.25e-3, 29000),
        ("1_3b", 1e-3, 50000),
    ],
)
def test_a_preset_brings_the_papers_recipe(model, lr, steps):
    config = load_config([f"model=mamba2_{model}"])
    assert (config.optim.lr, config.train.steps, config.tokens_per_step) == (lr, steps, 2**19)
    assert config.run.dir == f"runs/mamba2_{model}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    sorted(
        path.stem
        for path in CONF_DIR.glob("model/*")
        if not path.stem.startswith(("tiny", "nemotron", "granite"))  # no models of the Pile
    ),
)
def test_every_preset_has_a_pile_experiment_of_300b_tokens(model, monkeypatch):
    monkeypatch.setenv("PILE", "/my corpus/pile")
    config = load_config([f"experiment=pile_{model.removeprefix('mamba2_')}"]).for_ranks(64)
    assert config.model == load_config([f"model={model}"]).model
    assert config.train.steps * config.tokens_per_step == pytest.approx(300e9, rel=1e-4)
    assert (config.data.train, config.data.valid) == (
        ["/my corpus/pile"],
        ["/my corpus/pile-valid"],
    )


@pytest.mark.parametrize(
    ("ranks", "overrides", "micro_batch"),
    [
        (1, [], 16),
        (4, ["train.global_batch=12"], 3),
        (2, ["parallel.pp=2"], 2),
        (1, ["model=mamba2_130m"], 8),
        (8, ["model=mamba2_2_7b"], 1),
    ],
)
def test_the_default_micro_batch_fits_the_layout_and_the_memory(ranks, overrides, micro_batch):
    assert load_config(overrides).for_ranks(ranks).train.micro_batch == micro_batch


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.text("a0 =,;:'\"$&*()[]é\\", min_size=1))
def test_paths_need_no_quoting(name):
    config = load_config([f"run.dir=runs/{name}", f"data.train=data/{name}"])
    assert (config.run.dir, config.data.train) == (f"runs/{name}", [f"data/{name}"])


def test_a_users_own_experiment_is_checked_too(tmp_path):
    (tmp_path / "experiment").mkdir()
    path = tmp_path / "experiment/mine.yml"
    (tmp_path / "experiment/._mine.yaml").write_bytes(b"\xff")  # as macOS leaves beside a copy
    text = "defaults:\n  - override /model: mamba2_370m\ntrain:\n  steps: 7\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")  # as Windows saves it
    config = load_config(["experiment=mine"], tmp_path)
    assert (config.train.steps, config.optim.lr, config.run.dir) == (7, 1.5e-3, "runs/mine")
    path.write_text(text.replace("steps", "stpes"))
    with pytest.raises(UserError, match=r"Did you mean train\.steps"):
        load_config(["experiment=mine"], tmp_path)
    path.write_text(text.replace("  steps", "\tsteps"))
    with pytest.raises(UserError, match=re.escape(f'"{path}", line 4')):
        load_config(["experiment=mine"], tmp_path)


def test_an_edited_copy_of_one_of_our_files_replaces_it(tmp_path):
    name = "experiment/pile_130m.yaml"
    (tmp_path / "experiment").mkdir()
    (tmp_path / name).write_text((CONF_DIR / name).read_text().replace("572205", "7"))
    assert load_config(["experiment=pile_130m"], tmp_path).train.steps == 7


def test_an_initial_model_sets_the_architecture_and_the_recipe():
    architecture = ModelConfig(d_model=1024)
    config = load_config(["train.init_from=x", "model.d_model=1024"], architecture=architecture)
    assert (config.model, config.optim.lr) == (architecture, 1.5e-3)
    for override in ("model.d_state=8", "model=tiny_hybrid"):
        with pytest.raises(UserError, match="Leave out the model settings"):
            load_config(["train.init_from=x", override], architecture=architecture)


def test_the_manual_has_every_limit():
    lines = (CONF_DIR.parent / "docs/configuration.md").read_text().splitlines()
    for limit, names in LIMITS.items():
        [line] = [line for line in lines if line.startswith(f"| {limit:,} |")]
        assert all(f"`{name}`" in line for name in names)


def test_the_manual_has_every_setting_of_the_trainer():
    page = (CONF_DIR.parent / "docs/configuration.md").read_text()
    config = asdict(load_config())
    for group in ("train", "optim", "run", "checkpoint", "guard"):
        for key in config[group]:
            assert f"`{group}.{key}" in page


@pytest.mark.parametrize("setting", ["run.tensorboard=true", "run.wandb.project=p"])
def test_a_missing_extra_fails_the_check_that_a_plan_makes(setting, monkeypatch):
    extra = re.findall(r"\w+", setting)[1]
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(UserError, match=f"launch/install.sh {extra}"):
        load_config([setting]).check(1)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_phase_states_a_rotary_base_only_if_there_is_one(fraction):
    config = load_config(["model=tiny_hybrid", f"model.rotary_fraction={fraction}"])
    assert ("rotary base" in str(timeline(config, Position())[0])) == bool(fraction)
