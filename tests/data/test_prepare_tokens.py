"""Start tokens, chat markers, long texts and the tokenizer's settings, in `m2m prepare`."""

import json
import random
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from mamba2_megatron.data.prepare import encode, long_texts
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.errors import UserError
from tests.data.helpers import jsonl, prepare, read_with_megatron, some_texts, write

pytestmark = pytest.mark.usefixtures("no_processes")

CHAT = "<|im_start|>state<|im_end|>\n<|im_start|>space<|im_end|>"


def save(folder, tokenizer, **config):
    write(folder / "tokenizer_config.json", json.dumps(config).encode())
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def chat_tokenizer(bpe_folder):
    tokenizer = Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def test_chat_markers_are_counted_and_kept_only_when_asked(tmp_path, chat_tokenizer, capsys):
    folder = save(tmp_path / "chat", chat_tokenizer, eos_token="<|im_end|>")
    flags = write(tmp_path / "in.jsonl", jsonl([CHAT, "state"])), "--tokenizer", folder
    end = chat_tokenizer.token_to_id("<|im_end|>")

    plain = prepare(tmp_path / "plain", *flags)
    assert "chat markers: 4. They were tokenised as ordinary text" in capsys.readouterr().err
    assert chat_tokenizer.decode(read_with_megatron(plain)[0]) == CHAT  # skips special tokens
    assert open_corpus(plain).end_token_marks_documents

    with pytest.raises(UserError, match="other inputs or options"):
        prepare(plain, *flags, "--keep-special-tokens")
    kept = prepare(tmp_path / "kept", *flags, "--keep-special-tokens")
    assert "chat markers: 4. They were kept" in capsys.readouterr().err
    expected = [chat_tokenizer.encode(CHAT).ids, [*chat_tokenizer.encode("state").ids, end]]
    assert read_with_megatron(kept) == expected
    assert not open_corpus(kept).end_token_marks_documents


def test_the_end_token_of_bytes_can_be_kept_too(tmp_path):
    source = write(tmp_path / "in.txt", b"a<|endoftext|>b")
    out = prepare(tmp_path / "out", source, "--keep-special-tokens")
    assert read_with_megatron(out) == [[97, 256, 98, 256]]


def test_settings_travel_with_the_files_and_sources_share_one_tokenizer(tmp_path, chat_tokenizer):
    config = {"eos_token": "<|im_end|>", "pad_token": "<s>", "chat_template": "{{ messages }}"}
    folder = save(tmp_path / "chat", chat_tokenizer, **config)
    write(folder / "generation_config.json", b'{"do_sample": true, "top_k": 7}')
    source = write(tmp_path / "in.jsonl", jsonl(["state"]))
    prefixes = [prepare(tmp_path / name, source, "--tokenizer", folder) for name in "ab"]
    shutil.rmtree(folder)

    one, other = (open_corpus(prefix).tokenizer for prefix in prefixes)
    assert one is other
    assert config.items() <= json.loads(one.files()["tokenizer_config.json"]).items()
    assert json.loads(one.files()["generation_config.json"])["top_k"] == 7


def test_a_tokenizer_with_dropout_always_writes_the_same_files(tmp_path, chat_tokenizer):
    texts = some_texts(50)
    expected = [[*chat_tokenizer.encode(text).ids, 1] for text in texts]
    chat_tokenizer.model.dropout = 0.5
    folder = save(tmp_path / "dropout", chat_tokenizer, eos_token="<|endoftext|>")
    source = write(tmp_path / "in.jsonl", jsonl(texts))
    one, other = (prepare(tmp_path / name, source, "--tokenizer", folder) for name in "ab")
    assert read_with_megatron(one) == expected
    assert Path(f"{one}.record.json").read_bytes() == Path(f"{other}.record.json").read_bytes()


def test_text_that_the_tokenizer_cannot_spell_is_reported(tmp_path, capsys):
    source = write(tmp_path / "in.jsonl", jsonl(["state", "state what why"]))
    for name, vocabulary in {"with": {"<unk>": 2}, "without": {}}.items():
        tokenizer = Tokenizer(models.WordLevel({"state": 0, "</s>": 1} | vocabulary, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        save(tmp_path / name, tokenizer, eos_token="</s>")
    prepare(tmp_path / "a", source, "--tokenizer", tmp_path / "with")
    assert "cannot spell: 2" in capsys.readouterr().err
    with pytest.raises(UserError, match="line 2 cannot be encoded"):
        prepare(tmp_path / "b", source, "--tokenizer", tmp_path / "without")


def trained(kind, texts):
    options = {
        "vocab_size": 320,
        "special_tokens": ["<s>", "</s>", "<unk>"],
        "show_progress": False,
    }
    if kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options | {"vocab_size": 60})
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        trainer = trainers.BpeTrainer(max_token_length=12, **options)
        if kind == "byte-level":
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        else:  # as Llama 2's, but its tokens even reach across spaces
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize("kind", ["byte-level", "prepending", "unigram", "wordpiece"])
def test_a_long_text_in_pieces_gets_the_ids_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(encode, "_ENCODE_WHOLE_BYTES", 100)
    monkeypatch.setattr(long_texts, "_PIECE_CHARACTERS", 700)
    monkeypatch.setattr(long_texts, "_CONTEXT_CHARACTERS", 200)
    lengths, original = [], Tokenizer.encode_batch_fast
    texts = some_texts(400)
    no_spaces = "".join(random.Random(0).choices(["模型", "state,", "🐍"], k=2000))
    tokenizer = trained(kind, texts)
    folder = save(tmp_path / kind, tokenizer, eos_token="</s>")
    documents = [" ".join(texts), no_spaces]

    def spy(self, batch, **options):
        lengths.extend(map(len, batch))
        return original(self, batch, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch_fast", spy)
    source = write(tmp_path / "in.jsonl", jsonl(documents))
    out = prepare(tmp_path / "out", source, "--tokenizer", folder)
    assert read_with_megatron(out) == [[*tokenizer.encode(text).ids, 1] for text in documents]
    assert max(lengths) <= 1100
