"""What `m2m prepare` makes of each kind of input, good and bad."""

import gzip
import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from tokenizers import Tokenizer, models

from mamba2_megatron.data.prepare import rows
from mamba2_megatron.data.prepare.inputs import describe
from mamba2_megatron.data.prepare.options import Options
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
        (b'{"text": "caf\xe9"}', "is not valid Unicode.*0xE9 at column 14.*UTF-8"),
        (b'{"text": "\\ud83d"}', r"is not valid Unicode.*escape \\ud83d.*surrogate pair"),
        (b'{"text": "a\0b"}', r"holds a zero byte \(NUL\) at column 12"),
        pytest.param(b"[" * 100_000, "is JSON that Python cannot read", id="deep"),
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


@pytest.mark.parametrize(
    ("line", "cause"), [(b"caf\xe9", "is not valid Unicode"), (b"a\0b", "holds a zero byte")]
)
def test_a_bad_line_of_a_txt_file_goes_alone(tmp_path, capsys, monkeypatch, line, cause):
    monkeypatch.setattr(rows, "_TXT_DOCUMENT_CHARACTERS", 1000)
    good = [f"line {i}\n" for i in range(500)]
    lines = [text.encode() for text in good]
    for number in (1, 301, 302, 504):
        lines.insert(number - 1, line + b"\r\n")
    source = write(tmp_path / "in.txt", b"".join(lines).removesuffix(b"\r\n"))
    assert "".join(read_texts(prepare(tmp_path / "out", source, "--skip-bad-rows"))) == "".join(
        good
    )
    log = capsys.readouterr().err
    assert all(f"in.txt, line {number} {cause}" in log for number in (1, 301, 302, 504))
    assert "Bad rows skipped: 4" in log


def test_a_parquet_string_that_is_not_utf8_is_a_bad_row(tmp_path, capsys):
    cells = pyarrow.array([text.encode() for text in TEXTS[:9]] + [b"caf\xe9", b"", b"last"])
    source = parquet(tmp_path / "in.parquet", text=cells.view(pyarrow.string()))
    with pytest.raises(UserError, match=r"in\.parquet, row 10 is not valid.*0xE9 at byte 4"):
        prepare(tmp_path / "out", source)
    for _ in range(2):  # files that are prepared already say the same
        out = prepare(tmp_path / "out", source, "--skip-bad-rows")
        assert read_texts(out) == [*TEXTS[:9], "last"]
        assert "Bad rows skipped: 1\nEmpty texts left out: 1\n" in capsys.readouterr().err


def test_a_parquet_column_is_read_if_it_is_any_type_of_text(tmp_path):
    plain = pyarrow.array(TEXTS)
    for i, cells in enumerate(
        [plain.dictionary_encode(), plain.cast("large_string"), plain.cast("binary")]
    ):
        source = parquet(tmp_path / f"{i}.parquet", text=cells)
        assert read_texts(prepare(tmp_path / str(i), source)) == TEXTS
    with pytest.raises(UserError, match=r'has list<.*string> in its column "text"'):
        prepare(tmp_path / "out", parquet(tmp_path / "lists.parquet", text=[["x"]]))


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt", "in.parquet"])
def test_a_row_past_the_limit_is_a_bad_row(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(rows, "LONGEST_ROW", 300)
    monkeypatch.setattr(rows, "_PARQUET_BLOCK_BYTES", 64)
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 64)
    longest = 300 - len('{"text": ""}') * (name == "in.jsonl")
    texts = ["a" * longest, "b" * (longest + 1), "c", "d" * 5000, "e" * longest]
    source = tmp_path / name
    if name == "in.parquet":
        parquet(source, text=texts)
    else:
        write(source, jsonl(texts) if name == "in.jsonl" else "\n".join(texts).encode())
    flags = [source, "--txt-lines"] if name == "in.txt" else [source]
    with pytest.raises(UserError, match=" 2 is longer than the limit of 67,108,864"):
        prepare(tmp_path / "out", *flags)
    assert read_texts(prepare(tmp_path / "out", *flags, "--skip-bad-rows")) == texts[::2]
    assert " 4 is longer" in capsys.readouterr().err
    # A job whose turn it is not reads on past that row.
    prepare(tmp_path / "odd", *flags, "--parts", 2, "--part", 0)
    assert read_texts(tmp_path / "odd.part-00000-of-00002") == texts[::2]


def test_a_huge_line_is_neither_held_nor_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "LONGEST_ROW", 1 << 19)
    # The file is cut short, which a reader that went on to its end would report instead.
    source = write(tmp_path / "in.jsonl.gz", gzip.compress(b"a" * 30_000_000, 1)[:-9])
    tracemalloc.start()
    with pytest.raises(UserError, match="line 1 is longer than the limit"):
        prepare(tmp_path / "out", source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_zstd_with_the_largest_window_and_skippable_frames_is_read(tmp_path):
    settings = zstandard.ZstdCompressionParameters(window_log=31, hash_log=10, chain_log=10)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    frame = stream.compress(CLEAN) + stream.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    skippable = bytes.fromhex("502a4d18 02000000 abcd")  # as pzstd writes
    source = write(tmp_path / "in.jsonl.zst", skippable + frame + skippable)
    assert read_texts(prepare(tmp_path / "out", source)) == TEXTS


@pytest.mark.parametrize("name", ["in.jsonl.gz", "in.jsonl.zst"])
def test_a_compressed_file_that_is_cut_anywhere_is_refused(tmp_path, name):
    compress = gzip.compress if name.endswith(".gz") else zstandard.compress
    first, second = compress(jsonl(TEXTS[:1])), compress(jsonl(TEXTS[1:2]))
    options = Options([name], tmp_path / "out", "bytes")
    for size in itertools.chain(range(len(first)), range(len(first) + 1, len(first + second))):
        path = write(tmp_path / name, (first + second)[:size])
        with pytest.raises(UserError, match="cut short"):
            list(rows.read_blocks(describe(str(path)), options))


def test_a_file_that_is_still_being_written_is_refused(tmp_path):
    found = describe(str(write(tmp_path / "in.jsonl", jsonl(TEXTS[:9]))))
    write(tmp_path / "in.jsonl", CLEAN)
    with pytest.raises(UserError, match="changed while the command ran"):
        list(rows.read_blocks(found, Options(["in.jsonl"], tmp_path / "out", "bytes")))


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
        (["in.jsonl", "--workers", 10**9], "at most 1,024"),
        (["in.jsonl", "--parts", 10**12, "--part", 0], "at most 99,999"),
        (["in.jsonl", "--save-every", "nan"], "from 0 to 86,400 seconds"),
        (["in.jsonl", "--save-every", -1], "from 0 to 86,400 seconds"),
        (["in.jsonl", "--output", "tokens/"], "is a folder"),
        (["in.jsonl", "--output", "s3://bucket/out"], "is a URL"),
        (["in.jsonl", "--output", "s3:/bucket/out"], "is a URL"),
        (["in.jsonl", "--split", ""], "--split is empty"),
        ([""], "An INPUT is empty"),
        (["in.jsonl", "--txt-lines"], "no input is one"),
        (["in.txt", "--text-key", "body"], "files have none"),
    ],
)
def test_a_mistaken_command_is_refused_and_leaves_nothing(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    names = {"in.jsonl": CLEAN, "in.csv": b"text\nx\n", "in.txt": b"x", "blank.jsonl": b"\n"}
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
