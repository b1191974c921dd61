import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mamba2_megatron.cli.generate import _print_text
from mamba2_megatron.cli.main import main
from mamba2_megatron.data.tokenizer import TokenizerRecord, load_tokenizer
from mamba2_megatron.generation import text
from tests.data.tokenizers import KINDS, save_tokenizer
from tests.interop.models import greedy, random_tokens, save_checkpoint, trained

BYTES = load_tokenizer("bytes")


def pieces(monkeypatch, tokenizer, prompt, tokens):
    monkeypatch.setattr(text, "stream_tokens", lambda *_, **__: ({0: token} for token in tokens))
    return [piece for _, piece in text.stream_text(None, tokenizer, [prompt], 0, None) if piece]


def test_a_character_is_held_until_it_is_whole(monkeypatch):
    assert pieces(monkeypatch, BYTES, "é", "a€🙂".encode()[:-1]) == ["a", "€", "\ufffd"]


@pytest.mark.parametrize("prompt", ["", "a", "\ufffd"])
def test_the_pieces_add_up_for_any_bytes(monkeypatch, prompt):
    for tokens in random_tokens(50, 12).tolist():
        assert "".join(pieces(monkeypatch, BYTES, prompt, tokens)) == BYTES.decode(tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_add_up_to_what_any_kind_decodes(monkeypatch, tmp_path, kind):
    folder = save_tokenizer(tmp_path, kind, clean_up_tokenization_spaces=True)
    tokenizer, choices = load_tokenizer(str(folder)), random.Random(0).choices
    likely = tokenizer.encode("é🙂\n . ' n't 's 're ve") * 10
    for prompt in ("", "a state") * 150:
        tokens = choices([*range(tokenizer.vocab_size), *likely], k=12)
        whole = tokenizer.decode(tokenizer.encode(prompt) + tokens).removeprefix(prompt)
        assert "".join(pieces(monkeypatch, tokenizer, prompt, tokens)) == tokenizer.clean_up(whole)


def test_fallback_bytes_that_are_no_character_do_not_crash(monkeypatch, tmp_path):
    tokenizer = load_tokenizer(str(save_tokenizer(tmp_path)))
    tokens = [tokenizer.backend.token_to_id(name) for name in ("<0x0A>", "<0xE2>", "b")]
    for prompt in ("a", "a\n", "é"):
        assert "".join(pieces(monkeypatch, tokenizer, prompt, tokens)) == "\ufffd\ufffdb"


def test_the_space_before_the_first_word_is_kept(monkeypatch):
    words = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "end": 2}, "end"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert pieces(monkeypatch, TokenizerRecord("", 2, words.to_str()), "a", [1, 0]) == [" b", " a"]


def test_the_first_unfinished_prompt_streams(capsys):
    def arriving():
        for piece, shown in [
            ((0, "1"), "a1"),
            ((1, "2"), ""),
            ((0, None), "\n---\nb2"),
            ((1, "3"), "3"),
        ]:
            yield piece
            assert capsys.readouterr().out == shown
        yield 1, None

    _print_text(["a", "b"], arriving())
    assert capsys.readouterr().out == "\n"


def test_the_command(tmp_path, capsys):
    model = trained(pattern="M*")
    source = str(save_checkpoint(model, tmp_path / "source"))

    def run(*arguments, status=0):
        common = ["generate", source, "--device=cpu", "--max-new-tokens=6", "--prompt", "A state"]
        assert main([*common, *arguments]) == status
        return capsys.readouterr()

    assert "--tokenizer" in run(status=2).err
    assert "error: --chat needs a chat template" in run("--tokenizer=bytes", "--chat", status=2).err
    assert "--device" in run("--device=tpu", status=2).err
    expected = [BYTES.decode(greedy(model, prompt, 6)) for prompt in (b"A state", [256])]
    assert run("--tokenizer=bytes").out == f"A state{expected[0]}\n"
    assert "\ncaf\ufffd" in run("--tokenizer=bytes", "--prompt=caf\udcc3").out  # half an é
    lines = run("--tokenizer=bytes", "--prompt=", "--json").out.splitlines()
    assert [json.loads(line)["completion"] for line in lines] == expected
    sampled = run("--tokenizer=bytes", "--temperature=5")
    seed = sampled.err.split("--seed ")[1].split(".")[0]
    assert run("--tokenizer=bytes", "--temperature=5", "--seed", seed).out == sampled.out
    assert sampled.out != f"A state{expected[0]}\n"
