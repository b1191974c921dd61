"""From real training runs, and back into them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from tests.interop.models import assert_same_model, random_tokens
from tests.interop.test_import import saved_by_transformers
from tests.training.runs import SMALL, train

pytestmark = pytest.mark.slow
ANY_MODEL = [setting for setting in SMALL if not setting.startswith("model.")]


def test_a_parallel_run_exports_with_its_tokenizer(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    train(run, "model=tiny_hybrid", "model.n_groups=2", "parallel.tp=2", ranks=2, base=ANY_MODEL)
    assert main(["export", str(run), str(out)]) == 0
    tokenizer, text = AutoTokenizer.from_pretrained(out), " naïve  🙂\n"
    tokens = tokenizer(text, return_tensors="pt").input_ids
    assert tokens.tolist() == [list(text.encode())] and tokenizer.decode(tokens[0]) == text
    theirs = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(theirs(tokens).logits, load_model(run)(tokens), rtol=0, atol=1e-4)
    assert_same_model(load_model(out), load_model(run))
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 32


def test_training_continues_from_transformers_on_two_ranks(tmp_path):
    theirs, tokens = saved_by_transformers("bamba", tmp_path / "in"), random_tokens(1, 20)
    barely = ["optim.lr=1e-9", "optim.min_lr=0", "train.steps=2", "parallel.tp=2"]
    train(tmp_path / "run", f"train.init_from={tmp_path / 'in'}", *barely, ranks=2, base=ANY_MODEL)
    torch.testing.assert_close(
        load_model(tmp_path / "run")(tokens), theirs(tokens).logits, rtol=0, atol=1e-4
    )
