"""From real training runs, and back into them."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from tests.data.tokenizers import TEMPLATE, edit_json, save_tokenizer
from tests.interop.models import TEXT, assert_same_model, random_tokens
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


def test_every_setting_survives_import_training_a_resume_and_export(tmp_path):
    source, run, out = tmp_path / "in", tmp_path / "run", tmp_path / "out"
    saved_by_transformers("llama", source)
    edit_json(source / "config.json", max_position_embeddings=4096)
    generation = dict(bos_token_id=1, eos_token_id=[4, 2], pad_token_id=3, do_sample=True, top_k=7)
    settings = dict(chat_template=TEMPLATE, model_max_length=4096, padding_side="left")
    save_tokenizer(source, "unigram", generation=generation, **settings)
    before = AutoTokenizer.from_pretrained(source)
    # The data's tokenizer has the same ids and none of the settings, so they must come from there.
    plain = save_tokenizer(tmp_path / "plain", "unigram", pad_token=None)
    (text := tmp_path / "text.txt").write_bytes(TEXT * 9)
    arguments = [str(text), "--output", str(tmp_path / "data"), "--tokenizer", str(plain)]
    assert main(["prepare", *arguments, "--workers=1"]) == 0

    common = [f"train.init_from={source}", f"data.train={tmp_path / 'data'}", "train.steps=4"]
    train(run, *common, "train.stop_at=2", base=ANY_MODEL)
    shutil.rmtree(source)
    train(run, *common, base=ANY_MODEL)
    assert main(["export", str(run / "checkpoints/step_000004"), str(out)]) == 0

    after = AutoTokenizer.from_pretrained(out)
    assert after.special_tokens_map == before.special_tokens_map
    assert {key: getattr(after, key) for key in settings} == settings
    prompts = ["a", "the state"]
    assert after(prompts, padding=True).input_ids == before(prompts, padding=True).input_ids
    exported = GenerationConfig.from_pretrained(out)
    assert {key: getattr(exported, key) for key in generation} == generation
    assert exported.suppress_tokens == list(range(len(after), 272))
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 4096
