"""The scripts that start ranks, real or simulated."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENV = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ENV["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
SMALL = ["model=tiny_hybrid", "data.seq_len=32"]

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_the_torchrun_wrapper_trains_from_any_folder_and_keeps_arguments_whole(tmp_path):
    overrides = [*SMALL, "parallel.tp=2", "train.steps=2", "run.dir=a run; $HOME"]
    env = ENV | {"RANKS": "2", "PYTHON": sys.executable}
    command = [ROOT / "launch/torchrun.sh", *overrides]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=400)
    lines = (tmp_path / "a run; $HOME/metrics.jsonl").read_text().splitlines()
    assert [row["step"] for row in map(json.loads, lines) if "loss" in row] == [1, 2]


def test_one_rank_of_a_large_job_is_simulated(tmp_path):
    layout = ["parallel.tp=2", "parallel.sp=true", "parallel.cp=4", "train.global_batch=128"]
    options = ["--gpus=512", "--rank=3", "--compare-cp", f"--output={tmp_path / 'rank.json'}"]
    command = [sys.executable, ROOT / "tools/simulate_rank.py", *options, *SMALL, *layout]
    subprocess.run([*command, "train.micro_batch=1"], env=ENV, check=True, timeout=400)
    report = json.loads((tmp_path / "rank.json").read_text())
    plain = report["without_cp"]
    assert (report["parallel"]["dp"], report["seq_len"], report["micro_batches"]) == (64, 32, 2)
    assert (plain["parallel"]["dp"], plain["seq_len"], plain["micro_batches"]) == (256, 8, 2)
    assert report["cp_time_ratio"] == report["free_step_s"] / plain["free_step_s"]
