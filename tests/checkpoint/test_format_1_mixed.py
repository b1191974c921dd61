"""format_1_mixed/ is a run on three sources, by the release of format 1. Never regenerate it.

It doubled its batch after step 6, rolled back from step 15 to 12, saved step 16, and was killed
after step 17. steps.jsonl has what that release read at each step, and its loss, up to step 24.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.training_data import TrainingData
from tests.data.helpers import jsonl, prepare, read_texts, write
from tests.training import faults
from tests.training.runs import column, snapshot
from tests.training.watched_runs import inspected_tokens, refusal, watch

FIXTURE = Path(__file__).with_name("format_1_mixed")
STEPS = [json.loads(line) for line in (FIXTURE / "steps.jsonl").read_text().splitlines()]
BATCHES = [step["tokens"] for step in STEPS]
MIX = [0.6, "sums", 0.3, "squares", 0.1, "halves"]
SETTINGS = (
    *("model.pattern=M", "model.d_model=8", "model.vocab_size=258", "model.d_state=4"),
    *("model.head_dim=8", "data.seq_len=8", "train.steps=24", "train.seed=3", "optim.lr=0.05"),
    "train.global_batch=4",
)


@pytest.fixture
def run_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "old"))
    return tmp_path / "old/run"


def sources(*entries):
    paths = [str(Path(entry).absolute()) if isinstance(entry, str) else entry for entry in entries]
    return f"data.train={json.dumps(paths)}"


def flat(batches):
    return [tuple(row) for batch in batches for row in batch]


def test_a_new_run_has_the_order_of_that_release(run_dir):
    data = TrainingData(DataConfig(MIX, seq_len=8), seed=3, vocab_size=258)
    assert flat([data.read(range(36)).tokens.tolist()]) == flat(BATCHES[:12])
    assert flat([data.read(range(48, 96)).tokens.tolist()]) == flat(BATCHES[12:])


def test_inspect_shows_the_steps_that_the_folder_proves(run_dir, capsys):
    before = snapshot(run_dir)
    for checkpoint in run_dir.glob("checkpoints/step_*"):
        open_checkpoint(checkpoint).verify()
    assert inspected_tokens(capsys, run_dir, range(6, 18)) == BATCHES[5:17]
    # Retention has removed a checkpoint before step 6, from which a resume may have changed things.
    assert "--assume-unchanged" in refusal(capsys, run_dir, 5)
    assert inspected_tokens(capsys, run_dir, range(1, 6), "--assume-unchanged") == BATCHES[:5]
    assert "none of step 18" in refusal(capsys, run_dir, 18)
    checkpoint = run_dir / "checkpoints/step_000012"
    assert inspected_tokens(capsys, checkpoint, [12]) == [BATCHES[11]]
    assert "does not tell" in refusal(capsys, checkpoint, 11)
    assert snapshot(run_dir) == before


def test_steps_after_the_last_checkpoint_follow_the_settings_of_the_last_launch(run_dir, capsys):
    path = run_dir / "config.yaml"
    config = yaml.safe_load(path.read_text())
    config["data"]["train"] = [1, "halves", 1, "sums"]
    path.write_text(yaml.safe_dump(config))
    # That release read as if the run had always had the new mix.
    data = TrainingData(DataConfig(config["data"]["train"], seq_len=8), seed=3, vocab_size=258)
    expected = [BATCHES[15], data.read(range(64, 68)).tokens.tolist()]
    assert inspected_tokens(capsys, run_dir, [16, 17]) == expected


@pytest.mark.slow
def test_a_rollback_may_reach_a_checkpoint_of_format_1(run_dir, capsys):
    overrides = sources(*MIX), "guard.spike_factor=1.5", "guard.rollback_steps=3"
    wreck = partial(faults.wreck_weights, {1})
    batches, output = watch(run_dir, *overrides, "train.stop_at=18", base=SETTINGS, fault=wreck)
    assert "at step 18. Rolled back to step 12" in output
    assert batches == BATCHES[16:]
    assert inspected_tokens(capsys, run_dir, range(6, 19)) == BATCHES[5:12] + BATCHES[18:]
    assert inspected_tokens(capsys, run_dir, range(13, 19), "--rollbacks=1") == BATCHES[12:18]


def test_with_no_checkpoint_nothing_proves_what_the_files_held(run_dir, capsys):
    shutil.rmtree(run_dir / "checkpoints")
    assert "--assume-unchanged" in refusal(capsys, run_dir, 17)
    assert inspected_tokens(capsys, run_dir, range(1, 18), "--assume-unchanged") == BATCHES[:17]
    config = run_dir / "config.yaml"
    config.write_text(config.read_text().replace("seq_len: 8", "seq_len: 4"))
    assert "does not tell" in refusal(capsys, run_dir, 3, "--assume-unchanged")


@pytest.mark.slow
def test_a_run_in_format_1_goes_on_with_the_same_batches_from_sources_prepared_again(
    run_dir, tmp_path, capsys
):
    texts = write(tmp_path / "sums.jsonl", jsonl(read_texts("sums")))
    prepare("sums", texts, "--overwrite")
    overrides = sources(*MIX), "checkpoint.every=2", "checkpoint.keep=1"
    first, output = watch(run_dir, *overrides, "train.stop_at=20", base=SETTINGS)
    assert "with a change" not in output
    second, _ = watch(run_dir, *overrides, base=SETTINGS)
    assert first + second == BATCHES[16:]
    assert column(run_dir, "loss") == pytest.approx([step["loss"] for step in STEPS], rel=1e-4)
    assert json.loads((run_dir / "run.json").read_text())["format_version"] == 2

    for checkpoint in sorted(run_dir.glob("checkpoints/step_*"))[:-1]:
        shutil.rmtree(checkpoint)
    assert inspected_tokens(capsys, run_dir, range(6, 25)) == BATCHES[5:]
    assert "--assume-unchanged" in refusal(capsys, run_dir, 5)


@pytest.mark.slow
def test_a_new_mix_and_init_from_go_on_from_its_places(run_dir, tmp_path):
    # The rows that that release would have read next, of one source.
    squares = " ".join(read_texts("squares"))
    expected = [row for row in flat(BATCHES[16:]) if spelt(row) in squares]
    assert len(expected) >= 8
    overrides = sources("squares"), f"train.init_from={run_dir}", "train.stop_at=2"
    batches, _ = watch(tmp_path / "new", *overrides, base=SETTINGS)
    assert flat(batches) == expected[:8]
    overrides = sources("squares"), "run.allow_changes=[data.train]", "train.stop_at=18"
    batches, _ = watch(run_dir, *overrides, base=SETTINGS)
    assert flat(batches) == expected[:8]


def spelt(row):
    return "".join(chr(token) if token < 256 else " " for token in row)
