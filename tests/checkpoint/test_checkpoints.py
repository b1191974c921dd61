import hashlib
import json
import os
import threading
from dataclasses import asdict

import pytest
import torch

from mamba2_megatron import errors
from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.checkpoint.manifest import DamagedCheckpoint, Manifest
from mamba2_megatron.checkpoint.rank_group import ALONE
from mamba2_megatron.checkpoint.reader import (
    Checkpoint,
    is_run_or_checkpoint,
    open_checkpoint,
    saved_model_config,
)
from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.checkpoint.writer import CheckpointWriter
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.training import CheckpointConfig
from mamba2_megatron.errors import TransientError, UserError


class Saver:
    """A run whose one weight equals the step."""

    def __init__(self, run_dir, **settings):
        self.folder, self.weight = CheckpointFolder(run_dir), torch.zeros(3)
        self.tensors = {group: [("w", Piece.of(self.weight))] for group in ("model", "optimizer")}
        self.config, extras = CheckpointConfig(**settings), {"tokenizer/tokenizer.json": b"{}"}
        self.writer = CheckpointWriter(self.folder, self.config, ALONE, self.tensors, extras)

    def start(self, step):
        self.weight.fill_(step)
        config = {
            "model": asdict(ModelConfig(pattern="M" * step)),
            "checkpoint": asdict(self.config),
        }
        self.writer.save(Manifest(step, config, {}, {}), self.tensors)

    def save(self, *steps):
        for step in steps:
            self.start(step)
        self.writer.wait()
        return self.folder.of_step(steps[-1])


def rewrite_manifest(path, **changes):
    text = json.dumps(json.loads((path / "manifest.json").read_text()) | changes).encode()
    (path / "manifest.json").write_bytes(text)
    (path / "manifest.sha256").write_text(f"{hashlib.sha256(text).hexdigest()}  manifest.json\n")


def test_training_goes_on_while_the_disk_is_busy_and_nothing_shows_until_the_end(
    tmp_path, monkeypatch
):
    saver, disk = Saver(tmp_path), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk.wait(60))
    saver.start(1)
    saver.weight.fill_(-1)
    assert saver.folder.steps() == []
    disk.set()
    saver.writer.wait()
    assert open_checkpoint(tmp_path).read("w").tolist() == [1, 1, 1]


def test_every_flipped_byte_shortened_file_and_missing_file_is_found(tmp_path):
    path = Saver(tmp_path).save(1)
    files = [file for file in path.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".sha256"}  # no pickle
    for file in files:
        good = file.read_bytes()
        flips = [good[:i] + bytes([good[i] ^ 2]) + good[i + 1 :] for i in range(len(good))]
        for bad in [*flips, good[:-1], b"", good + b"\n", None]:
            file.unlink() if bad is None else file.write_bytes(bad)
            with pytest.raises(DamagedCheckpoint, match=r"manifest|" + file.name):
                Checkpoint(path).verify()
        file.write_bytes(good)
    Checkpoint(path).verify()


def test_retention_keeps_the_newest_the_milestones_and_what_is_not_ours(tmp_path):
    saver = Saver(tmp_path, keep=2, keep_every=3)
    (tmp_path / "checkpoints/step_000001.best").mkdir(parents=True)
    saver.save(*range(1, 9))
    names = sorted(path.name.removeprefix("step_00000") for path in saver.folder.path.iterdir())
    assert names == ["1.best", "3", "6", "7", "8"]
    Saver(tmp_path, keep=1).save(9)  # a resume that forgets the milestones
    assert saver.folder.steps() == [9, 6, 3]


def test_retention_keeps_what_was_saved_with_no_limit(tmp_path):
    Saver(tmp_path, keep=None).save(1, 2)
    Saver(tmp_path, keep=1).save(3, 4)
    assert CheckpointFolder(tmp_path).steps() == [4, 2, 1]


def test_retention_does_not_reach_through_a_link(tmp_path):
    original = Saver(tmp_path / "other").save(1)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / original.name).symlink_to(original)
    Saver(tmp_path, keep=1).save(2)
    assert CheckpointFolder(tmp_path).steps() == [2]
    Checkpoint(original).verify()


def test_a_save_that_does_not_read_back_costs_no_older_checkpoint(tmp_path, monkeypatch):
    saver = Saver(tmp_path, keep=1)
    saver.save(1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.pwrite(descriptor, b"?", 0))
    monkeypatch.setattr(errors, "RETRY_WAITS", [0])
    with pytest.raises(TransientError, match=r"could not save step 2.*does not match its checksum"):
        saver.save(2)
    assert [path.name for path in saver.folder.path.iterdir()] == ["step_000001"]


def test_an_unfinished_save_is_set_aside_and_replaces_the_one_before(tmp_path):
    folder = CheckpointFolder(tmp_path)
    for step in (1, 2):
        folder.draft_of_step(step).mkdir(parents=True)
        folder.tidy()
    assert sorted(path.name for path in folder.path.rglob("*")) == [
        "set_aside",
        "step_000002.unfinished",
    ]


def test_a_source_is_a_run_or_one_checkpoint_and_needs_no_optimizer(tmp_path):
    newest = Saver(tmp_path).save(1, 2)
    (newest / "optimizer-00000.safetensors").unlink()
    for source in (tmp_path, newest):
        assert is_run_or_checkpoint(source)
        checkpoint = open_checkpoint(source)
        assert checkpoint.weights.shapes == {"w": (3,)}
        assert checkpoint.model_config == saved_model_config(source) == ModelConfig(pattern="MM")
        assert checkpoint.tokenizer_folder == newest / "tokenizer"

    (newest / "model-00000.safetensors").write_bytes(b"")
    assert open_checkpoint(tmp_path).manifest.step == 1
    assert newest.exists()
    with pytest.raises(UserError, match="is damaged"):
        open_checkpoint(newest)


def test_a_hugging_face_folder_is_not_taken_for_ours(tmp_path):
    for name in ("model-00001-of-00002.safetensors", "manifest.json", "config.json"):
        (tmp_path / name).touch()
    assert not is_run_or_checkpoint(tmp_path)
    with pytest.raises(UserError, match="no checkpoint in"):
        open_checkpoint(tmp_path)


def test_a_later_format_is_refused_rather_than_passed_over(tmp_path):
    rewrite_manifest(Saver(tmp_path).save(1, 2), format_version=99)
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        open_checkpoint(tmp_path)


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    path = Saver(tmp_path).save(1)
    rewrite_manifest(path, files={"../notes.txt": {"bytes": 0, "sha256": ""}})
    with pytest.raises(DamagedCheckpoint, match="outside"):
        Checkpoint(path)
