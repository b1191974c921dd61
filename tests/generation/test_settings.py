"""A model's generation settings take effect in `m2m generate` as they do in transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mamba2_megatron.cli.main import main
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.sampling import Sampling
from mamba2_megatron.generation.settings import GenerationSettings
from mamba2_megatron.interop.export import export
from tests.data.tokenizers import TEMPLATE, edit_json, save_tokenizer
from tests.interop.models import save_checkpoint, scrambled

PROMPT = "the state"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with about five times the ids of its tokenizer, which adds a start token."""
    root = tmp_path_factory.mktemp("generate")
    tokenizer = save_tokenizer(root / "tokenizer", "unigram", chat_template=TEMPLATE)
    source = save_checkpoint(scrambled(pattern="M-*-", tie_embeddings=False), root / "source")
    export(source, root / "out", tokenizer=str(tokenizer), check=False)
    return root / "out"


@pytest.fixture
def configure(folder):
    path = folder / "generation_config.json"
    original = path.read_text()
    yield lambda **settings: path.write_text(json.dumps(json.loads(original) | settings))
    path.write_text(original)


def ours(capsys, folder, *options, prompt=PROMPT):
    command = ["generate", str(folder), "--device=cpu", "--json", "--prompt", prompt, *options]
    assert main(command) == 0
    return json.loads(capsys.readouterr().out)["completion"]


def theirs(folder, prompt=PROMPT, *, chat=False):
    """The new tokens, and their text."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        options = dict(add_generation_prompt=True, return_tensors="pt", return_dict=True)
        inputs = tokenizer.apply_chat_template(messages, **options)
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens, length = model.generate(**inputs)[0], inputs.input_ids.shape[1]
    whole, before = (
        tokenizer.decode(t, skip_special_tokens=True) for t in (tokens, tokens[:length])
    )
    return tokens[length:].tolist(), whole.removeprefix(before)


@pytest.mark.slow
def test_each_setting_takes_effect(folder, configure, capsys):
    configure(max_new_tokens=12)
    tokens, plain = theirs(folder)
    assert ours(capsys, folder) == plain and len(tokens) == 12
    for settings in (
        dict(repetition_penalty=0.3),
        dict(suppress_tokens=[tokens[0], *range(48, 272)]),
        dict(max_new_tokens=None, max_length=8),
        dict(eos_token_id=[2, tokens[0]], min_new_tokens=1, suppress_tokens=[*range(48, 272)]),
    ):
        configure(**{"max_new_tokens": 12} | settings)
        assert ours(capsys, folder) == theirs(folder)[1] != plain, settings

    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = next(i for i in range(3, 12) if tokens[i] not in tokens[:i])
    before = tokenizer.decode(tokenizer.encode(PROMPT) + tokens[:end], skip_special_tokens=True)
    configure(max_new_tokens=12, eos_token_id=[2, tokens[end]])
    assert theirs(folder)[0] == tokens[: end + 1] and PROMPT + ours(capsys, folder) == before
    configure(max_new_tokens=12, stop_strings=[plain[1:3]])
    assert plain[1:3] in (stopped := ours(capsys, folder)) and len(stopped) < len(plain)

    configure(max_new_tokens=12, do_sample=True, temperature=9.0)
    assert ours(capsys, folder, "--seed=1") == ours(capsys, folder, "--seed=1") != plain
    assert ours(capsys, folder) != plain == ours(capsys, folder, "--temperature=0")


@pytest.mark.slow
def test_chat_templates_and_markers_are_as_in_transformers(folder, configure, capsys):
    configure(max_new_tokens=12)
    assert ours(capsys, folder, "--chat") == theirs(folder, chat=True)[1]
    marked = "user: a<|turn|>"
    assert ours(capsys, folder, prompt=marked) == theirs(folder, marked)[1]


@pytest.mark.slow
def test_transformers_never_samples_an_id_that_the_tokenizer_lacks(folder):
    model, size = (
        AutoModelForCausalLM.from_pretrained(folder),
        len(AutoTokenizer.from_pretrained(folder)),
    )
    torch.manual_seed(0)
    options = dict(do_sample=True, top_k=0, temperature=99.0, max_new_tokens=8)
    prompts = torch.ones(64, 1, dtype=torch.int64)
    assert model.generate(prompts, **options).max() == size - 1


def test_what_cannot_be_followed_is_refused(folder, configure, capsys):
    def refusal(*options):
        assert main(["generate", str(folder), "--device=cpu", "--prompt=a", *options]) == 2
        return capsys.readouterr().err

    assert "the limit is the memory of cpu" in refusal(
        f"--max-new-tokens={10**9}", *["--prompt=b"] * 99
    )
    assert "min-p is 2.0" in refusal("--min-p=2")
    assert "top-p is 7.0" in refusal("--top-p=7", "--temperature=0")
    with pytest.raises(SystemExit):
        refusal(f"--max-new-tokens={10**30}")
    assert "at most 1,000,000,000" in capsys.readouterr().err
    configure(num_beams=4)
    assert "num_beams to 4" in refusal()
    ours(capsys, folder, "--ignore-model-settings", "--max-new-tokens=1")


def test_chat_without_a_template_is_refused(folder, capsys, tmp_path):
    no_template = shutil.ignore_patterns("chat_template*")
    plain = shutil.copytree(folder, tmp_path / "plain", ignore=no_template)
    edit_json(plain / "tokenizer_config.json", chat_template=None)
    assert main(["generate", str(plain), "--device=cpu", "--prompt=a", "--chat"]) == 2
    assert "has none" in capsys.readouterr().err


def test_sampling_follows_the_defaults_of_transformers():
    assert GenerationSettings({"temperature": 0.6, "typical_p": 0.5}).sampling(1).is_greedy
    assert GenerationSettings({"do_sample": True}).sampling(1) == Sampling(1.0, 50, seed=1)
    for key, value in dict(typical_p=0.5, top_k=2.5, temperature="hot").items():
        with pytest.raises(UserError, match=key):
            GenerationSettings({"do_sample": True, key: value}).sampling(1)
