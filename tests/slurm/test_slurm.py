import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from mamba2_megatron.data.token_files import open_corpus
from tests.slurm.cluster import PATH, PROGRAMS, start_cluster
from tests.training.runs import ROOT, SMALL, assert_same_run, rows, saved_steps, train, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(shutil.which(name, path=PATH) for name in PROGRAMS), reason="needs Slurm"
    ),
]

TWO_RANKS = "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"
AWKWARD = "my run; $(touch oops) & 'a=b,c' \"*\""


@pytest.fixture(scope="module")
def daemons():
    # Not under pytest's folder: a socket's path must be short, and munge's open to all.
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o755)
        with start_cluster(Path(home)) as started:
            yield started


@pytest.fixture
def cluster(daemons):
    yield daemons
    daemons.drain()  # a job left by one failure would hold the nodes from every later test


def log_of(folder):
    return "".join(path.read_text() for path in folder.glob("slurm-*.out"))


def test_a_job_that_is_signalled_then_preempted_ends_as_an_unbroken_one(cluster, tmp_path):
    overrides = "train.steps=100", "checkpoint.every=1000"
    run_dir = tmp_path / AWKWARD
    job = cluster.submit(
        tmp_path, TWO_RANKS, "train.sbatch", *SMALL, *overrides, f"run.dir={run_dir}"
    )
    wait_until(lambda: rows(run_dir))
    cluster.run("scancel", "--signal=USR1", job)  # what --signal sends before the time limit
    wait_until(lambda: saved_steps(run_dir) and len(rows(run_dir)) > saved_steps(run_dir)[0])
    cluster.run("scontrol", "requeue", job)  # what a pre-emption does: SIGTERM, and a requeue

    ended = cluster.wait_for(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "2"), log_of(tmp_path)
    assert len(saved_steps(run_dir)) == 3
    assert log_of(tmp_path).count("Resuming from") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == [AWKWARD, f"slurm-{job}.out"]
    train(tmp_path / "unbroken", *overrides, ranks=2)
    assert_same_run(run_dir, tmp_path / "unbroken")


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, tmp_path):
    overrides = *SMALL, "train.steps=99999", "checkpoint.every=99999", "run.dir=run"
    job = cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", *overrides)
    wait_until(lambda: rows(tmp_path / "run"))
    cluster.run("scancel", job)
    ended = cluster.wait_for(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert saved_steps(tmp_path / "run") == [len(rows(tmp_path / "run"))]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.stpes=1"], "There is no setting"),
        (["optim.lr=1e30", "checkpoint.every=0"], "has diverged"),
    ],
)
def test_a_bad_configuration_or_a_diverged_run_is_not_requeued(
    cluster, tmp_path, overrides, message
):
    ended = cluster.wait_for(
        cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", *SMALL, *overrides)
    )
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "2:0", "0")
    assert log_of(tmp_path).count(message) == 1


def test_a_crash_is_requeued_a_bounded_number_of_times(cluster, tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "cache $TRITON_CACHE_DIR $SLURM_DISTRIBUTION"\nexit 1\n')
    python.chmod(0o755)
    env = {"M2M_PYTHON": str(python), "M2M_MAX_CRASHES": "1"}
    ended = cluster.wait_for(cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", **env))
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "1")
    assert "giving up" in log_of(tmp_path)
    assert len(re.findall(r"cache /tmp/m2m-triton-\S+ block:block", log_of(tmp_path))) == 4


def test_a_job_cancelled_just_before_it_requeues_stays_cancelled(cluster, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(
        '#!/bin/sh\ntrap "" TERM\n[ "$1" != requeue ] || scancel "$SLURM_JOB_ID"\n'
        f'exec {shutil.which("scontrol", path=PATH)} "$@"\n'
    )
    scontrol.chmod(0o755)
    env = {"M2M_PYTHON": "false", "M2M_MAX_CRASHES": "1", "PATH": f"{tmp_path}:{PATH}"}
    ended = cluster.wait_for(cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", **env))
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0"), log_of(tmp_path)
    assert "requeueing" in log_of(tmp_path)


def test_a_save_resets_the_count_of_crashes(cluster, tmp_path):
    overrides = *SMALL, "train.steps=99999", "run.dir=run"
    job = cluster.submit(tmp_path, ["--hold", "--nodes=1", *TWO_RANKS], "train.sbatch", *overrides)
    (tmp_path / f".m2m-crashes-{job}").write_text("3\n")  # as after three, with no tries left
    cluster.run("scontrol", "release", job)
    wait_until(lambda: len(saved_steps(tmp_path / "run")) > 1)
    os.kill(int((tmp_path / "run/.lock").read_text().split()[1]), signal.SIGKILL)
    wait_until(lambda: "Crashed" in log_of(tmp_path))
    assert "requeueing, try 1 of 3" in log_of(tmp_path)


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a torch that cannot start CUDA")
def test_a_job_that_is_granted_gpus_does_not_train_on_cpus(cluster, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nunset CUDA_VISIBLE_DEVICES\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    job = cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", *SMALL, M2M_PYTHON=str(python))
    ended = cluster.wait_for(job)
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "2:0", "0")
    assert log_of(tmp_path).count("grants GPUs, but torch") == 1


def test_an_array_prepares_a_corpus_in_parts(cluster, tmp_path):
    inputs = [tmp_path / f"{AWKWARD.replace('*', '')}{n}.jsonl" for n in range(2)]
    for path in inputs:
        path.write_text(json.dumps({"text": "abc"}) + "\n")
    arguments = *inputs, "--output", tmp_path / AWKWARD, "--tokenizer", "bytes"
    options = "--array=0-1", "--cpus-per-task=1"
    cluster.wait_for(cluster.submit(tmp_path, options, "prepare.sbatch", *arguments))
    assert open_corpus(tmp_path / AWKWARD).token_count == 8, log_of(tmp_path)


def test_a_sweep_queues_a_job_for_each_experiment(cluster, tmp_path):
    script = str(ROOT / "slurm/train.sbatch")
    launcher = shlex.join(["sbatch", "--parsable", "--nodes=1", *TWO_RANKS, script])
    overrides = "train.steps=2", "train.valid_every=0", f"run.dir={tmp_path / AWKWARD}"
    sweep = sys.executable, "-m", "mamba2_megatron", "sweep", "miniature/*_d32", *overrides
    jobs = cluster.run(*sweep, "--launcher", launcher, cwd=tmp_path).split()
    assert [cluster.wait_for(job)["JobState"] for job in jobs] == ["COMPLETED"] * 2
    saved = {run.name: saved_steps(run) for run in (tmp_path / AWKWARD).iterdir()}
    assert saved == {"mamba2_d32": [2], "transformerpp_d32": [2]}


def test_a_check_runs_on_every_node_and_is_never_requeued(cluster, tmp_path):
    job = cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", "check", "--output", AWKWARD)
    assert cluster.wait_for(job)["JobState"] == "COMPLETED", log_of(tmp_path)
    report = json.loads((tmp_path / AWKWARD).read_text())
    assert report["passed"] and len({rank["node"] for rank in report["ranks"]}) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == [AWKWARD, f"slurm-{job}.out"]

    # Training would be requeued after this status.
    job = cluster.submit(tmp_path, TWO_RANKS, "train.sbatch", "check", M2M_PYTHON="false")
    ended = cluster.wait_for(job)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0"), log_of(tmp_path)
