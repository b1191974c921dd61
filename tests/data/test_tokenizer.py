import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.data.tokenizer import load_tokenizer
from mamba2_megatron.errors import UserError

BYTES = load_tokenizer("bytes")
TEXT = "A naïve  模型 🐍 , isn't it ?\r\n\tyes"


@settings(derandomize=True, deadline=None)
@given(st.text() | st.just("<|endoftext|>") | st.just("".join(map(chr, range(0x900)))))
def test_byte_ids_are_utf8(text):
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode([*text.encode(), 256, 271]) == text


def test_the_byte_vocabulary_is_fixed():
    assert (BYTES.end_token, BYTES.vocab_size) == (256, 257)
    assert BYTES.fingerprint == "982cb15050e380a6"  # saved runs hold it
    assert BYTES.decode([0x61, 0xFF, 0x62]) == "a\ufffdb"


def test_a_saved_record_loads_back(bpe_folder, tmp_path):
    for record in (BYTES, load_tokenizer(str(bpe_folder))):
        record.save(tmp_path / "copy")
        assert load_tokenizer(str(tmp_path / "copy")) == record
        assert record.decode(record.encode(TEXT)) == TEXT


@pytest.mark.slow
def test_transformers_loads_a_saved_record_as_the_same_tokenizer(bpe_folder, tmp_path):
    from transformers import AutoTokenizer

    for record in (BYTES, load_tokenizer(str(bpe_folder))):
        record.save(tmp_path / record.name)
        theirs = AutoTokenizer.from_pretrained(tmp_path / record.name)
        assert (theirs.eos_token_id, len(theirs)) == (record.end_token, record.vocab_size)
        assert theirs(TEXT).input_ids == record.encode(TEXT)
        assert theirs.decode(record.encode(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "<|endoftext|>"}}),
        ("special_tokens_map.json", {"eos_token": "<|endoftext|>"}),
        ("config.json", {"eos_token_id": 1}),
    ],
)
def test_the_end_token_is_found_wherever_models_keep_it(bpe_folder, tmp_path, file, content):
    shutil.copy(bpe_folder / "tokenizer.json", tmp_path)
    with pytest.raises(UserError, match=r"names no end token.*--end-token"):
        load_tokenizer(str(tmp_path))
    (tmp_path / file).write_text(json.dumps(content))
    assert load_tokenizer(str(tmp_path)).end_token == 1
    assert load_tokenizer(str(tmp_path), "<s>").end_token == 0
    with pytest.raises(UserError, match="has no token '<end>'"):
        load_tokenizer(str(tmp_path), "<end>")


def test_what_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.json"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(UserError, match="is not a folder"):
        load_tokenizer(str(tmp_path / "typo"))


def test_a_file_is_not_taken_for_a_hub_name(bpe_folder):
    with pytest.raises(UserError, match="Name the folder that holds it"):
        load_tokenizer(str(bpe_folder / "tokenizer.json"))
