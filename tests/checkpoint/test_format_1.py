"""format_1/ is a hybrid's run, saved at step 3 by two tensor-parallel ranks. Never regenerate it:
if this test fails, users' checkpoints no longer open."""

import json
import shutil
from pathlib import Path

import pytest

from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.data.tokenizer import load_tokenizer
from tests.training.runs import column, train

FIXTURE = Path(__file__).with_name("format_1")
# Of the same run on one process, never stopped.
LOSSES = [5.558070, 5.335929, 4.720714, 4.349188, 4.133518, 4.012402]


@pytest.mark.parametrize("engine", ["torch", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_a_run_in_format_1_resumes_with_the_losses_it_would_have_had(tmp_path, engine):
    run_dir = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    checkpoint = open_checkpoint(run_dir)
    assert load_tokenizer(str(checkpoint.tokenizer_folder)).encode("a") == [97]
    settings = [
        f"{group}.{key}={json.dumps(value)}"
        for group in ("model", "data", "train", "optim")
        for key, value in checkpoint.manifest.config[group].items()
    ]
    settings.append(f"parallel.engine={engine}")
    output = train(run_dir, f"data.train={FIXTURE / 'times'}", "train.stop_at=6", base=settings)
    assert "Resuming from" in output
    assert column(run_dir, "loss") == pytest.approx(LOSSES, rel=1e-4)
