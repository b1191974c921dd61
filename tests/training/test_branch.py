"""`train.branch_from`."""

import json
import shutil

import pytest

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.cli.main import main
from mamba2_megatron.cli.train import load_settings
from mamba2_megatron.plotting.history import read_histories
from tests.checkpoint.test_format_1 import FIXTURE, LOSSES
from tests.training.runs import assert_same_tensors, column, rows, snapshot, train
from tests.training.watched_runs import SPECK, counting, inspected_tokens, watch

pytestmark = pytest.mark.slow

WSD = *SPECK, "optim.schedule=wsd", "optim.decay_share=0.5", "optim.warmup_steps=2", "optim.lr=0.02"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the token files a and b, and a parent that was saved at steps 4 and 8 of its 20."""
    home = tmp_path_factory.mktemp("home")
    counting(home / "b", 1000)
    data = f"data.train={counting(home / 'a', 0)}"
    fed, _ = watch(home / "parent", data, "train.stop_at=8", "checkpoint.every=4", base=WSD)
    (home / "fed.json").write_text(json.dumps(fed))
    return home


def at(home, step):
    return f"train.branch_from={home}/parent/checkpoints/step_{step:06d}"


def test_a_cooldown_equals_the_run_that_was_planned_short(home, run_dir, tmp_path):
    before = snapshot(home / "parent")
    short = tmp_path / "short"
    train(short, f"data.train={home}/a", "train.steps=10", base=WSD)
    output = train(run_dir, at(home, 4), "train.steps=10", base=())
    assert "jumps" not in output
    assert_same_tensors(run_dir, short)
    for key in ("step", "loss", "lr", "tokens", "samples"):
        assert column(run_dir, key) == column(short, key)[4:]
    assert snapshot(home / "parent") == before

    [parent] = json.loads((run_dir / "run.json").read_text())["parents"]
    assert (parent["checkpoint"], parent["step"]) == (at(home, 4).partition("=")[2], 4)
    assert Manifest.read(run_dir / "checkpoints/step_000010").parents == [parent]
    [history] = read_histories([run_dir])
    assert history.is_finished
    assert main(["plot", str(run_dir), str(short), f"--output={tmp_path / 'plot.png'}"]) == 0


def test_a_branch_with_another_mix_and_layout_repeats_nothing_and_outlives_its_parent(
    home, run_dir, tmp_path, capsys
):
    parent = shutil.copytree(home / "parent", tmp_path / "parent")
    settings = f"train.branch_from={parent}", f"data.train=[{home}/b,{home}/a]", "train.steps=12"
    fed, _ = watch(run_dir, *settings, "train.global_batch=8", "train.stop_at=9", base=(), ranks=2)
    shutil.rmtree(parent)
    fed += watch(run_dir, *settings, base=())[0]
    fed = json.loads((home / "fed.json").read_text()) + fed
    assert [len(batch) for batch in fed] == [4] * 8 + [8] * 4
    assert len({row[0] for batch in fed for row in batch}) == 64
    assert inspected_tokens(capsys, run_dir, range(1, 13)) == fed


def test_a_checkpoint_of_format_1_branches_from_two_ranks_to_one(run_dir, capsys):
    before = snapshot(FIXTURE)
    settings = f"train.branch_from={FIXTURE}/run", f"data.train={FIXTURE}/times", "train.stop_at=6"
    fed, _ = watch(run_dir, *settings, base=())
    assert column(run_dir, "loss") == pytest.approx(LOSSES[3:], rel=1e-4)
    assert inspected_tokens(capsys, run_dir, range(4, 7)) == fed
    assert snapshot(FIXTURE) == before


def test_a_branch_that_begins_inside_its_decay_is_told_how_to_avoid_the_jump(home, run_dir):
    output = train(run_dir, at(home, 8), "train.steps=10", base=())
    assert "To begin the decay here, set optim.decay_share=0.2." in output


def test_a_branch_has_its_parents_settings_but_for_those_that_are_given(home):
    config = load_settings([at(home, 4), "optim.weight_decay=0", "recipe=125m"])
    assert (config.model.d_model, config.optim.schedule) == (8, "wsd")
    assert (config.optim.weight_decay, config.train.global_batch) == (0, 256)
    assert config.data.train == [f"{home}/a"]
    assert (config.train.stop_at, config.checkpoint.every) == (None, 1000)


def test_a_branch_takes_over_the_phases_that_are_still_to_come(home, run_dir, tmp_path):
    phases = "train.phases=[{at_tokens:64,global_batch:8},{at_tokens:192,seq_len:16}]"
    parent = tmp_path / "parent"
    train(parent, f"data.train={home}/a", phases, "train.steps=6", base=WSD)
    train(run_dir, f"train.branch_from={parent}/checkpoints/step_000002", base=())
    assert column(run_dir, "loss") == column(parent, "loss")[2:]
    assert_same_tensors(run_dir, parent)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=4", "is at step 4, and train.steps is 4"),
        ("model.d_state=8", "model.d_state was 4, and is now 8"),
        ("model.norm_eps=0.1", "'run.allow_changes=[model.norm_eps]'"),
        ("data=builtin", "data.tokenizer was"),
        ("train.init_from=other", "Give only one"),
        ("run.dir={home}/parent", "choose another run.dir"),
        ("run.dir={home}/parent/checkpoints/step_000004/x", "Choose a run.dir outside it"),
        ("train.branch_from={home}/a", "train.branch_from: There is no checkpoint"),
    ],
)
def test_what_a_branch_cannot_do_is_refused(home, run_dir, override, message):
    before = snapshot(home)
    assert message in train(run_dir, at(home, 4), override.format(home=home), base=(), expect=2)
    assert snapshot(home) == before
    assert rows(run_dir) == []
