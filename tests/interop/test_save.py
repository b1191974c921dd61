"""A model built in Python can be saved, exported and trained on."""

import pytest
import torch

from mamba2_megatron import export, load_model, save_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.errors import UserError
from tests.interop.models import assert_same_model, scrambled
from tests.interop.test_runs import ANY_MODEL
from tests.training.runs import train


def test_a_saved_model_is_a_source(tmp_path, monkeypatch):
    monkeypatch.setattr("mamba2_megatron.interop.save.SHARD_BYTES", 40_000)
    model = scrambled(pattern="M-*-", tie_embeddings=False)
    folder = save_model(model, tmp_path / "models/saved", "bytes")
    assert len(list(folder.glob("model-*"))) > 1
    assert_same_model(load_model(folder), model)
    assert main(["generate", str(folder), "--device=cpu", "--prompt=a", "--max-new-tokens=1"]) == 0
    with pytest.raises(UserError, match="new or empty folder"):
        save_model(model, folder)
    narrow = load_model(folder, dtype=torch.bfloat16)
    found = load_model(save_model(narrow, tmp_path / "narrow")).head_weight
    assert torch.equal(found, narrow.head_weight.float())


def test_a_model_exports_straight_from_memory(tmp_path):
    model = scrambled(pattern="M")
    export(model, str(tmp_path / "out"), tokenizer="bytes")
    assert_same_model(load_model(tmp_path / "out"), model)


def test_weights_that_would_be_lost_are_refused(tmp_path):
    model = scrambled(pattern="M")
    model.embedding.adapter = torch.nn.Linear(1, 1)
    with pytest.raises(UserError, match=r"embedding\.adapter\.bias.*would be lost"):
        save_model(model, tmp_path / "saved")
    model.embedding = torch.nn.Embedding(300, 32)
    with pytest.raises(UserError, match="do not fit"):
        save_model(model, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_starts_from_a_saved_model(tmp_path):
    model = scrambled(pattern="M-")
    barely = ["optim.lr=1e-9", "optim.min_lr=0", "train.steps=2"]
    source = save_model(model, tmp_path / "saved", "bytes")
    train(tmp_path / "run", f"train.init_from={source}", *barely, base=ANY_MODEL)
    torch.testing.assert_close(load_model(tmp_path / "run").state_dict(), model.state_dict())
