"""Which files `m2m prepare` reads, refuses and passes over."""

import gzip
import os

import pytest

from mamba2_megatron.data.prepare import held_out, report
from mamba2_megatron.errors import UserError
from tests.data.helpers import jsonl, prepare, read_texts, write

pytestmark = pytest.mark.usefixtures("no_processes")


def make(folder, *names):
    """Files whose one document is their own name."""
    paths = []
    for name in names:
        content = name.encode() if name.endswith(".txt") else jsonl([name])
        paths.append(write(folder / name, gzip.compress(content) if ".gz" in name else content))
    return paths


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"),
        ("Stories-train.txt", "Stories-valid.txt"),
        ("StoriesTrain.txt", "StoriesValid.txt"),
        ("00.jsonl", "dev.jsonl"),
        ("wiki.train.txt", "wiki.TEST.txt"),
        ("a.jsonl", "shard_val03.jsonl"),
        ("a.jsonl", "held-out.json"),
        ("a.jsonl", "testset.jsonl"),
        ("a.jsonl", "valsplit.jsonl"),
        ("train/en/0.jsonl", "dev/en/0.jsonl"),
        ("en/train/0.jsonl", "en/eval/2020/0.jsonl"),
        ("train/train.jsonl", "val/train.jsonl"),
        ("eval-corpus-train.txt", "eval-corpus-test.txt"),
    ],
)
def test_held_out_files_beside_others_are_refused_however_they_are_named(tmp_path, train, held_out):
    paths = make(tmp_path / "in", train, held_out)
    for inputs in ([tmp_path / "in"], paths, [tmp_path / "in/**"]):
        with pytest.raises(UserError, match=f"in/{held_out} looks held out"):
            prepare(tmp_path / "out", *inputs)
    assert os.listdir(tmp_path) == ["in"]  # noqa: PTH208


def test_training_text_is_not_mistaken_for_held_out(tmp_path, capsys):
    names = ["contest.txt", "device.txt", "evaluate.txt", "interval.txt", "threshold-outs.txt"]
    make(tmp_path / "dev/in", *names)
    assert read_texts(prepare(tmp_path / "a", tmp_path / "dev/in")) == names
    make(tmp_path / "dev/in", "unit-test.txt")
    out = prepare(tmp_path / "b", tmp_path / "dev/in", "--include-held-out")
    assert read_texts(out) == [*names, "unit-test.txt"]
    assert capsys.readouterr().out.count("Train with: data.train=") == 2


def test_where_a_corpus_lives_does_not_make_it_held_out():
    for training in ("/mnt/web/train.jsonl", "/data/web/0.jsonl"):
        assert not held_out.refuse_mixture(["/mnt/home/dev/books/0.jsonl", training])
    assert not held_out.refuse_mixture(["/scratch/test/books/0.jsonl", "/data/web/0.jsonl"])
    with pytest.raises(UserError, match="/scratch/test/en"):
        held_out.refuse_mixture(["/data/train/en/0.jsonl", "/scratch/test/en/0.jsonl"])


def test_held_out_files_are_prepared_when_asked_for_and_offered_for_validation(tmp_path, capsys):
    paths = make(tmp_path, "in/val.jsonl", "in/test.jsonl")
    with pytest.raises(UserError, match="looks held out"):
        prepare(tmp_path / "out", tmp_path / "in")
    assert read_texts(prepare(tmp_path / "out", *paths)) == ["in/val.jsonl", "in/test.jsonl"]
    assert f"Validate with: data.valid={tmp_path}/out" in capsys.readouterr().out
    make(tmp_path, "validation/00.jsonl")
    assert read_texts(prepare(tmp_path / "b", tmp_path / "validation")) == ["validation/00.jsonl"]
    assert f"Validate with: data.valid={tmp_path}/b" in capsys.readouterr().out


def test_a_folder_gives_its_data_and_lists_all_else(tmp_path, capsys):
    folder = tmp_path / "in"
    data = ["metadata.json", "part-0.json", "part-1.jsonl"]
    make(folder, *data)
    others = {
        "LICENSE.txt": b"All rights reserved.",
        "LICENSE-APACHE-2.0.txt": b"Some rights reserved.",
        "README.md": b"A corpus.",
        "sha256sums.txt": b"00",
        "part-1.jsonl.md5": b"00",
        "dataset_info.json": b'{\n "features": {"text": "string"}\n}',
        "config.json": b'{"size": 1}\n',
        "cover.png": b"\x89PNG",
        ".draft.txt": b"Not yet.",
        "empty.jsonl": b"",
    }
    for name, content in others.items():
        write(folder / name, content)
    assert read_texts(prepare(tmp_path / "out", folder)) == data
    log = capsys.readouterr().err
    assert all(f"Passed over: {folder / name} (" in log for name in others)
    assert log.count("Passed over") == len(others)
    assert read_texts(prepare(tmp_path / "named", folder / "LICENSE.txt")) == [
        "All rights reserved."
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("part-1.gz", gzip.compress(b"{}"), "Cannot tell the format of {}"),
        ("part-00001", b"{}", "Cannot tell the format of {}"),
        ("01.jsonl.zst.part", b"", "Cannot tell the format of {}"),
        ("rows.csv", b"text\nx", "Cannot tell the format of {}"),
        ("rows.arrow", b"", "Cannot tell the format of {}"),
        ("01.jsonl.zst", b"", "{}: it has 0 bytes, so it was cut short"),
        ("01.txt.gz", b"", "{}: it has 0 bytes"),
        ("01.parquet", b"", "{}: it has 0 bytes"),
        ("array.json", b'[{"text": "x"}]', "{}, line 1 is no JSON object"),
        ("array.json", b'[\n{"text": "x"}\n]', "{}, line 1 begins a JSON array"),
        ("indented.json", b'{\n"text": "x"\n}', "{}, line 1 is not one whole JSON object"),
        ("other-key.json", b'{"body": "x"}\n{"body": "y"}', "{}, line 1 has no field"),
        ("big.txt", b"version https://git-lfs.github.com/spec/v1\n", "{} is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_data_that_cannot_be_read_is_refused_by_name(tmp_path, name, content, message):
    make(tmp_path / "in", "part-0.json", "LICENSE.txt")
    with pytest.raises(UserError, match=message.format(write(tmp_path / "in" / name, content))):
        prepare(tmp_path / "out", tmp_path / "in")


def test_a_broken_link_a_pipe_and_an_unreadable_folder_are_refused(tmp_path, monkeypatch):
    make(tmp_path / "in", "a.txt", "private/b.txt")
    for create in (os.mkfifo, lambda path: path.symlink_to("gone")):
        create(tmp_path / "in/c.json")
        with pytest.raises(UserError, match=r"c\.json is a broken link, a pipe"):
            prepare(tmp_path / "out", tmp_path / "in")
        (tmp_path / "in/c.json").unlink()

    def scandir(path, real=os.scandir):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(UserError, match=r"Permission denied.*private"):
        prepare(tmp_path / "out", tmp_path / "in")


def test_links_in_a_loop_give_each_file_once(tmp_path, capsys):
    make(tmp_path / "in", "m.txt", "sub/n.txt")
    for link, target in {"a": ".", "b": ".", "c": "sub", "sub/up": "..", "d.txt": "m.txt"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    assert read_texts(prepare(tmp_path / "folder", tmp_path / "in")) == ["m.txt", "sub/n.txt"]
    assert f"in/d.txt (the same as {tmp_path}/in/m.txt)" in capsys.readouterr().err
    pattern = tmp_path / "in/**/[mn].txt"
    assert read_texts(prepare(tmp_path / "pattern", pattern)) == ["m.txt", "sub/n.txt"]


def test_the_output_may_lie_in_the_input_folder(tmp_path, capsys):
    make(tmp_path, "a.jsonl")
    write(tmp_path / "b.jsonl", b"{")
    with pytest.raises(UserError, match=r"b\.jsonl"):
        prepare(tmp_path / "out", tmp_path, "--save-every", 0)
    make(tmp_path, "b.jsonl")
    for _ in range(2):
        assert read_texts(prepare(tmp_path / "out", tmp_path)) == ["a.jsonl", "b.jsonl"]
    assert "prepared already" in capsys.readouterr().err


def test_a_long_list_of_files_passed_over_ends_in_a_count(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(report, "_MOST_FILES_LISTED", 2)
    make(tmp_path / "in", "a.txt", *(f"{i}.png" for i in range(7)))
    prepare(tmp_path / "out", tmp_path / "in")
    assert "Passed over: 5 more named *.png" in capsys.readouterr().err


@pytest.mark.slow
def test_a_split_hides_neither_held_out_files_nor_dropped_ones(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # To `datasets`, the first folder has only a training split, and the second has none.
    for name, listed in ("Holdout", "Holdout.jsonl (held out)"), ("dev", "dev (validation)"):
        make(tmp_path / name, "00.jsonl", f"{name}.jsonl", "LICENSE.txt")
        out = prepare(tmp_path / f"{name}-out", tmp_path / name, "--split", "train")
        assert read_texts(out) == ["00.jsonl"]
        assert listed in capsys.readouterr().err
    make(tmp_path / "a", "train/0.jsonl", "train/unit-test.jsonl")
    with pytest.raises(UserError, match=r"unit-test\.jsonl looks held out"):
        prepare(tmp_path / "out", tmp_path / "a", "--split", "train")

    make(tmp_path / "b", "train/0.jsonl", "train/1.jsonl", "extra.jsonl", "test/0.jsonl")
    out = prepare(tmp_path / "out", tmp_path / "b", "--split", "train")
    assert read_texts(out) == ["train/0.jsonl", "train/1.jsonl"]
    log = capsys.readouterr().err
    assert "b/extra.jsonl (data, but in no split" in log
    assert "b (test)" in log

    make(tmp_path / "b", "train/2.txt")
    with pytest.raises(UserError, match=r"train/2\.txt is named as part of"):
        prepare(tmp_path / "mixed", tmp_path / "b", "--split", "train")
