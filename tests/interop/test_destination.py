"""Where an export may go, and what a kill leaves there."""

import shutil
from pathlib import Path

import pytest

from mamba2_megatron import load_model
from mamba2_megatron.cli.main import main
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop import destination
from mamba2_megatron.interop.export import export
from tests.interop.models import assert_same_model, save_checkpoint, scrambled

MODEL = scrambled(pattern="M")


@pytest.mark.parametrize("linked", [False, True])
def test_places_that_retention_manages_are_refused(tmp_path, capsys, linked):
    (run := tmp_path / "run").mkdir()
    (folder := tmp_path / "scratch" if linked else run / "checkpoints").mkdir()
    if linked:
        (run / "checkpoints").symlink_to(folder)
    checkpoint = save_checkpoint(MODEL, folder / "step_000002")
    (tmp_path / "best").symlink_to(checkpoint)
    inside = ["step_000002/hf", "step_000002/a/b", "step_000009", "set_aside/hf"]
    for out in [*(run / "checkpoints" / name for name in inside), tmp_path / "best/hf"]:
        assert main(["export", str(run), str(out)]) == 2
        assert "may move or remove" in capsys.readouterr().err and not out.exists()
    assert main(["eval", str(run), "--data=x", f"--output={checkpoint}/scores.json"]) == 2
    assert "may move or remove" in capsys.readouterr().err
    export(run, run / "exports/step_000002", check=False)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moved", [0, 1, 3])
@pytest.mark.parametrize("out_exists", [False, True])
def test_a_killed_export_can_be_retried(tmp_path, monkeypatch, out_exists, moved):
    """The kill is simulated: the folder is copied as it is at that moment, and then put back."""
    source, home = save_checkpoint(MODEL, tmp_path / "source"), tmp_path / "home"
    (out := home / "out").mkdir(parents=True)
    if not out_exists:
        out.rmdir()
    moves = iter(range(moved))

    def move_or_die(path, target):
        if not out_exists or next(moves, None) is None:
            shutil.copytree(home, tmp_path / "at-the-kill")
            raise Killed
        shutil.move(path, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", move_or_die)
        patch.setattr(Path, "replace", move_or_die)
        export(source, out, check=False)
    shutil.rmtree(home)
    (tmp_path / "at-the-kill").rename(home)
    assert list(home.rglob(f"{destination.DRAFT}*"))
    (live := home / f"{destination.DRAFT}of-another-export").mkdir()

    export(source, out, check=False)
    assert_same_model(load_model(out), MODEL)
    assert list(home.rglob(".*")) == [live]


def test_overwriting_spares_a_file_of_the_users_with_the_name_of_a_new_one(tmp_path):
    source, out = save_checkpoint(MODEL, tmp_path / "source"), tmp_path / "out"
    export(source, out, check=False)
    (out / "tokenizer.json").write_text("mine")
    with pytest.raises(UserError, match=r"tokenizer\.json is no part of the earlier export"):
        export(source, out, tokenizer="bytes", check=False, overwrite=True)
    assert (out / "tokenizer.json").read_text() == "mine"
    assert_same_model(load_model(out), MODEL)


def test_options_that_would_do_nothing_are_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "source", "out", "--format=mamba_ssm", "--shard-size=1"]) == 2
    assert "--shard-size" in capsys.readouterr().err
    assert main(["export", "source", "s3://bucket/model"]) == 2
    assert "is a URL" in capsys.readouterr().err
