"""What retention must spare: other people's files, and checkpoints that are being read."""

import errno
import fcntl
import itertools
import os
import shutil
from pathlib import Path

import pytest

from mamba2_megatron.checkpoint import reader
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.reader import Checkpoint, open_checkpoint
from tests.checkpoint.test_checkpoints import Saver

THEIRS = "notes.txt", "hf/model-00001.safetensors", "tokenizer/mine.json"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def add_files(folder):
    for name in THEIRS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def test_retention_deletes_no_file_that_it_did_not_write(tmp_path):
    saver = Saver(tmp_path, keep=1)
    first = saver.save(1)
    add_files(first)
    saver.save(2, 3)
    assert saver.folder.steps() == [3]
    assert files_in(first) == {*THEIRS, "REMOVED.txt"}

    saver.folder.set_aside_after(0, "rolled_back")
    Checkpoint(saver.save(1)).verify()  # the name is needed again
    assert files_in(first.parent / "set_aside/step_000001.removed") == {*THEIRS, "REMOVED.txt"}


@pytest.mark.parametrize("with_others_files", [False, True])
def test_a_removal_that_stops_at_any_file_is_finished_later(
    tmp_path, monkeypatch, with_others_files
):
    unlink = Path.unlink
    for survivor in range(6):  # two shards, the index, the tokenizer, the manifest and its checksum
        saver = Saver(tmp_path / str(survivor), keep=1)
        first = saver.save(1)
        if with_others_files:
            add_files(first)

        def failing(path, calls=itertools.count(), survivor=survivor, **options):  # noqa: B008
            if next(calls) >= survivor:
                raise OSError(errno.EIO, "Input/output error")
            unlink(path, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "unlink", failing)
            second = saver.save(2)
        assert saver.folder.steps() == [2]
        saver.folder.tidy()
        shutil.rmtree(second)
        left = {f"{first.name}/{name}" for name in (*THEIRS, "REMOVED.txt") if with_others_files}
        assert files_in(saver.folder.path) == left


def test_a_checkpoint_whose_promise_cannot_be_read_is_set_aside(tmp_path):
    first = Saver(tmp_path, keep=None).save(1)
    before = files_in(first)
    (first / "manifest.json").write_text("{")
    Saver(tmp_path, keep=1).save(2)
    assert files_in(first.parent / "set_aside/step_000001.damaged") == before


def test_a_checkpoint_stays_on_disk_for_as_long_as_it_is_read(tmp_path):
    """So nothing rests on an open file outliving its name, which NFS does not promise."""
    saver = Saver(tmp_path, keep=1)
    first = saver.save(1)
    weights = open_checkpoint(tmp_path).weights
    saver.save(2, 3)
    assert saver.folder.steps() == [3, 1]
    Checkpoint(first).verify()
    assert weights.read("w").tolist() == [1, 1, 1]
    del weights
    saver.save(4)
    assert saver.folder.steps() == [4]


def test_a_reader_finishes_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    saver = Saver(tmp_path, keep=1)
    saver.save(1)
    checkpoint = open_checkpoint(tmp_path)
    saver.save(2)
    assert saver.folder.steps() == [2]
    assert checkpoint.read("w").tolist() == [1, 1, 1]


def test_a_reader_does_not_mix_in_the_weights_that_a_rollback_saves_under_the_same_name(tmp_path):
    path = Saver(tmp_path).save(1)
    checkpoint = open_checkpoint(path)
    CheckpointFolder(tmp_path).set_aside_after(0, "rolled_back")
    Saver(tmp_path / "other").save(7).rename(path)
    assert checkpoint.read("w").tolist() == [1, 1, 1]


def test_a_checkpoint_that_expires_as_it_is_chosen_gives_way_to_the_next(tmp_path, monkeypatch):
    saver = Saver(tmp_path, keep=1)
    saver.save(1)
    list_candidates = reader._candidates

    def list_and_then_save(source):
        paths = list_candidates(source)
        if saver.folder.steps() == [1]:
            saver.save(2)
        return paths

    monkeypatch.setattr(reader, "_candidates", list_and_then_save)
    assert open_checkpoint(tmp_path).read("w").tolist() == [2, 2, 2]
