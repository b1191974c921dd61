import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest

from mamba2_megatron.cli.main import COMMANDS, main
from tests.training.runs import CPU_ENV, PATIENCE, ROOT, SMALL, rows, torchrun


def run(*command, **options):
    options = {"env": os.environ | CPU_ENV, "timeout": PATIENCE} | options
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_mistyped_setting_is_refused_before_torch_loads(tmp_path):
    result = run(
        sys.executable, "-X", "importtime", ROOT / "train.py", "train.stpes=2", cwd=tmp_path
    )
    assert result.returncode == 2
    assert "error: There is no setting" in result.stderr
    assert "torch" not in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [([], 2, "Tokenise text"), (["--version"], 0, version("mamba2-megatron"))]
    + [([name, "--help"], 0, f"\n  m2m {name} ") for name in COMMANDS],
)
def test_the_help_lists_the_commands_and_each_has_an_example(capsys, arguments, status, expected):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == status
    assert expected in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "mamba2_megatron", "plan", "--gpus=1", "--no-data"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=PATIENCE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_an_option_may_stand_between_overrides(capsys):
    assert main(["train", "train.steps=7", "--show", "train.seed=9"]) == 0
    assert {"  steps: 7", "  seed: 9"} <= set(capsys.readouterr().out.splitlines())


def test_ranks_do_not_start_ranks_of_their_own(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["train", "--ranks=2"]) == 2
    assert "Leave out --ranks" in capsys.readouterr().err


def test_each_process_of_a_preparing_job_reports_its_own_mistake(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    arguments = [str(tmp_path / "none.txt"), f"--output={tmp_path}/out", "--tokenizer=bytes"]
    assert main(["prepare", *arguments]) == 2
    assert "none.txt does not exist" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "message"), [("train.stpes=1", "There is no setting"), ("--lr=1", "argument --lr")]
)
def test_a_mistake_is_printed_once_under_torchrun(mistake, message):
    result = run(*torchrun(3), mistake)
    assert result.returncode != 0
    assert result.stderr.count(message) == 1


@pytest.mark.slow
def test_a_wheel_is_pure_and_trains_away_from_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        tmp_path,
        cwd=ROOT,
        check=True,
    )
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert not (tmp_path / "conf").exists()
    shutil.copy(
        tmp_path / "mamba2_megatron/conf/model/tiny.yaml",
        tmp_path / "mamba2_megatron/conf/model/only_here.yaml",
    )
    run(
        sys.executable,
        "-m",
        "mamba2_megatron",
        "train",
        "model=only_here",
        *SMALL,
        cwd=tmp_path,
        check=True,
    )
    assert len(rows(tmp_path / "runs/only_here")) == 8


LION = f"--plugin={ROOT / 'tests/optim/lion.py'}"


@pytest.mark.parametrize(
    "command", [["sweep", "miniature/*_d32", "--show"], ["plan", "--gpus=1", "--no-data"]]
)
def test_a_plugin_is_in_the_command_lines_that_are_printed(capsys, command):
    assert main([*command, "optim=lion", LION]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "optim=lion" in line]
    assert lines
    assert all(LION in shlex.split(line) for line in lines)


@pytest.mark.slow
def test_a_plugin_reaches_the_ranks(tmp_path):
    arguments = "--ranks=1", LION, "optim=lion", *SMALL, f"run.dir={tmp_path}"
    run(sys.executable, ROOT / "train.py", *arguments, check=True)
    assert len(rows(tmp_path)) == 8
