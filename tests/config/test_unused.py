"""No setting is accepted and then ignored, and nothing sound is refused for it."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest

from mamba2_megatron.config.family import load_family
from mamba2_megatron.config.files import CONF_DIR
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.unused import log_moot_settings
from mamba2_megatron.errors import UserError

pytestmark = pytest.mark.usefixtures("warnings")

TWO_WARMUPS = ["optim.warmup_share=0.05", "optim.warmup_steps=20"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "unread_beside", "read_beside"),
    [
        ("model.attn_heads=4", "", "model.pattern=M*"),
        ("model.mlp=relu2", "", "model=tiny_hybrid"),
        ("model.d_state=8", "model.pattern=*-", ""),
        ("model.ablation.norm=false", "model.pattern=*-", ""),
        ("model.ablation.horizon=512", "", "model.ablation.feature_map=cosformer"),
        ("model.rotary_base=5e5", "model=hybrid_8b", "model=tiny_hybrid"),
        ("parallel.tp_chunks=2", "parallel.tp=2 parallel.tp_overlap=false", "parallel.tp=2"),
        ("optim.warmup_share=0.1", "optim.warmup_steps=20", ""),
        ("optim.min_lr=0.01", "", "optim.lr=0.1"),
        ("run.wandb.entity=lab", "", "run.wandb.project=mamba"),
        ("run.wandb.offline=true", "", "run.wandb.project=mamba"),
        ("checkpoint.keep=20", "checkpoint.every=0", ""),
        ("checkpoint.keep_every=100", "checkpoint.every=0", ""),
        ("checkpoint.every_minutes=5", "checkpoint.every=0", ""),
        ("guard.rollback_steps=3", "", "guard.spike_factor=2"),
        ("guard.max_rollbacks=1", "", "guard.spike_factor=2"),
        ("data.max_builtin_epochs=20", "data.train=web", ""),
    ],
)
def test_a_setting_is_refused_only_where_nothing_reads_it(
    setting, unread_beside, read_beside, warnings
):
    with pytest.raises(UserError, match=re.escape(f"{setting.partition('=')[0]} has no effect")):
        load_config([setting, *unread_beside.split()])
    load_config([setting, *read_beside.split()])
    assert not warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "moot"),
    [
        ("parallel.sp=true", "parallel.sp"),
        ("parallel.tp_overlap=false", "parallel.tp_overlap"),
        ("parallel.keep_gathered=false", "parallel.keep_gathered"),
        ("parallel=per_node", "parallel.shard_within"),
        ("run.profile_steps=[10,301]", "run.profile_steps"),
        ("model.pattern=*- train.recompute=selective", "train.recompute=selective"),
        ("train.stop_at=301", "train.stop_at"),
        ("checkpoint.keep_every=50000", "checkpoint.keep_every"),
        ("optim.warmup_steps=2000", "optim.lr"),
        ("optim.warmup_share=1 optim.min_lr=0", "optim.min_lr"),
        ("data.valid=held train.valid_every=0", "data.valid"),
        ("data.train=web train.valid_every=10", "train.valid_every"),
        ("model=tiny_hybrid experiment=miniature/mamba2_d64", "model.pattern"),
    ],
)
def test_a_setting_that_is_merely_moot_gets_one_line(overrides, moot, warnings):
    log_moot_settings(load_config(overrides.split()).for_ranks(1), world_size=1)
    assert [re.split("[, ]", line)[0] for line in warnings] == [moot]


def test_asking_for_nothing_is_no_mistake(warnings):
    load_config(["checkpoint.every=0", "checkpoint.every_minutes=null", "run.wandb.entity=null"])
    assert not warnings


def test_a_file_is_refused_unless_something_later_made_its_setting_moot(write, warnings):
    my = write("experiment/both.yaml", "optim:\n  warmup_share: 0.05\n  warmup_steps: 20\n")
    with pytest.raises(UserError, match=r"warmup_share, from .*both\.yaml, has no effect"):
        load_config(["experiment=both"], my)
    write("experiment/share.yaml", "optim:\n  warmup_share: 0.05\n")
    load_config(["experiment=share", "optim.warmup_steps=20"], my)
    assert len(warnings) == 1


def test_the_automatic_recipe_does_not_silently_undo_a_users_file(write):
    my = write("data/long.yaml", "seq_len: 4096\n")
    with pytest.raises(UserError, match=r"data\.seq_len, from .* because recipe=tiny sets it"):
        load_config(["data=long"], my)
    assert load_config(["data=long", "data.seq_len=4096"], my).data.seq_len == 4096


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "copy"),
    [("experiment/attention/00", "experiment/attention/00"), ("model/tiny", "model/mine")],
)
def test_a_copy_of_one_of_our_files_works(write, ours, copy):
    my = write(f"{copy}.yaml", (CONF_DIR / f"{ours}.yaml").read_text())
    found = load_config([copy.replace("/", "=", 1)], my)
    assert found.model == load_config([ours.replace("/", "=", 1)]).model


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["", "experiment=attention/00", "optim.warmup_steps=20"])
def test_a_runs_own_settings_load_again(write, overrides):
    config = load_config(overrides.split()).for_ranks(1)
    my = write("experiment/again.yaml", config.to_yaml())
    assert asdict(load_config(["experiment=again"], my)) == asdict(config)


def test_a_run_that_began_with_an_unread_setting_goes_on(warnings):
    Path("runs/tiny").mkdir(parents=True)
    Path("runs/tiny/config.yaml").write_text("optim:\n  warmup_share: 0.05\n  warmup_steps: 20\n")
    assert load_config(TWO_WARMUPS).optim.warmup_share == 0.05
    assert len(warnings) == 1
    with pytest.raises(UserError, match="has no effect"):
        load_config([*TWO_WARMUPS, "optim.warmup_share=0.2"])


@pytest.mark.slow
def test_one_command_line_serves_a_family_of_different_models(warnings):
    mamba, _ = load_family("miniature/*_d32", ["model.d_state=8"])
    assert mamba.config.model.d_state == 8
    assert warnings == [
        "model.d_state has no effect, because no layer of model.pattern=*- reads it."
    ]
