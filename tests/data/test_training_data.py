import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.builtin import builtin_corpora
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from tests.data.helpers import jsonl, load, megatron, prepare, write, write_with_megatron
from tests.data.tokenizers import save_tokenizer


def counting(prefix, first, count):
    """Each token is its own position, so a sample shows where it came from."""
    return write_with_megatron(prefix, np.array_split(np.arange(first, first + count), 7))


def starts(source, samples):
    return source.read(samples).tokens[:, 0].tolist()


@pytest.fixture
def a(tmp_path):
    return counting(tmp_path / "a", 0, 8 * 50 + 5)


@pytest.fixture
def b(tmp_path):
    return counting(tmp_path / "b", 1000, 8 * 20 + 1)


def test_each_epoch_visits_every_sample_once_in_a_new_order(a):
    data = load([a])
    batch = data.read(range(150))
    assert batch.tokens.dtype == torch.int64
    assert batch.documents is None
    assert torch.equal(batch.tokens, batch.tokens[:, :1] + torch.arange(9))
    epochs = batch.tokens[:, 0].view(3, 50).tolist()
    assert all(sorted(epoch) == list(range(0, 400, 8)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in [*epochs, range(0, 400, 8)]}) == 4


def test_a_sample_depends_on_the_seed_and_its_number_alone(a, b):
    whole = starts(load([2, a, 1, b]), range(96))
    data = load([2, a, 1, b])
    pieces = [range(start, start + 4) for start in reversed(range(0, 96, 4))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda r: starts(data, r), pieces)) == [
            whole[r.start : r.stop] for r in pieces
        ]
    assert starts(data, range(1, 96, 3)) == whole[1::3]
    assert data.read(range(0)).tokens.shape == (0, 9)
    assert starts(load([2, a, 1, b], seed=1), range(96)) != whole


def test_weights_are_met_exactly_and_each_source_keeps_its_own_epochs(a, b):
    data = load([0.3, a, 0.7, b])
    seen = np.array(starts(data, range(200)))
    assert ((seen < 1000).reshape(20, 10).sum(1) == 3).all()
    assert sorted(seen[seen < 1000][:50]) == list(range(0, 400, 8))
    for epoch in seen[seen >= 1000].reshape(7, 20):
        assert sorted(epoch) == list(range(1000, 1160, 8))
    assert data.epochs(200) == {"a": 1.2, "b": 7.0}
    assert starts(load([3, a, 7, b]), range(200)) == seen.tolist()


def test_unweighted_sources_are_one_epoch_together(a, b):
    everything = [*range(0, 400, 8), *range(1000, 1160, 8)]
    data = load([a, b])
    assert sorted(starts(data, range(70))) == sorted(starts(data, range(70, 140))) == everything


def test_validation_is_whole_and_the_same_for_every_seed(a, b, tmp_path):
    one, other = (load([a], [b], seed=seed).validation["b"] for seed in (0, 1))
    assert len(one) == 20
    assert starts(one, range(20)) == starts(other, range(20))
    assert sorted(starts(one, range(20))) == list(range(1000, 1160, 8))

    (tmp_path / "sub").mkdir()
    namesake = counting(tmp_path / "sub" / "b", 0, 9)
    assert list(load([a], [b, namesake]).validation) == [b, namesake]


def test_identity_follows_content_and_weights_but_not_paths(a, b, tmp_path):
    identity = json.loads(json.dumps(load([1, a, 3, b]).identity()))
    moved = tmp_path / "moved"
    for suffix in (".bin", ".idx"):
        shutil.copy(a + suffix, f"{moved}{suffix}")
    assert load([0.25, moved, 0.75, b]).identity() == identity
    assert load([1, a, 2, b]).identity() != identity
    assert load([3, b, 1, a]).identity() != identity
    with Path(f"{moved}.bin").open("r+b") as file:
        file.seek(301)
        file.write(b"\x01")
    assert load([1, moved, 3, b]).identity() != identity


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([0.5, "a", "b"], "weight before every one"),
        (["a", 0.5], "weight before every one"),
        ([{"a": 1}], "weight before every one"),
        ([0, "a", 1, "b"], "above 0"),
        ([float("nan"), "a"], "above 0"),
        (["a", "a"], "a twice"),
    ],
)
def test_a_bad_list_of_sources_is_refused(train, message):
    with pytest.raises(UserError, match=f"data.train.*{message}"):
        TrainingData(DataConfig(train), 0, 272)


@pytest.mark.parametrize(("name", "number"), [("2023", 2023), ("2023_01", 202301), ("1.10", 1.1)])
def test_a_weight_that_is_also_a_source_is_ambiguous(a, tmp_path, monkeypatch, name, number):
    monkeypatch.chdir(tmp_path)
    assert len(load([number, a]).sources) == 1
    counting(tmp_path / name, 0, 99)
    with pytest.raises(UserError, match=rf"ambiguous.*write \./{name}\."):
        load([number, a])
    assert len(load([f"./{name}", a]).sources) == 2


def test_validating_on_training_tokens_is_refused_under_any_name(a, b, tmp_path):
    copy = counting(tmp_path / "copy", 0, 8 * 50 + 5)
    for valid in (a, f"{a}.bin", copy):
        with pytest.raises(UserError, match=r"data\.valid holds the same tokens as .*a in"):
            load([b, a], [valid])


def test_settings_that_would_do_nothing_are_refused(a, b):
    with pytest.raises(UserError, match=r"data\.valid .* takes no weights"):
        TrainingData(DataConfig([a], [1, b]), 0, 272)
    with pytest.raises(UserError, match=r"data\.end_token is 0, but .* with 256"):
        load([], end_token=0)


def test_a_batch_knows_each_rows_source_in_the_order_of_data_train(a, b):
    data = load([1, a, 3, b])
    resumed = load([3, b, 1, a]).mixture.changed_to(data.mixture)
    assert resumed.names == ["b", "a"]
    for mixture in (None, resumed):
        batch = data.read(range(20), mixture)
        assert batch.sources.tolist() == (batch.tokens[:, 0] >= 1000).long().tolist()


def test_an_end_token_inside_a_document_does_not_end_it(tmp_path, no_processes):
    texts = write(tmp_path / "chats.jsonl", jsonl(["a<|endoftext|>b", "cdefg"]))
    prefix = prepare(tmp_path / "chats", texts, "--keep-special-tokens")
    batch = load([prefix], reset_at_documents=True).read(range(1))
    assert batch.tokens[0, :5].tolist() == [97, 256, 98, 256, 99]
    assert batch.documents.tolist() == [[0, 0, 0, 0, 1, 1, 1, 1]]


def test_a_missing_file_is_named_with_its_setting_and_neighbours(a, tmp_path):
    with pytest.raises(UserError, match=rf"(?s)data.valid: .*typo.idx does not exist.*{a}"):
        load([a], [tmp_path / "typo"])


def test_a_source_shorter_than_one_sample_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"8 tokens.*data\.seq_len"):
        load([counting(tmp_path / "short", 0, 8)])


def test_an_id_outside_the_vocabulary_stops_the_start(a, b, tmp_path):
    load([a], vocab_size=405)
    with pytest.raises(UserError, match=r"token id 404.*model\.vocab_size"):
        load([a], vocab_size=404)
    with pytest.raises(UserError, match="token id 1160"):
        load([a], [b], vocab_size=405)
    with pytest.raises(UserError, match="token id -1"):
        load([write_with_megatron(tmp_path / "signed", [[1] * 20, [-1]], np.int32)])
    with pytest.raises(UserError, match=r"tokenizer bytes.*model\.vocab_size to 272"):
        load([], vocab_size=256)


def test_an_id_that_the_start_did_not_see_never_reaches_a_batch(tmp_path):
    prefix = tmp_path / "large"
    tokens = np.zeros(10_000_000, np.uint16)
    tokens[50_000] = 300
    builder = megatron().IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    data = load([prefix], vocab_size=272, seq_len=100_000)
    with pytest.raises(UserError, match="token id 300"):
        for sample in range(99):
            assert data.read(range(sample, sample + 1)).tokens.max() < 272


def test_the_builtin_corpus_is_text_with_a_share_held_out():
    def documents(corpus):
        tokens = corpus.read(0, corpus.token_count)
        pieces = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
        return {piece[:-1].astype(np.uint8).tobytes() for piece in pieces}

    train, held_out = map(documents, builtin_corpora())
    assert not train & held_out
    assert Path(shutil.__file__).read_bytes() in train | held_out
    assert any(str.casefold.__doc__.encode() in document for document in train | held_out)

    data = load([], vocab_size=272, seq_len=2048, reset_at_documents=True)
    assert len(data.sources[0]) > 2000
    assert len(data.validation["python"]) > 20
    batch = data.read(range(200))
    assert batch.documents.max() > 0
    assert torch.equal(batch.documents.diff() == 1, batch.tokens[:, :-2] == 256)


@pytest.mark.slow
def test_another_process_builds_the_same_corpus_and_imports_no_preparing_library():
    script = """
import sys
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.training_data import TrainingData
data = TrainingData(DataConfig(seq_len=8), 0, 272)
print(data.identity(), data.read(range(4)).tokens.tolist())
assert not {"megatron", "datasets", "pyarrow", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    data = load([])
    assert output.strip() == f"{data.identity()} {data.read(range(4)).tokens.tolist()}"


def test_sources_with_different_start_tokens_are_refused(tmp_path, no_processes):
    prefixes = []
    for name, around in ("with", "<s> $A"), ("without", "$A"):
        tokenizer = save_tokenizer(tmp_path / f"{name}-start", around=around)
        text = write(tmp_path / f"{name}.jsonl", jsonl([name] * 9))
        prefixes.append(str(prepare(tmp_path / name, text, "--tokenizer", tokenizer)))
    with pytest.raises(UserError, match="different start tokens"):
        TrainingData(DataConfig(train=prefixes, seq_len=4), 0, 1024)


def test_a_list_without_its_brackets_gets_a_hint():
    with pytest.raises(UserError, match=r"add brackets: 'data\.train=\[web,code\]'"):
        TrainingData(DataConfig(train=["web,code"]), 0, 272)
