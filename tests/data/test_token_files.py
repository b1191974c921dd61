"""Files that megatron-core wrote, whole, sliced, damaged and huge."""

import os
import random
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.errors import UserError
from tests.data.helpers import load, write_with_megatron

DOCUMENTS = [list(range(start, start + 25)) for start in range(0, 250, 25)]


@pytest.fixture
def prefix(tmp_path):
    return write_with_megatron(tmp_path / "corpus.v1", DOCUMENTS)


def cut_into_slices(prefix, size):
    """As Pythia's are named: the last slice is N of N."""
    content = Path(f"{prefix}.bin").read_bytes()
    Path(f"{prefix}.bin").unlink()
    starts = range(0, len(content), size)
    for i, start in enumerate(starts):
        path = Path(f"{prefix}-{i:05d}-of-{len(starts) - 1:05d}.bin")
        path.write_bytes(content[start : start + size])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_every_token_type_loads(tmp_path, dtype):
    corpus = open_corpus(write_with_megatron(tmp_path / "corpus", DOCUMENTS, dtype))
    assert (corpus.token_count, corpus.document_count, corpus.tokenizer) == (250, 10, None)
    assert corpus.read(3, 250).tolist() == list(range(3, 250))


def test_either_file_name_stands_for_the_prefix(prefix):
    assert open_corpus(f"{prefix}.bin").name == open_corpus(f"{prefix}.idx").name == prefix


@pytest.mark.parametrize("seed", range(6))
def test_document_numbers_follow_the_index(tmp_path, seed):
    """Documents of several sequences, of one token and of none. A token is its document."""
    rng = random.Random(seed)
    documents = [
        tuple([number] * rng.choice([0, 1, 1, 2, 8, 19]) for _ in range(rng.randint(0, 3)))
        for number in range(60)
    ]
    data = load([write_with_megatron(tmp_path / "corpus", documents)], reset_at_documents=True)
    batch = data.read(range(len(data.sources[0])))
    expected = [np.unique(row[:-1], return_inverse=True)[1] for row in batch.tokens.numpy()]
    assert batch.documents.dtype == torch.int32
    assert np.array_equal(batch.documents, expected)


def test_slices_read_as_the_whole_file_even_when_cut_inside_a_token(prefix):
    whole = load([prefix], reset_at_documents=True)
    cut_into_slices(prefix, 37)
    sliced = load([prefix], reset_at_documents=True)
    assert sliced.identity() == whole.identity()
    assert torch.equal(sliced.read(range(31)).tokens, whole.read(range(31)).tokens)
    assert torch.equal(sliced.read(range(31)).documents, whole.read(range(31)).documents)


@pytest.mark.parametrize("missing", [0, 5, 13])
def test_a_missing_slice_is_noticed(prefix, missing):
    cut_into_slices(prefix, 37)
    Path(f"{prefix}-{missing:05d}-of-00013.bin").unlink()
    with pytest.raises(UserError, match=r"13 \.bin slices"):
        open_corpus(prefix)


def test_ready_made_samples_stay_whole_and_take_documents_from_the_end_token(tmp_path):
    """Pythia's preshuffled files: rows of T + 1 tokens, under an index with no documents."""
    rows = [[row, 7, 0, 7, 7, 0, 0, 7, 7] for row in range(1, 6)]
    prefix = write_with_megatron(tmp_path / "document", rows)
    index = Path(f"{prefix}.idx").read_bytes()
    Path(f"{prefix}.idx").write_bytes(index[:26] + struct.pack("<Q", 1) + index[34:-40])
    cut_into_slices(prefix, 20)

    assert sorted(load([prefix]).read(range(5)).tokens.tolist()) == rows
    with pytest.raises(UserError, match=r"data\.end_token"):
        load([prefix], reset_at_documents=True)
    batch = load([prefix], reset_at_documents=True, end_token=0).read(range(5))
    assert batch.documents.tolist() == [[0, 0, 0, 1, 1, 1, 2, 3]] * 5
    # A longer sample spans rows, and the second does not continue the first.
    batch = load([prefix], reset_at_documents=True, end_token=0, seq_len=44).read(range(1))
    assert batch.documents[0, 7:11].tolist() == [3, 3, 4, 4]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "500 bytes of tokens, but there are 498"),
        (".bin", lambda data: data + data, "500 bytes of tokens, but there are 1,000"),
        (".bin", lambda data: b"", "there are 0"),
        (".idx", lambda data: data[:-8], "its header calls for"),
        (".idx", lambda data: data[:20], "its header calls for"),
        (".idx", lambda data: b"", "no Megatron index"),
        (".idx", lambda data: b"version https://git-lfs" + data, "no Megatron index"),
        (".idx", lambda data: data[:17] + b"\x07" + data[18:], "no Megatron index of tokens"),
        (".idx", lambda data: data[:17] + b"\x04" + data[18:], "lengths and offsets disagree"),
    ],
)
def test_damage_is_refused_by_file_name(prefix, suffix, damage, message):
    path = Path(prefix + suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=message) as error:
        open_corpus(prefix)
    assert str(path) in str(error.value)


def test_a_missing_bin_is_named(prefix):
    Path(f"{prefix}.bin").unlink()
    with pytest.raises(UserError, match=r"corpus\.v1\.bin"):
        open_corpus(prefix)


def test_a_file_that_shrinks_in_use_gives_an_error_and_no_tokens(prefix):
    corpus = open_corpus(prefix)
    corpus.read(0, 1)
    os.truncate(f"{prefix}.bin", 100)
    with pytest.raises(UserError, match="shrank"):
        corpus.read(40, 60)


def test_a_corpus_of_300_billion_tokens_opens_and_reads_in_little_memory(tmp_path):
    """The .bin is sparse, but for marks that show that far offsets are read where they lie."""
    documents, length, seq_len = 1_000_000, 300_000, 2048
    prefix = tmp_path / "huge"
    with Path(f"{prefix}.idx").open("wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        np.full(documents, length, np.int32).tofile(index)
        (np.arange(documents) * length * 2).tofile(index)
        np.arange(documents + 1).tofile(index)
    Path(f"{prefix}.bin").touch()
    os.truncate(f"{prefix}.bin", documents * length * 2)

    tracemalloc.start()
    data = load([prefix], seq_len=seq_len, reset_at_documents=True)
    starts = [sample * seq_len for _, sample in data.mixture.locate(range(10**9, 10**9 + 400))]
    with Path(f"{prefix}.bin").open("r+b") as file:
        for mark, start in enumerate(starts):
            os.pwrite(file.fileno(), struct.pack("<H", mark), start * 2)
    data = load([prefix], seq_len=seq_len, reset_at_documents=True)
    batches = (data.read(range(10**9 + row, 10**9 + row + 1)) for row in range(400))
    seen = [(int(batch.tokens[0, 0]), int(batch.documents[0, -1])) for batch in batches]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    crossings = [(start + seq_len - 1) // length - start // length for start in starts]
    assert any(crossings)
    assert seen == list(enumerate(crossings))
    assert peak < 3_000_000  # any one array of the index is larger
