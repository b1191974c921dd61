import shutil
import signal
from dataclasses import asdict
from functools import partial

import pytest

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import check_changes
from tests.data.helpers import write_with_megatron
from tests.training import faults
from tests.training.runs import (
    SMALL,
    Launched,
    assert_same_run,
    column,
    rows,
    saved_steps,
    snapshot,
    train,
    wait_until,
)


def test_a_stopped_run_goes_on_with_the_same_bits(unbroken, run_dir):
    train(run_dir, "train.stop_at=3")
    assert saved_steps(run_dir) == [2, 3]
    train(run_dir)
    assert_same_run(run_dir, unbroken)
    assert "Nothing to do" in train(run_dir)
    assert_same_run(run_dir, unbroken)


def test_rows_after_the_checkpoint_and_a_torn_row_are_moved_aside(unbroken, halfway):
    with (halfway / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    train(halfway)
    assert_same_run(halfway, unbroken)
    assert len((halfway / "metrics.abandoned.jsonl").read_text().splitlines()) == 5


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (truncate, "model-00000.safetensors"),
        (flip_a_byte, "optimizer-00000.safetensors"),
        (lambda path: path.unlink(), "manifest.json"),
    ],
)
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(unbroken, halfway, damage, file):
    checkpoint = halfway / "checkpoints/step_000004"
    damage(checkpoint / file)
    damaged = sorted(snapshot(checkpoint).values())
    output = train(halfway)
    assert f"step_000004 is damaged: {file}" in output
    assert "Using step_000002 instead" in output
    assert sorted(snapshot(checkpoint.parent / "set_aside/step_000004.damaged").values()) == damaged
    assert_same_run(halfway, unbroken)


def test_with_no_good_checkpoint_the_run_stops_every_time(halfway):
    for shard in halfway.glob("checkpoints/*/model-*"):
        flip_a_byte(shard)
    before = snapshot(halfway / "checkpoints"), rows(halfway)
    for _ in range(2):
        output = train(halfway, expect=2)
        assert output.count("is damaged") == 2
        assert (snapshot(halfway / "checkpoints"), rows(halfway)) == before


def test_a_full_disk_is_explained_and_spares_earlier_checkpoints(unbroken, halfway):
    before = snapshot(halfway / "checkpoints")
    full = {0: partial(faults.limit_file_size, 100_000)}
    output = train(halfway, "checkpoint.keep=1", faults=full, expect=2)
    assert "could not save step 6" in output
    assert "Traceback" not in output
    assert snapshot(halfway / "checkpoints") == before
    train(halfway)
    assert_same_run(halfway, unbroken)


@pytest.mark.parametrize(
    "override",
    [
        "model.norm_eps=0.001",
        "data.seq_len=64",
        "data.reset_at_documents=True",
        "train.seed=1",
        "train.global_batch=8",
        "train.steps=9",
        "optim.lr=0.1",
        "optim.warmup_steps=3",
        "optim.weight_decay=0.5",
        "train.z_loss=0.001",
    ],
)
def test_a_change_is_named_unless_it_is_allowed(unbroken, override):
    saved = Manifest.read(unbroken / "checkpoints/step_000004")
    name, value = override.split("=")
    with pytest.raises(UserError, match=rf"(?s){name} was .*now {value}\n.*changes=\[{name}\]"):
        check_changes(saved, load_config([*SMALL, override]), saved.data)
    check_changes(saved, load_config([*SMALL, override, f"run.allow_changes=[{name}]"]), saved.data)


@pytest.mark.slow
def test_data_is_known_by_its_content_not_its_path(tmp_path, unbroken):
    def identity(name, tokens):
        write_with_megatron(tmp_path / name, [tokens])
        config = load_config([*SMALL, f"data.train=[{tmp_path / name}]"])
        return config, TrainingData(config.data, 0, 272).identity()

    builtin = Manifest.read(unbroken / "checkpoints/step_000004")
    saved = Manifest(4, builtin.config, identity("old", [1] * 99)[1], builtin.state)
    check_changes(saved, *identity("moved", [1] * 99))
    with pytest.raises(UserError, match=r"data\.train was"):
        check_changes(saved, *identity("old", [1] * 98 + [2]))
    with pytest.raises(UserError, match=r"data\.tokenizer was"):
        check_changes(builtin, *identity("old", [1] * 99))


def test_a_refusal_changes_nothing_and_consent_keeps_the_place_in_the_data(halfway):
    changes = "train.steps=6", "train.global_batch=2", "data.seq_len=64"
    before = snapshot(halfway)
    assert "train.global_batch was 4, and is now 2" in train(halfway, *changes, expect=2)
    assert snapshot(halfway) | {halfway / ".lock": 0} == before | {halfway / ".lock": 0}

    planned = column(halfway, "lr")[4]
    output = train(halfway, *changes, "run.allow_changes=[train,data.seq_len]")
    assert f"jumps at step 5, from {planned:.4g} to {column(halfway, 'lr')[4]:.4g}" in output
    assert column(halfway, "samples") == [4, 8, 12, 16, 10, 12]  # 16 of 32 tokens are 8 of 64


def test_no_consent_lets_a_resume_pass_for_a_start_from_other_weights(unbroken):
    saved = Manifest.read(unbroken / "checkpoints/step_000004")
    config = load_config([*SMALL, "train.init_from=base", "run.allow_changes=[train.init_from]"])
    with pytest.raises(UserError, match=r"another run\.dir.*leave out train\.init_from\.$"):
        check_changes(saved, config, saved.data)
    saved.config["train"]["init_from"] = "first"
    with pytest.raises(UserError, match=r"set train\.init_from=first\.$"):
        check_changes(saved, config, saved.data)


@pytest.mark.slow
def test_a_run_remembers_where_it_began_through_a_resume_that_does_not_say(unbroken, run_dir):
    train(run_dir, f"train.init_from={unbroken}", "train.stop_at=1")
    train(run_dir, "train.stop_at=2")
    assert "Resuming from" in train(run_dir, f"train.init_from={unbroken}", "train.stop_at=3")


def test_no_consent_hands_one_optimizers_state_to_another(unbroken):
    saved = Manifest.read(unbroken / "checkpoints/step_000004")
    saved.config["optim"]["name"] = "lion"
    config = load_config([*SMALL, "run.allow_changes=[optim]"])
    with pytest.raises(UserError, match=r"(?s)optim\.name was lion.*train\.init_from="):
        check_changes(saved, config, saved.data)


def test_weights_need_consent_but_their_order_in_the_list_does_not(tmp_path):
    a, b = (write_with_megatron(tmp_path / str(token), [[token] * 99]) for token in (1, 2))

    def launch(sources, *overrides):
        config = load_config([*SMALL, f"data.train={sources}", *overrides])
        return config, TrainingData(config.data, 0, 272).identity()

    config, identity = launch([3, a, 1, b])
    saved = Manifest(4, asdict(config), identity, {})
    check_changes(saved, *launch([0.25, b, 0.75, a]))
    with pytest.raises(UserError, match=r"data\.weights was 0\.25 of .*2, .* now 0\.75 of .*2, "):
        check_changes(saved, *launch([3, b, 1, a]))
    for consent in ("data.weights", "data.train"):
        check_changes(saved, *launch([3, b, 1, a], f"run.allow_changes=[{consent}]"))
    with pytest.raises(UserError, match=r"data\.train was"):
        check_changes(saved, *launch([a], "run.allow_changes=[data.weights]"))


@pytest.mark.parametrize("override", ["model.d_state=32", "model.pattern=M"])
def test_consent_cannot_reshape_or_drop_weights(unbroken, override):
    saved = Manifest.read(unbroken / "checkpoints/step_000004")
    config = load_config([*SMALL, override, "run.allow_changes=[model]"])
    with pytest.raises(UserError, match=rf"(?s){override.split('=')[0]} was .*its config\.yaml"):
        check_changes(saved, config, saved.data)


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(unbroken, run_dir):
    first = Launched(run_dir, faults={0: partial(faults.stall, 4)})
    try:
        wait_until(lambda: len(rows(run_dir)) == 3)
        assert f"in use by process {first.processes[0].pid}" in train(run_dir, expect=2)
        assert len(rows(run_dir)) == 3
    finally:
        first.kill()
    train(run_dir)
    assert_same_run(run_dir, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_stops(run_dir, number):
    train(run_dir, faults={0: partial(faults.send_signal, 3, number)}, expect=75)
    assert saved_steps(run_dir) == [2, 3]


def test_an_interrupted_run_that_saves_nothing_does_not_ask_to_be_requeued(run_dir):
    fault = {0: partial(faults.send_signal, 1, signal.SIGUSR1)}
    assert "saved nothing" in train(run_dir, "checkpoint.every=0", faults=fault, expect=2)


def test_one_checkpoint_alone_resumes_in_a_new_folder(unbroken, run_dir):
    shutil.copytree(unbroken / "checkpoints/step_000006", run_dir / "checkpoints/step_000006")
    train(run_dir)
    assert column(run_dir, "loss") == column(unbroken, "loss")[6:]
