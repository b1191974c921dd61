import json
import pickle
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from mamba2_megatron.data.model_tokenizer import disagreement, inherit, named_tokenizer
from mamba2_megatron.data.tokenizer import load_tokenizer, stored_tokenizer
from mamba2_megatron.errors import UserError
from tests.data.tokenizers import KINDS, SPECIAL, TEMPLATE, edit_json, from_hub, save_tokenizer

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
        assert theirs(TEXT).input_ids == record.encode_with_start(TEXT)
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


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizers").mkdir()
    with pytest.raises(UserError, match="Check the path"):
        load_tokenizer("tokenizers/mien")


@pytest.mark.parametrize("file", ["tokenizer.model", "vocab.txt", "qwen.tiktoken"])
def test_other_kinds_are_refused_by_name(tmp_path, file):
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=f"only {file}, a .*save_pretrained"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"eos_token": 2}'),
        ("generation_config.json", '{"eos_token_id": "2"}'),
        ("generation_config.json", "{"),
        ("tokenizer.json", "{}"),
    ],
)
def test_damaged_settings_are_refused(tmp_path, file, content):
    (save_tokenizer(tmp_path) / file).write_text(content)
    with pytest.raises(UserError, match=str(tmp_path)):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_of_a_special_token_is_ordinary_text(tmp_path, kind):
    record = pickle.loads(pickle.dumps(load_tokenizer(str(save_tokenizer(tmp_path, kind)))))
    for token in SPECIAL:
        for text in (token, f"a {token} state", f"a{token}{token}"):
            assert min(record.encode(text)) >= len(SPECIAL)
            assert record.decode(record.encode(text)) == text
            assert record.count_special_tokens(text) == text.count(token)
            kept = record.encode(text, keep=[token])
            assert kept.count(SPECIAL.index(token)) == text.count(token)
    assert 2 not in record.encode("\uff1c/s\uff1e")  # which NFKC turns into </s>
    assert record.vocab_size - 1 in record.encode("a <think>")


def assert_encodes_as(record, theirs, text):
    assert record.encode(text) == theirs.encode(text, add_special_tokens=False)
    marked = f"{text}{theirs.pad_token or theirs.eos_token} a"
    expected = theirs.encode(marked, add_special_tokens=False)
    assert record.encode(marked, record.special_tokens) == expected
    decoded = record.clean_up(record.decode(expected))
    assert decoded == theirs.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_agrees_with_transformers(tmp_path, kind):
    from transformers import AutoTokenizer

    folder = save_tokenizer(tmp_path / "in", kind, clean_up_tokenization_spaces=True)
    record, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    record.save(tmp_path / "out")
    again = AutoTokenizer.from_pretrained(tmp_path / "out")

    @settings(derandomize=True, deadline=None, max_examples=50)
    @given(st.lists(st.text(max_size=3) | st.sampled_from([" ", " state", " .", " ' ", "tion"])))
    def check(parts):
        text = "".join(parts)
        assert_encodes_as(record, theirs, text)
        assert record.encode_with_start(text) == theirs.encode(text) == again.encode(text)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("openai-community/gpt2", [], 50256),
        ("google-t5/t5-small", [], 1),
        ("google-bert/bert-base-uncased", [101], 102),
    ],
)
def test_real_tokenizers_agree_with_transformers(tmp_path, name, start, end):
    from transformers import AutoTokenizer

    folder = from_hub(name)
    record, theirs = load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)
    assert (record.start_tokens, record.end_token) == (start, end)
    assert_encodes_as(record, theirs, TEXT)
    assert end not in record.encode(f"a {theirs.decode(end)} b")
    record.save(tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again.encode(TEXT) == record.encode_with_start(TEXT)
    assert again.special_tokens_map.items() >= theirs.special_tokens_map.items()
    assert again.model_max_length == theirs.model_max_length


@pytest.mark.parametrize(
    ("around", "start"), [("$A", []), ("<s> $A", [1]), ("<s> $A </s>", [1]), ("$A </s>", [])]
)
def test_a_start_token_is_added_once_and_nothing_after(tmp_path, around, start):
    record = load_tokenizer(str(save_tokenizer(tmp_path, around=around)))
    expected = [*start, *record.encode("a state")]
    assert record.encode_with_start("a state") == record.backend.encode("a state").ids == expected
    assert record.encode_with_start("<s>", keep=["<s>"]) == [1]


def test_dropout_padding_and_truncation_change_no_id(tmp_path):
    text = "the station state " * 20
    expected = load_tokenizer(str(save_tokenizer(tmp_path))).encode(text)
    varied = load_tokenizer(str(tmp_path)).backend
    varied.model.dropout = 0.5
    varied.enable_padding(length=500)
    varied.enable_truncation(7)
    varied.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(str(tmp_path)).encode(text) == expected


def test_text_that_cannot_be_spelt_is_an_error_and_not_dropped(tmp_path):
    path = save_tokenizer(tmp_path) / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"byte_fallback": False, "unk_token": None})
    record = load_tokenizer(str(tmp_path))
    assert record.decode(record.encode("a state")) == "a state"
    with pytest.raises(ValueError, match="cannot be encoded"):
        record.encode("a Ω state")


def test_settings_are_found_wherever_transformers_saves_them(tmp_path):
    listed = {"content": "<tool>", "special": True, "normalized": False}
    size = load_tokenizer(str(save_tokenizer(tmp_path))).vocab_size
    save_tokenizer(
        tmp_path,
        generation={"eos_token_id": 4, "temperature": 0.7, "transformers_version": "5"},
        chat_template="overridden by the file",
        added_tokens_decoder={size: listed},
        extra_special_tokens=["<|turn|>"],
    )
    (tmp_path / "chat_template.jinja").write_text("\ufeff" + TEMPLATE)
    record = load_tokenizer(str(tmp_path))
    assert record.config["chat_template"] == TEMPLATE
    assert record.config["additional_special_tokens"] == ["<|turn|>"]
    assert record.chat_markers == {"<s>", "<|turn|>"}
    assert record.encode("<tool>", record.special_tokens) == [size]
    ids = {"bos_token_id": 1, "eos_token_id": [4, 2], "pad_token_id": 3}
    assert record.full_generation == ids | {"temperature": 0.7}

    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tools.jinja").write_text("other")
    record = load_tokenizer(str(tmp_path))
    assert [entry["name"] for entry in record.config["chat_template"]] == ["tools", "default"]
    record.save(tmp_path / "copy")
    assert load_tokenizer(str(tmp_path / "copy")) == record


def test_sources_with_one_tokenizer_share_one_copy(tmp_path):
    record = load_tokenizer(str(save_tokenizer(tmp_path, chat_template=TEMPLATE)))
    stored = json.dumps([record.name, record.end_token, record.definition, record.settings()])
    first, second = (stored_tokenizer(*json.loads(stored)) for _ in range(2))
    assert first is second and first == record


def test_a_tokenizer_stored_without_settings_adds_nothing(tmp_path):
    path = save_tokenizer(tmp_path / "in") / "tokenizer.json"
    edit_json(path, post_processor=None)  # as token record 1 has it
    old = stored_tokenizer("in", 2, path.read_text())
    old.save(tmp_path / "out")
    for record in (old, load_tokenizer(str(tmp_path / "out"))):
        assert record.encode_with_start("a") == record.encode("a")
        assert record.full_config["bos_token"] == "</s>"
        assert set(record.full_generation.values()) == {2}
    new = load_tokenizer(str(save_tokenizer(tmp_path / "in")))
    assert new.fingerprint == old.fingerprint
    assert "begin with <s>, and the data's begin with no start token" in disagreement(new, old)


def test_a_models_settings_win_and_the_datas_fill_the_gaps(tmp_path):
    generation = {"temperature": 0.7, "eos_token_id": [2, 4]}
    folder = save_tokenizer(tmp_path / "model", generation=generation, padding_side="left")
    other = save_tokenizer(tmp_path / "data", chat_template=TEMPLATE, padding_side="right")
    learnt, data = load_tokenizer(str(folder)), load_tokenizer(str(other))
    joined = inherit(data, learnt)
    assert (joined.config["padding_side"], joined.config["chat_template"]) == ("left", TEMPLATE)
    assert joined.generation.items() >= generation.items()
    assert inherit(None, learnt) == learnt
    named = named_tokenizer(str(other), folder)
    assert (named.config["padding_side"], named.stop_tokens) == ("right", [2, 4])
    for foreign in (inherit(BYTES, learnt), inherit(BYTES, None, folder)):
        assert (foreign.generation, foreign.config) == ({"temperature": 0.7}, {})


def test_a_named_tokenizer_may_add_tokens_but_not_renumber_them(tmp_path):
    folder = save_tokenizer(tmp_path / "model")
    larger = shutil.copytree(folder, tmp_path / "larger")
    backend = Tokenizer.from_file(str(larger / "tokenizer.json"))
    backend.add_special_tokens(["<|tool|>"])
    backend.save(str(larger / "tokenizer.json"))
    assert named_tokenizer(str(larger), folder).vocab_size == backend.get_vocab_size()
    with pytest.raises(UserError, match="bytes gives its ids to other text"):
        named_tokenizer("bytes", folder)
