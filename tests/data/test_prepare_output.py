"""Workers, validation shares, parts, earlier files and interruptions."""

import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from mamba2_megatron import locks
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.prepare import encode, job, rows
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.errors import UserError
from tests.data.helpers import (
    jsonl,
    load,
    megatron,
    prepare,
    read_texts,
    read_with_megatron,
    some_texts,
    write,
    write_with_megatron,
)

TEXTS = some_texts(120)
in_threads = pytest.mark.usefixtures("no_processes")


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 1500)
    return [write(tmp_path / f"in/{i}.jsonl", jsonl(TEXTS[i * 40 :][:40])) for i in range(3)]


@pytest.fixture
def encoded_rows(monkeypatch):
    """The texts that get tokenised, as they do."""
    seen, original = [], encode._encode

    def spy(block):
        seen.extend(row for _, row in block.rows)
        return original(block)

    monkeypatch.setattr(encode, "_encode", spy)
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_worker_processes_give_the_tokenizers_own_ids_in_order(inputs, tmp_path, bpe_folder):
    mention = "It ends with <|endoftext|>, they say."
    extra = write(tmp_path / "extra.jsonl", jsonl([mention]))
    out = prepare(tmp_path / "out", *inputs, extra, "--tokenizer", bpe_folder, "--workers", 2)

    oracle = Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    oracle.no_truncation()
    oracle.no_padding()
    *documents, last = read_with_megatron(out)
    assert documents == [[*oracle.encode(text).ids, 1] for text in TEXTS]
    assert documents[0][0] == oracle.token_to_id("<s>")
    assert last.index(1) == len(last) - 1
    assert oracle.decode(last) == mention


@in_threads
def test_the_validation_share_is_apart_from_training_even_for_repeated_text(tmp_path):
    texts = some_texts(1000)
    out = prepare(
        tmp_path / "out", write(tmp_path / "in.jsonl", jsonl(texts * 2)), "--valid-share", 0.1
    )
    train, valid = read_texts(out), read_texts(f"{out}-valid")
    assert sorted(train + valid) == sorted(texts * 2)
    assert not set(train) & set(valid)
    assert 140 < len(valid) < 260


@in_threads
@pytest.mark.parametrize("parts", [2, 3, 7])
def test_parts_are_one_source(inputs, tmp_path, parts):
    flags = [*inputs, "--valid-share", 0.03]
    whole = prepare(tmp_path / "whole", *flags)
    split = tmp_path / "split"
    for part in reversed(range(parts)):
        with pytest.raises(UserError, match=r"not finished|does not exist"):
            open_corpus(split)
        prepare(split, *flags, "--parts", parts, "--part", part)

    for side in ("", "-valid"):
        corpus = open_corpus(f"{split}{side}")
        ends = corpus.read(0, corpus.token_count).tolist()
        texts = bytes(min(token, 255) for token in ends).split(b"\xff")[:-1]
        assert sorted(text.decode() for text in texts) == sorted(read_texts(f"{whole}{side}"))
    if parts <= len(inputs):
        assert load([split]).identity() == load([whole]).identity()

    # Documents come from the recorded end token, and without the records from the indexes.
    by_end_token = load([split], reset_at_documents=True).read(range(700))
    for record in tmp_path.glob("*.record.json"):
        record.unlink()
    for batch in (by_end_token, load([split], reset_at_documents=True).read(range(700))):
        assert torch.equal(batch.documents.diff() == 1, batch.tokens[:, :-2] == 256)


@in_threads
def test_parts_that_do_not_fit_together_are_refused(inputs, tmp_path):
    out = prepare(tmp_path / "out", *inputs, "--parts", 3, "--part", 1)
    with pytest.raises(UserError, match="not finished: 0,2"):
        open_corpus(out)
    with pytest.raises(UserError, match="prepared before, with --parts 3"):
        prepare(out, *inputs, "--overwrite")
    for part in (0, 2):
        prepare(out, *inputs[::-1], "--parts", 3, "--part", part)
    with pytest.raises(UserError, match="different inputs or options"):
        open_corpus(out)
    write_with_megatron(out, [[1]])
    with pytest.raises(UserError, match="in 1 and 3 parts"):
        open_corpus(out)


@in_threads
def test_parts_with_different_end_tokens_are_refused(inputs, tmp_path, bpe_folder):
    arguments = *inputs, "--tokenizer", bpe_folder, "--parts", 2
    out = prepare(tmp_path / "out", *arguments, "--part", 0)
    prepare(out, *arguments, "--part", 1, "--end-token", "<s>")
    with pytest.raises(UserError, match="different inputs or options"):
        open_corpus(out)


@in_threads
def test_the_printed_overrides_can_be_pasted_whatever_the_path(inputs, tmp_path, capsys):
    out = prepare(tmp_path / "Ann's (web, 2)", *inputs, "--valid-share", 0.5)
    data = load_config(shlex.split(capsys.readouterr().out.partition("Train with:")[2])).data
    assert (data.train, data.valid) == ([str(out)], [f"{out}-valid"])


@in_threads
def test_earlier_files_are_replaced_only_when_asked_and_only_by_whole_ones(
    inputs, tmp_path, encoded_rows, capsys
):
    out = prepare(tmp_path / "tokens/out", *inputs, "--valid-share", 0.1)
    before = contents(out.parent)
    encoded_rows.clear()
    prepare(out, *inputs, "--valid-share", 0.1)
    assert not encoded_rows

    with pytest.raises(UserError, match=r"out\.idx exists.*--overwrite"):
        prepare(out, *inputs)
    write(inputs[0], inputs[0].read_bytes().replace(b"state", b"STATE"))
    with pytest.raises(UserError, match="--overwrite"):
        prepare(out, *inputs, "--valid-share", 0.1)
    with pytest.raises(UserError, match="line 1"):
        prepare(out, inputs[1], write(tmp_path / "bad.jsonl", b"{"), "--overwrite")
    assert contents(out.parent) == before

    prepare(out, inputs[1], "--overwrite")
    assert read_texts(out) == TEXTS[40:80]
    assert not list(out.parent.glob("out-valid*"))  # its text may now be trained on
    assert capsys.readouterr().err.count(f"Removed {out}-valid") == 1


@in_threads
def test_files_from_elsewhere_are_left_alone(inputs, tmp_path):
    valid = prepare(tmp_path / "pile-valid", inputs[0])
    prepare(tmp_path / "pile", inputs[1])
    prepare(tmp_path / "pile", inputs[2], "--overwrite")
    assert read_texts(valid) == TEXTS[:40]
    foreign = write_with_megatron(tmp_path / "foreign", [[1, 2]])
    with pytest.raises(UserError, match="--overwrite"):
        prepare(foreign, inputs[0])
    assert read_with_megatron(foreign) == [[1, 2]]


@in_threads
def test_files_of_different_preparations_are_told_apart(tmp_path):
    one = prepare(tmp_path / "one", write(tmp_path / "1.jsonl", jsonl(["a", "bcd"])))
    other = prepare(tmp_path / "other", write(tmp_path / "2.jsonl", jsonl(["abc", "d"])))
    shutil.copy(f"{other}.bin", f"{one}.bin")  # of the very same size
    with pytest.raises(UserError, match="do not belong together"):
        open_corpus(one)

    Path(f"{other}.tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"other\.tokenizer\.json"):
        open_corpus(other)
    record = Path(f"{other}.record.json")
    record.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="later release"):
        open_corpus(other)
    record.write_text("{")
    with pytest.raises(UserError, match=r"record\.json is damaged"):
        open_corpus(other)


def test_a_second_job_on_one_output_is_refused(inputs, tmp_path):
    lock = locks.exclusive(write(tmp_path / "out.unfinished/lock", b""), "out", "")
    with lock, pytest.raises(UserError, match="is in use by process"):
        prepare(tmp_path / "out", *inputs)


@in_threads
def test_work_resumes_after_a_bad_row_is_mended(inputs, tmp_path, encoded_rows):
    out = tmp_path / "out"
    write(inputs[2], jsonl(TEXTS[80:119]) + b"{")
    with pytest.raises(UserError, match="line 40"):
        prepare(out, *inputs, "--save-every", 0)
    with pytest.raises(UserError, match="not finished"):
        open_corpus(out)
    with pytest.raises(UserError, match=r"unfinished work.*--overwrite"):
        prepare(out, *inputs, "--valid-share", 0.5)

    # The mended file has changed at its start too, so none of the work on it may be kept.
    write(inputs[2], jsonl(["new", *TEXTS[80:]]))
    encoded_rows.clear()
    assert read_texts(prepare(out, *inputs)) == [*TEXTS[:80], "new", *TEXTS[80:]]
    assert len(encoded_rows) == 41


@in_threads
def test_a_failure_at_any_disk_operation_resumes_to_the_same_files(tmp_path, monkeypatch):
    """From the failure on, nothing more can be renamed or removed, as after a kill."""
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 400)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    source = write(tmp_path / "in.jsonl", jsonl(TEXTS[:12]))
    flags = [source, "--valid-share", 0.4, "--save-every", 0]
    expected = contents(prepare(tmp_path / "unbroken/out", *flags).parent)

    for allowed in itertools.count():
        out, calls = tmp_path / f"{allowed}/out", itertools.count()

        def failing(function, calls=calls, allowed=allowed):
            def wrapper(*arguments, **keywords):
                if next(calls) >= allowed:
                    raise OSError(28, "No space left on device")
                return function(*arguments, **keywords)

            return wrapper

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                prepare(out, *flags)
                break
            except UserError as error:
                assert "No space left" in str(error)
        if Path(f"{out}.idx").exists():
            assert all(out.with_name(name).read_bytes() == expected[name] for name in expected)
        assert contents(prepare(out, *flags).parent) == expected
    assert allowed > 40


@in_threads
@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(job, "_SEGMENT_DOCUMENTS", 4000)
    megatron()
    peaks = []
    for count in (8000, 80_000):
        source = write(tmp_path / f"{count}.jsonl", jsonl(["short"] * count))
        tracemalloc.start()
        out = prepare(tmp_path / str(count), source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert open_corpus(out).document_count == count
    assert peaks[1] < peaks[0] + 300_000  # four bytes for each further document


@pytest.mark.slow
def test_a_killed_command_leaves_no_index_or_worker_and_resumes(tmp_path, capsys):
    texts = some_texts(3000, words=1000) * 5
    source, out = write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "out"
    command = [sys.executable, "-m", "mamba2_megatron", "prepare", source, "--output", out]
    command += ["--tokenizer", "bytes", "--workers", "2", "--save-every", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while not (tmp_path / "out.unfinished/00000003.json").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=120)  # the pipe closes when the last worker has gone
    assert process.returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("*.idx")) + list(tmp_path.glob("*.bin"))

    assert read_texts(prepare(out, source)) == texts
    assert "Resuming at row" in capsys.readouterr().err


@pytest.mark.parametrize("flag", [["--part", "0"], ["--parts=2"]])
def test_the_slurm_script_refuses_flags_that_would_override_its_array(pytestconfig, flag):
    array = {f"SLURM_ARRAY_TASK_{k}": v for k, v in {"MIN": "0", "MAX": "1", "COUNT": "2"}.items()}
    command = ["bash", pytestconfig.rootpath / "slurm/prepare.sbatch", "in.jsonl", *flag]
    result = subprocess.run(command, env=os.environ | array, capture_output=True, text=True)
    assert result.returncode == 2
    assert "The array sets --parts and --part" in result.stderr
