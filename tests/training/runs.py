"""Real `m2m train` processes for tests, and what they leave behind."""

import json
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.cli.main import main
from tests import forked

ROOT = Path(__file__).parents[2]
PATIENCE = 240
SMALL = (
    "model.pattern=MM",
    "data.seq_len=32",
    "train.global_batch=4",
    "train.steps=8",
    "train.valid_samples=6",
    "checkpoint.every=2",
)
# What a row says of the machines, and not of the training.
MEASURED = {"tokens_per_s", "mfu", "data_wait_s", "peak_memory_gib"}
MEASURED |= {"slowest_rank", "slowest_rank_lag_s"}
CPU_ENV = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
GPU_ENV = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@dataclass
class Outcome:
    statuses: list[int]
    output: str


class Launched:
    """One job. `faults` maps a rank to a function that its process calls first."""

    def __init__(self, run_dir, *overrides, ranks=1, faults=None, base=SMALL, env=CPU_ENV):
        self.start(["train", *base, f"run.dir={run_dir}", *overrides], ranks, faults, env)

    def start(self, arguments, ranks, faults, env):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self.processes = []
        port = free_port()
        for rank in range(ranks):
            place = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}
            place |= {"MASTER_PORT": port, "SLURMD_NODENAME": f"node{rank}"}
            place["NCCL_HOSTID"] = f"node{rank}"  # lets ranks share one card
            args = arguments, env | place, self._log.name, (faults or {}).get(rank)
            self.processes.append(forked.start(_run, *args))

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        with self._log:
            output = self._log.read()
        assert None not in statuses, f"the job did not end:\n{output}"
        return Outcome(statuses, output)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def _run(arguments, env, log, fault):
    os.environ.update({name: str(value) for name, value in env.items()})
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if fault:
        fault()
    sys.exit(main(arguments))


def train(run_dir, *overrides, expect=0, **options):
    """Run a job to its end, check every rank's exit status, and return what it printed."""
    outcome = Launched(run_dir, *overrides, **options).wait()
    assert set(outcome.statuses) == {expect}, f"{outcome.statuses}\n{outcome.output}"
    return outcome.output


def torchrun(ranks, *options):
    """The start of a command line."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, *address, *options, str(ROOT / "train.py")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def rows(run_dir, name="metrics.jsonl"):
    path = run_dir / name
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def untimed(row):
    return {key: value for key, value in row.items() if key not in MEASURED}


def column(run_dir, key):
    return [row[key] for row in rows(run_dir)]


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in run_dir.glob("checkpoints/step_*"))


def tensors(source):
    """Every weight and Adam moment of a checkpoint."""
    checkpoint = open_checkpoint(source)
    groups = checkpoint.weights, checkpoint.moments
    return {name: group.read(name) for group in groups for name in group.shapes}


def assert_same_tensors(source, expected):
    torch.testing.assert_close(tensors(source), tensors(expected), rtol=0, atol=0)


def assert_same_run(run_dir, expected):
    """The same rows but for their timing, and the same last checkpoint, bit for bit."""
    assert [*map(untimed, rows(run_dir))] == [*map(untimed, rows(expected))]
    assert_same_tensors(run_dir, expected)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
