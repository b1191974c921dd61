"""Token files that change, move, are many, or lie on a file system that falters."""

import errno
import json
import os
import random
import resource
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from mamba2_megatron import errors
from mamba2_megatron.data import token_files, watched_file
from mamba2_megatron.data.checksums import digest_tokens, join_digests
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.errors import TransientError, UserError
from tests.data.helpers import jsonl, prepare, read_texts, some_texts, write

pytestmark = pytest.mark.usefixtures("no_processes")

TEXTS = some_texts(300, words=100)
TOKENS = [token for text in TEXTS for token in [*text.encode(), 256]]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


@pytest.fixture
def prefix(tmp_path, source):
    return prepare(tmp_path / "tokens/web", source)


def plain_digest(tokens):
    total = 0
    for token in reversed(tokens):
        total = (total * 0x9E3779B97F4A7C15 + token) % 2**64
    return f"{total:016x}"


def change_token(prefix, position):
    """In place, and with the file's time put back."""
    path = Path(f"{prefix}.bin")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(2 * position)
        file.write(b"\xfe\x00")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_digest_and_checksums_are_those_of_their_definitions(prefix):
    assert open_corpus(prefix).digest == plain_digest(TOKENS)
    data = np.array(TOKENS, "<u2").tobytes()
    blocks = [data[start : start + 16_384] for start in range(0, len(data), 16_384)]
    assert np.fromfile(f"{prefix}.checksums", "<u4").tolist() == list(map(zlib.crc32, blocks))


def test_the_digest_does_not_depend_on_where_tokens_are_cut():
    rng = random.Random(0)
    tokens = np.array(rng.choices(range(200_000), k=70_000), np.int32)
    expected = plain_digest(tokens.tolist())
    for count in range(6):
        pieces = np.split(tokens, sorted(rng.choices([0, 1, 9, 65_536, 70_000], k=count)))
        assert join_digests((digest_tokens(piece), len(piece)) for piece in pieces) == expected


def test_parts_have_the_digest_of_the_whole_and_one_word_changes_it(tmp_path):
    inputs = [write(tmp_path / f"{i}.jsonl", jsonl(TEXTS[i * 100 :][:100])) for i in range(3)]
    for part in range(2):
        out = prepare(tmp_path / "out", *inputs, "--parts", 2, "--part", part)
    assert open_corpus(out).digest == plain_digest(TOKENS)
    write(inputs[2], inputs[2].read_bytes().replace(b"state", b"space", 1))
    prepare(out, *inputs, "--parts", 2, "--part", 1, "--overwrite")
    assert open_corpus(out).token_count == len(TOKENS)
    assert open_corpus(out).digest != plain_digest(TOKENS)


def test_an_edit_between_launches_is_refused_and_a_copy_is_not(prefix, tmp_path):
    copy = shutil.copytree(prefix.parent, tmp_path / "copy", copy_function=shutil.copy) / "web"
    assert open_corpus(copy).digest == open_corpus(prefix).digest
    change_token(prefix, 20_000)
    with pytest.raises(UserError, match=r"web\.bin has changed since it was prepared"):
        open_corpus(prefix)

    Path(f"{copy}.checksums").unlink()  # as by a script that copies the four older files
    assert open_corpus(copy).read(0, len(TOKENS)).tolist() == TOKENS
    change_token(copy, 20_000)
    with pytest.raises(UserError, match="do not match the digest"):
        open_corpus(copy)


def test_a_large_corpus_is_checked_as_it_is_read(prefix, monkeypatch):
    monkeypatch.setattr(token_files, "_CHECK_WHOLE_TOKENS", 0)
    change_token(prefix, 20_000)
    corpus, rng = open_corpus(prefix), random.Random(0)
    for start in [0, 16_284, 16_285, 24_575, 24_576, *rng.sample(range(len(TOKENS) - 100), 50)]:
        if start + 100 > 16_384 and start < 24_576:  # the block with the change
            with pytest.raises(UserError, match="bytes"):
                corpus.read(start, start + 100)
        else:
            assert corpus.read(start, start + 100).tolist() == TOKENS[start : start + 100]

    warnings = []
    monkeypatch.setattr(token_files.logger, "warning", lambda *words: warnings.append(words))
    os.truncate(f"{prefix}.checksums", 8)
    with pytest.raises(UserError, match=r"web\.checksums is cut short"):
        open_corpus(prefix)
    Path(f"{prefix}.checksums").unlink()
    open_corpus(prefix)
    assert [words[1].name for words in warnings] == ["web.checksums"]


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".checksums"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_changes_in_use_is_noticed(prefix, suffix, in_place):
    path = Path(f"{prefix}{suffix}")
    os.utime(path, (0, 0))  # the clock may not have moved since it was written
    corpus = open_corpus(prefix)
    path.chmod(0o640)
    corpus.check_unchanged()
    content = path.read_bytes()[::-1]
    if not in_place:
        path.unlink()
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"web{suffix} (was rewritten|has changed|is no Megatron)"):
        corpus.check_unchanged()


@pytest.mark.parametrize("stays_open", [True, False])
@pytest.mark.parametrize("copied", [True, False])
def test_files_that_are_touched_or_copied_in_use_go_on(prefix, monkeypatch, copied, stays_open):
    monkeypatch.setattr(watched_file, "_can_spare", lambda _: stays_open)
    corpus = open_corpus(prefix)
    for path in list(prefix.parent.iterdir()):
        if copied:  # as rsync does
            Path(shutil.copy(path, f"{path}.new")).replace(path)
        os.utime(path, (1, 1))
    assert corpus.read(0, len(TOKENS)).tolist() == TOKENS
    corpus.check_unchanged()
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")  # one touch costs one check
        corpus.check_unchanged()

    change_token(prefix, 20_000)
    os.utime(f"{prefix}.bin", (2, 2))
    with pytest.raises(UserError, match=r"web\.bin has changed"):
        corpus.check_unchanged()


def test_a_new_preparation_of_the_same_size_is_no_copy(prefix, source, monkeypatch):
    """As in a large file, where the change may lie between the stretches that are compared."""
    os.utime(f"{prefix}.bin", (0, 0))
    sample = watched_file.WatchedFile.sample_checksum
    monkeypatch.setattr(
        watched_file.WatchedFile,
        "sample_checksum",
        lambda file: 0 if file.path.suffix == ".checksums" else sample(file),
    )
    corpus = open_corpus(prefix)
    write(source, source.read_bytes().replace(b"state", b"space", 1))
    prepare(prefix, source, "--overwrite")
    with pytest.raises(UserError, match=r"web\.record\.json was rewritten"):
        corpus.check_unchanged()


def test_a_new_time_on_a_file_with_no_checksums_counts_as_a_change(prefix):
    Path(f"{prefix}.checksums").unlink()
    corpus = open_corpus(prefix)
    os.utime(f"{prefix}.bin", (1, 1))
    with pytest.raises(UserError, match="no checksums to tell which"):
        corpus.check_unchanged()


def test_files_of_format_1_open_and_count_as_prepared(prefix, source, monkeypatch, capsys):
    """The recipe is the one that the release wrote for this input."""
    record = Path(f"{prefix}.record.json")
    fields = json.loads(record.read_bytes()) | {"format_version": 1, "recipe": "4107ce1e037eed41"}
    for name in ("digest", "tally", "tokenizer_settings"):
        del fields[name]
    record.write_text(json.dumps(fields))
    Path(f"{prefix}.checksums").unlink()

    corpus = open_corpus(prefix)
    assert (corpus.digest, corpus.end_token_marks_documents) == (None, True)
    assert corpus.read(0, len(TOKENS)).tolist() == TOKENS
    prepare(prefix, source)
    assert "prepared already" in capsys.readouterr().err
    assert json.loads(record.read_bytes()) == fields
    with pytest.raises(UserError, match="other inputs or options"):
        prepare(prefix, source, "--keep-special-tokens")


def test_hundreds_of_sources_leave_descriptors_free(prefix):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 100, hard))  # noqa: PTH208
    try:
        corpora = [open_corpus(prefix) for _ in range(200)]
        for corpus in corpora:
            assert corpus.read(5, 9).tolist() == TOKENS[5:9]
            assert corpus.indexed_starts(0, 2) == [0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def falter(monkeypatch, owner, name, times, code=errno.ESTALE, after=0):
    """Make a function fail so many times, once it has been called `after` times."""
    monkeypatch.setattr(errors, "RETRY_WAITS", (0, 0))
    real, calls = getattr(owner, name), iter(range(10**9))

    def faltering(*arguments, **keywords):
        if after <= next(calls) < after + times:
            raise OSError(code, os.strerror(code))
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, faltering)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [(os, "open", 0), (os, "pread", 3), (Path, "read_bytes", 0), (Path, "read_bytes", 1)],
)
def test_a_transient_fault_on_opening_is_no_user_error(prefix, owner, name, after, code):
    with pytest.MonkeyPatch.context() as patch:
        falter(patch, owner, name, 2, code, after)
        assert open_corpus(prefix).token_count == len(TOKENS)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TransientError):
        falter(patch, owner, name, 1000, code, after)
        open_corpus(prefix)


def test_a_transient_fault_on_reading_is_no_user_error(prefix, monkeypatch):
    corpus = open_corpus(prefix)
    falter(monkeypatch, os, "pread", 2)
    assert corpus.read(0, 9).tolist() == TOKENS[:9]
    falter(monkeypatch, os, "pread", 3)
    with pytest.raises(TransientError, match=r"web\.bin"):
        corpus.read(0, 9)


@pytest.mark.parametrize("after", range(0, 24, 3))
def test_prepare_goes_on_after_a_transient_fault(source, tmp_path, monkeypatch, after):
    monkeypatch.setattr("mamba2_megatron.data.prepare.rows._BLOCK_CHARACTERS", 50_000)
    falter(monkeypatch, os, "fsync", 1, after=after)
    out = prepare(tmp_path / "out", source, "--save-every", 0)
    assert read_texts(out) == TEXTS
    assert open_corpus(out).digest == plain_digest(TOKENS)
