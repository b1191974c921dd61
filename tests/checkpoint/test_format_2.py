"""format_2/ is a run with its token files. Never regenerate it: users' runs are stored like this.

After step 6 it dropped a source, added one, and took a new seed. It rolled back from step 15 to 12,
and stopped at 16. steps.jsonl has each step's batch and loss as the run went on: unchanged up to
step 20, and then on the dropped source alone.
"""

import json
import shutil
from pathlib import Path

import pytest

from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.data.tokenizer import load_tokenizer
from tests.training.runs import column
from tests.training.watched_runs import inspect, inspected_tokens, watch

FIXTURE = Path(__file__).with_name("format_2")
STEPS = [json.loads(line) for line in (FIXTURE / "steps.jsonl").read_text().splitlines()]
BATCHES = [step["tokens"] for step in STEPS]
SETTINGS = (
    *("model.pattern=M", "model.d_model=8", "model.vocab_size=258", "model.d_state=4"),
    *("model.head_dim=8", "data.seq_len=8", "train.steps=24", "train.seed=1", "optim.lr=0.05"),
    "train.global_batch=4",
)


def test_a_run_in_format_2_opens_whole(capsys):
    checkpoint = open_checkpoint(FIXTURE / "run")
    checkpoint.verify()
    assert load_tokenizer(str(checkpoint.tokenizer_folder)).encode("a") == [97]
    assert open_corpus(FIXTURE / "sums").digest == checkpoint.manifest.data["sources"][1]["digest"]
    for run in (FIXTURE / "run", checkpoint.path):
        assert inspected_tokens(capsys, run, range(1, 17)) == BATCHES[:16]
    [row, *_] = inspect(capsys, FIXTURE / "run", 15, "--rollbacks=0")
    assert (row["source"], row["sample"], row["text"]) == ("sums", 53, "lus 5 is ")


@pytest.mark.slow
def test_a_run_in_format_2_goes_on_with_the_batches_and_losses_it_would_have_had(tmp_path):
    run_dir = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    unchanged = f"data.train=[1,'{FIXTURE / 'halves'}',3,'{FIXTURE / 'sums'}']", "train.stop_at=20"
    first, _ = watch(run_dir, *unchanged, base=SETTINGS)
    changed = f"data.train={FIXTURE / 'squares'}", "run.allow_changes=[data.train]"
    second, _ = watch(run_dir, *changed, base=SETTINGS)
    assert first + second == BATCHES[16:]
    assert column(run_dir, "loss") == pytest.approx([step["loss"] for step in STEPS], rel=1e-4)
