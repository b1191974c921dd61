"""What `m2m prepare` makes of each kind of input, good and bad."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from tokenizers import Tokenizer, models

from mamba2_megatron.data.prepare import rows
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.errors import UserError
from tests.data.helpers import (
    jsonl,
    load,
    prepare,
    read_texts,
    read_with_megatron,
    some_texts,
    write,
    write_with_megatron,
)

pytestmark = pytest.mark.usefixtures("no_processes")

TEXTS = some_texts(30)
CLEAN = jsonl(TEXTS)
BOM = b"\xef\xbb\xbf"


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=7)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", CLEAN),
        ("[odd] name*.jsonl", CLEAN),
        ("c4.json.gz", gzip.compress(CLEAN)),
        ("PILE.JSONL.ZST", zstandard.compress(CLEAN)),
        ("members.jsonl.gz", gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:])),
        ("frames.jsonl.zst", zstandard.compress(CLEAN[:99]) + zstandard.compress(CLEAN[99:])),
        ("windows.jsonl", BOM + CLEAN.replace(b"\n", b"\r\n")),
        ("concatenated.jsonl", BOM + jsonl(TEXTS[:9]) + BOM + jsonl(TEXTS[9:])),
        ("blank-lines.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n \n")),
        ("no-last-newline.jsonl", CLEAN[:-1]),
        ("capital-key.jsonl", CLEAN.replace(b'{"text"', b'{"meta": {}, "Text"')),
        ("empty-text.jsonl", jsonl(["", *TEXTS])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_jsonl_gives_the_bytes_that_megatron_would_write(tmp_path, name, content):
    ours = prepare(tmp_path / "ours", write(tmp_path / name, content))
    theirs = write_with_megatron(tmp_path / "theirs", [[*text.encode(), 256] for text in TEXTS])
    for suffix in (".bin", ".idx"):
        assert Path(f"{ours}{suffix}").read_bytes() == Path(theirs + suffix).read_bytes()


def test_inputs_of_several_formats_keep_their_order(tmp_path):
    inputs = [
        parquet(tmp_path / "z.parquet", id=range(30), Body=TEXTS),
        write(tmp_path / "y.txt", BOM + b"one\r\n\r\ntwo\r\n"),
        write(tmp_path / "empty.txt", b""),
        write(tmp_path / "x.jsonl", b'{"body": "kept\\r\\n"}'),
        write(tmp_path / "w.txt.gz", gzip.compress(b"three")),
    ]
    files = prepare(tmp_path / "files", *inputs, "--text-key", "body")
    assert read_texts(files) == [*TEXTS, "one\n\ntwo\n", "kept\r\n", "three"]
    assert read_texts(prepare(tmp_path / "lines", inputs[1], "--txt-lines")) == ["one", "two"]


def test_a_long_txt_file_is_cut_at_line_ends_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_TXT_DOCUMENT_CHARACTERS", 100)
    text = "".join(f"line {i} é\n" for i in range(200))
    pieces = read_texts(prepare(tmp_path / "out", write(tmp_path / "book.txt", text.encode())))
    assert "".join(pieces) == text
    assert all(piece.endswith("\n") and len(piece) < 120 for piece in pieces)


def test_a_folder_or_a_pattern_gives_its_files_in_order(tmp_path):
    for name in ("b.txt", "a/z.txt", "a/y.txt", ".hidden/x.txt", "notes.md", "info.json"):
        write(tmp_path / "in" / name, name.encode())
    assert read_texts(prepare(tmp_path / "in", tmp_path / "in")) == ["a/y.txt", "a/z.txt", "b.txt"]
    assert read_texts(prepare(tmp_path / "glob", tmp_path / "in/a/*")) == ["a/y.txt", "a/z.txt"]


def test_a_linked_folder_is_read_too(tmp_path):
    write(tmp_path / "in/a.txt", b"here")
    (tmp_path / "in/more").symlink_to(write(tmp_path / "scratch/b.txt", b"linked").parent)
    assert read_texts(prepare(tmp_path / "out", tmp_path / "in")) == ["here", "linked"]


def test_a_folder_with_held_out_files_needs_a_split(tmp_path):
    write(tmp_path / "pile/train/00.jsonl", CLEAN)
    write(tmp_path / "pile/val.jsonl", CLEAN)
    with pytest.raises(UserError, match=r"val\.jsonl.*--split train"):
        prepare(tmp_path / "out", tmp_path / "pile")
    with pytest.raises(UserError, match=r"val\.jsonl would be read whole"):
        prepare(tmp_path / "out", tmp_path / "pile/val.jsonl", "--split", "train")


def test_text_that_cannot_be_read_is_not_left_out_of_a_folder(tmp_path):
    write(tmp_path / "in/a.jsonl", CLEAN)
    write(tmp_path / "in/b.jsonl.xz", b"")
    with pytest.raises(UserError, match=r"Cannot tell the format of .*b\.jsonl\.xz"):
        prepare(tmp_path / "out", tmp_path / "in")


@pytest.mark.slow
def test_datasets_picks_the_files_of_a_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    pile = tmp_path / "pile"
    write(pile / "train/00.jsonl.zst", zstandard.compress(jsonl(TEXTS[:10])))
    write(pile / "train/01.jsonl.zst", zstandard.compress(jsonl(TEXTS[10:20])))
    write(pile / "val/00.jsonl.zst", zstandard.compress(jsonl(TEXTS[20:])))
    assert read_texts(prepare(tmp_path / "a", pile, "--split", "train")) == TEXTS[:20]
    assert read_texts(prepare(tmp_path / "b", pile, "--split", "validation")) == TEXTS[20:]
    with pytest.raises(UserError, match=r"no split test.*train, validation"):
        prepare(tmp_path / "c", pile, "--split", "test")

    write(pile / "README.md", b"---\nconfigs:\n- config_name: late\n  data_files: train/01*\n---\n")
    assert read_texts(prepare(tmp_path / "d", pile, "--subset", "late")) == TEXTS[10:20]
    with pytest.raises(UserError, match="--subset"):
        prepare(tmp_path / "e", pile, "--subset", "early")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut sho', "is not one whole JSON object"),
        (b'["text"]', "is no JSON object"),
        (b'{"body": "x"}', r"has no field \"text\", but \['body'\].*--text-key"),
        (b'{"Text": "x", "TEXT": "y"}', 'has no field "text"'),
        (b'{"text": null}', "has None as"),
        (b'{"text": ["x"]}', r"has \['x'\] as"),
        (b'{"text": "caf\xe9"}', "is not valid Unicode.*UTF-8"),
        (b'{"text": "\\ud83d"}', "is not valid Unicode"),
        ('{"text": "x"}'.encode("utf-16-le"), "holds zero bytes, as UTF-16"),
    ],
)
def test_a_bad_row_is_reported_with_file_and_line(tmp_path, capsys, monkeypatch, line, message):
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 200)
    content = jsonl(TEXTS[:20]) + b"\n" + line + b"\n" + jsonl(TEXTS[20:])
    source = write(tmp_path / "in.jsonl.gz", gzip.compress(content))
    with pytest.raises(UserError, match=rf"in\.jsonl\.gz, line 22 {message}"):
        prepare(tmp_path / "out", source)
    assert list(tmp_path.iterdir()) == [source]

    assert read_texts(prepare(tmp_path / "out", source, "--skip-bad-rows")) == TEXTS
    log = capsys.readouterr().err
    assert "in.jsonl.gz, line 22" in log
    assert "Bad rows skipped: 1" in log


def test_bad_parquet_and_txt_are_reported_with_their_place(tmp_path):
    for source, message in [
        (parquet(tmp_path / "null.parquet", text=[*TEXTS, None]), "null.parquet, row 31 has None"),
        (parquet(tmp_path / "other.parquet", body=TEXTS), r"other\.parquet has no field"),
        (write(tmp_path / "latin.txt", b"one\r\ntwo\r\ncaf\xe9"), r"latin\.txt, line 3 .*UTF-8"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(tmp_path / "out", source)


@pytest.mark.parametrize("name", ["in.jsonl.gz", "in.jsonl.zst", "in.parquet"])
def test_a_download_that_was_cut_short_is_no_corpus(tmp_path, name):
    path = tmp_path / name
    compress = gzip.compress if name.endswith(".gz") else zstandard.compress
    whole = parquet(path, text=TEXTS).read_bytes() if "parquet" in name else compress(CLEAN)
    with pytest.raises(UserError, match=f"Cannot read {path}"):
        prepare(tmp_path / "out", write(path, whole[:-3]), "--skip-bad-rows")
    assert not (tmp_path / "out.idx").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo.jsonl"], "typo.jsonl does not exist"),
        (["typo/in.jsonl"], "typo/in.jsonl does not exist"),
        (["in.csv"], "Cannot tell the format of in.csv"),
        (["in.jsonl", "./in.jsonl"], "twice"),
        (["blank.jsonl"], "hold no text"),
        (["in.jsonl", "--valid-share", 5], "fraction below 1"),
        (["in.jsonl", "--valid-share", 1e-9], "30 documents for training and 0 for validation"),
        (["in.jsonl", "--parts", 4], "--part from 0 to 3"),
        (["in.jsonl", "--parts", 4, "--part", 4], "--part from 0 to 3"),
        (["in.jsonl", "--workers", 0], "1 or more"),
        (["in.jsonl", "--output", "tokens/"], "is a folder"),
    ],
)
def test_a_mistaken_command_is_refused_and_leaves_nothing(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    names = {"in.jsonl": CLEAN, "in.csv": b"text\nx\n", "blank.jsonl": b"\n"}
    inputs = {write(tmp_path / name, content) for name, content in names.items()}
    with pytest.raises(UserError, match=message):
        prepare("out", *arguments)
    assert set(tmp_path.iterdir()) == inputs


def test_a_vocabulary_past_16_bits_gets_wider_tokens(tmp_path):
    vocabulary = {f"w{i}": i for i in range(70_000)}
    write(tmp_path / "wide/config.json", json.dumps({"eos_token_id": 69_999}).encode())
    Tokenizer(models.WordLevel(vocabulary, "w0")).save(str(tmp_path / "wide/tokenizer.json"))
    source = write(tmp_path / "in.jsonl", jsonl(["w66000"]))
    out = prepare(tmp_path / "out", source, "--tokenizer", tmp_path / "wide")
    assert read_with_megatron(out) == [[66_000, 69_999]]
    assert np.array_equal(open_corpus(out).read(0, 2), [66_000, 69_999])


def test_sources_with_different_tokenizers_do_not_mix(tmp_path, bpe_folder):
    source = write(tmp_path / "in.jsonl", CLEAN)
    as_bytes = prepare(tmp_path / "a", source)
    as_bpe = prepare(tmp_path / "b", source, "--tokenizer", bpe_folder)
    assert load([as_bpe]).tokenizer.name == "small-bpe"
    with pytest.raises(UserError, match=r"tokenizer bytes and .* with small-bpe"):
        load([as_bytes], [as_bpe])
