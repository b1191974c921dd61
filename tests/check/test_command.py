"""`m2m check` on real processes, sound and with planted faults."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from mamba2_megatron.cli.main import main
from tests.check import faults
from tests.training.faults import several
from tests.training.runs import CPU_ENV, GPU_ENV, ROOT, Launched, snapshot

NEED_A_GPU = {
    "kernels: Mamba-2",
    "kernels: mixture-of-experts",
    "kernels: FP8 casts",
    "one GPU against the CPU",
    "CUDA graphs against none",
}


class Check(Launched):
    """`nodes` has a letter for each rank's node, and `planted` lists the faults of some ranks."""

    def __init__(self, folder, nodes, planted=None, *options, env=CPU_ENV):
        self.output = folder / "report.json"
        before_starting = {
            rank: partial(several, partial(faults.on_node, node), *(planted or {}).get(rank, ()))
            for rank, node in enumerate(nodes)
        }
        arguments = ["check", f"--dir={folder}", f"--output={self.output}", *options]
        self.start(arguments, len(nodes), before_starting, env)

    def result(self, status):
        outcome = self.wait()
        assert set(outcome.statuses) == {status}, f"{outcome.statuses}\n{outcome.output}"
        print(outcome.output)
        return json.loads(self.output.read_text()), outcome.output


def named(report, status):
    return {check["name"] for check in report["checks"] if check["status"] == status}


def blamed(report):
    """The ranks of each fault, by check."""
    faulty = (check for check in report["checks"] if check["faults"])
    return {check["name"]: [fault["ranks"] for fault in check["faults"]] for check in faulty}


@pytest.mark.slow
def test_sound_machines_pass_although_one_is_slow_for_a_while(tmp_path, capsys):
    (tmp_path / "m2m-check-mine").mkdir()
    (tmp_path / "m2m-check-mine/notes.txt").write_text("the user's own")
    before = snapshot(tmp_path)
    # The first attempt makes 21 calls.
    check = Check(tmp_path, "aabbc", {1: [partial(faults.slow_matmul, calls=25)]})
    report, _ = check.result(status=0)

    assert report["passed"] and report["format_version"] == 1
    assert named(report, "not run") == NEED_A_GPU
    assert len(named(report, "passed")) == len(report["checks"]) - len(NEED_A_GPU) == 19
    links = {(link["kind"], *link["ranks"]) for link in report["links"]}
    assert links == {("within nodes", *pair) for pair in [(0, 1), (2, 3)]} | {
        ("across nodes", *pair) for pair in [(0, 2), (0, 4), (2, 4), (1, 3)]
    }
    assert snapshot(tmp_path) == before | {check.output: check.output.read_bytes()}
    assert len(list(tmp_path.iterdir())) == 2

    plan = ["plan", "--gpus=4", "--no-data", f"--measured={check.output}"]
    assert main(plan) == 2
    assert "was measured on CPUs" in capsys.readouterr().err
    check.output.write_text(json.dumps(report | {"device": "cuda"}))
    assert main([*plan, "--json"]) == 0
    cluster = json.loads(capsys.readouterr().out)["cluster"]
    assert (cluster["gpus_per_node"], cluster["measured"]) == (2, ["matmul", "nvlink", "network"])


@pytest.mark.slow
def test_planted_wrong_results_and_slow_ranks_are_named(tmp_path, capsys):
    planted = {
        0: [faults.wrong_matmul, partial(faults.garble_what_comes_from, 3)],
        1: [faults.slow_links, faults.wrong_bytes_from_the_disk],
        2: [faults.slow_matmul, faults.wrong_all_reduce],
        3: [faults.wrong_gradient_under_cp, faults.wrong_gradient_of_experts],
    }
    check = Check(tmp_path, "aaaa", planted)
    report, printed = check.result(status=1)

    assert not report["passed"]
    assert blamed(report) == {
        "matmul: speed": [[2]],
        "matmul: results": [[0]],
        "links within nodes: data": [[0, 3]],
        "links within nodes: speed": [[1]],
        "collectives within nodes": [[2]],
        "layout cp=2": [[3]],
        "layout ep=2": [[0], [3]],
        "save and resume": [[1], [2]],  # which share their gradients
    }
    assert named(report, "failed") == set(blamed(report))
    assert "rank 2 on a: slow" in printed
    assert "the link from rank 0 on a to rank 3 on a" in printed
    assert "rank 3 on a: the gradient of" in printed
    assert list(tmp_path.iterdir()) == [check.output]
    assert main(["plan", "--gpus=4", "--no-data", f"--measured={check.output}"]) == 2
    assert "a check that failed (matmul: speed; " in capsys.readouterr().err


@pytest.mark.slow
def test_a_wrong_kernel_a_wrong_replay_and_a_lost_mount_are_named(tmp_path):
    planted = {
        0: [partial(faults.stand_in_for_a_gpu, wrong_kernel=True)],
        1: [partial(faults.stand_in_for_a_gpu, wrong_replay=True), faults.lose_the_mount],
    }
    report, printed = Check(tmp_path, "ab", planted).result(status=1)
    assert blamed(report) == {
        "kernels: Mamba-2": [[0]],
        "CUDA graphs against none": [[1]],
        "save and resume": [[1]],
    }
    assert "at tp=2 sp, the loss differs in step 1" in printed
    assert {"one GPU against the CPU", "layout pp=2"} <= named(report, "passed")


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_an_older_verdict_does_not_stay(tmp_path):
    (tmp_path / "report.json").write_text('{"passed": true}')
    check = Check(tmp_path, "ab", {1: [partial(faults.freeze, tmp_path)]}, "--timeout=3")
    check.processes[0].join(240)
    check.processes[1].kill()
    outcome = check.wait()
    assert outcome.statuses[0] == 1
    assert "did not finish the matmul rate within 3 s (--timeout): rank 1 on b" in outcome.output
    assert json.loads(check.output.read_text())["passed"] is False


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_starts_its_own_ranks(tmp_path):
    folder = tmp_path / "-my disk; $(touch oops)"
    folder.mkdir()
    command = ["check", "--ranks=2", f"--dir={folder.name}", "--output=new/report.json"]
    done = subprocess.run(
        [sys.executable, "-m", "mamba2_megatron", *command],
        cwd=tmp_path,
        env=os.environ | CPU_ENV | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("All that ran holds") == 1
    assert f"in {folder}" in done.stdout
    report = json.loads((tmp_path / "new/report.json").read_text())
    assert len(report["ranks"]) == 2
    # One link has nothing to be compared with.
    assert {"links within nodes: speed", "layout cp=2 pp=2"} < named(report, "not run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dir=absent"], "absent: No such file or directory. With --dir"),
        (["--dir=file"], "file: Not a directory"),
        (["--output=file/report.json"], "Cannot write --output file/report.json"),
        (["--output=."], "Cannot write --output .: Is a directory"),
        (["--dir=absent", "--output=file"], "absent"),
    ],
)
def test_a_bad_path_is_refused_before_any_work(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("the user's own")
    assert main(["check", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert snapshot(tmp_path) == {tmp_path / "file": b"the user's own"}


@pytest.mark.gpu
def test_two_nccl_ranks_that_share_a_card_pass(tmp_path, capsys):
    check = Check(tmp_path, "aa", env=GPU_ENV)
    report, printed = check.result(status=0)
    without_fp8 = {"kernels: FP8 casts"} if torch.cuda.get_device_capability() < (8, 9) else set()
    assert NEED_A_GPU - without_fp8 <= named(report, "passed")
    assert {"layout tp=2 sp", "links within nodes: data", "save and resume"} <= named(
        report, "passed"
    )
    assert main(["plan", "--gpus=2", "--no-data", f"--measured={check.output}"]) == 0
    assert f"Measured, in {check.output}" in capsys.readouterr().out
    with capsys.disabled():
        print(printed)
