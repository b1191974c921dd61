"""What a first job on a cluster meets. Status 2 is only for what a person must mend."""

import errno
import json
import os
import resource
import shutil
import time
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from mamba2_megatron.checkpoint.reader import Checkpoint
from mamba2_megatron.cli.main import main
from mamba2_megatron.hub import HubUnreachable
from mamba2_megatron.interop import load
from mamba2_megatron.training.report import Report
from mamba2_megatron.training.step import TrainStep
from tests.training import faults
from tests.training.runs import (
    CPU_ENV,
    assert_same_run,
    assert_same_tensors,
    rows,
    saved_steps,
    tensors,
    train,
)

pytestmark = pytest.mark.slow


def one_message(output, *parts):
    assert output.count("error:") == 1, output
    assert "Traceback" not in output, output
    for part in parts:
        assert part in output, output


def start_with_low_soft_limits():
    """Room for a few more files, which the store's server alone exceeds."""
    faults.limit_open_files(len(os.listdir("/proc/self/fd")) + 8)  # noqa: PTH208
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))

    def check():
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (hard, hard)

    faults.after_step(1, check)


def test_ranks_join_under_low_soft_limits(run_dir):
    low = dict.fromkeys(range(4), start_with_low_soft_limits)
    train(run_dir, "train.stop_at=1", "guard.join_timeout=30", ranks=4, faults=low)
    assert saved_steps(run_dir) == [1]


def test_too_low_a_hard_limit_is_named_and_no_node_is_blamed(run_dir):
    fault = partial(faults.limit_open_files, 1024, 1024)
    size = partial(faults.set_environment, WORLD_SIZE="512")
    both = {0: partial(faults.several, fault, size)}
    output = train(run_dir, "train.global_batch=512", faults=both, expect=2)
    one_message(output, "512 ranks need", "may open 1024 files", "ulimit -Hn")


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a torch that cannot start CUDA")
class TestWithoutCuda:
    REASON = "Torch not compiled with CUDA enabled"

    @pytest.mark.parametrize("ranks", [1, 2])
    def test_granted_gpus_that_cannot_start_are_refused(self, run_dir, ranks):
        output = train(run_dir, ranks=ranks, env=CPU_ENV | {"CUDA_VISIBLE_DEVICES": 0}, expect=2)
        one_message(output, "CUDA_VISIBLE_DEVICES=0 grants GPUs", self.REASON)
        assert not run_dir.exists()

    def test_one_node_that_cannot_start_cuda_is_named_and_worth_a_requeue(self, run_dir):
        fault = {1: partial(faults.set_environment, CUDA_VISIBLE_DEVICES="0")}
        output = train(run_dir, ranks=2, faults=fault, expect=1)
        one_message(output, "node1 (rank 1)", self.REASON)
        assert "node0" not in output


def test_one_bad_gpu_is_worth_a_requeue_and_a_bad_compiler_is_not(run_dir):
    output = train(run_dir, ranks=2, faults={1: faults.fail_kernel_check}, expect=1)
    one_message(output, "node1 (rank 1): The Triton kernel")
    everywhere = dict.fromkeys(range(2), faults.fail_kernel_check)
    one_message(train(run_dir, ranks=2, faults=everywhere, expect=2), "The Triton kernel")


@pytest.mark.parametrize(
    ("event", "name"),
    [
        ("open", "unfinished/model-00000"),
        ("open", "unfinished/manifest.json"),
        ("os.rename", ".unfinished"),
        ("open", "optimizer-00000"),
        ("open", "metrics.jsonl"),
        ("open", "run.json"),
        ("open", ".lock"),
        ("open", ".config.yaml.draft"),
        ("os.listdir", "checkpoints"),
    ],
)
def test_a_stale_handle_is_retried_and_changes_no_bit(unbroken, halfway, event, name):
    fault = partial(faults.fail_on_file, event, name, errno.ESTALE, times=1)
    assert "Trying again" in train(halfway, faults={0: fault})
    assert_same_run(halfway, unbroken)


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EROFS])
def test_a_lasting_fault_on_one_rank_of_a_save_is_worth_a_requeue(halfway, number):
    fault = partial(faults.fail_on_file, "open", "unfinished/model-00001", number)
    output = train(halfway, ranks=2, faults={1: fault}, expect=1)
    one_message(output, "Rank 1 could not save step 6", os.strerror(number))
    assert saved_steps(halfway) == [2, 4]


def test_a_file_that_one_node_cannot_see_does_not_cost_the_checkpoint(halfway):
    fault = partial(faults.fail_on_file, "open", "step_000004", errno.ENOENT)
    one_message(train(halfway, ranks=2, faults={1: fault}, expect=1), "only rank 1 found that")
    assert saved_steps(halfway) == [2, 4]


def test_a_failed_prune_is_a_warning_and_is_made_good_at_the_next_save(unbroken, run_dir):
    fault = partial(faults.fail_on_file, "os.remove", ".expired/model", errno.EIO, times=1)
    assert "Could not remove" in train(run_dir, "checkpoint.keep=1", faults={0: fault})
    assert [path.name for path in (run_dir / "checkpoints").iterdir()] == ["step_000008"]
    assert_same_tensors(run_dir, unbroken)


def print_timeouts_of_groups():
    def show():
        for group in dist.distributed_c10d._world.pg_map:
            seconds = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
            os.write(1, f"timeout {seconds:g}\n".encode())

    Report.sync = lambda _: show()  # called before the save, with either engine


@pytest.mark.parametrize(
    ("layout", "ranks", "groups"), [("parallel.tp=2", 4, 3), ("parallel.engine=deepspeed", 1, 2)]
)
def test_every_group_outlasts_the_step_timeout(run_dir, layout, ranks, groups):
    if "deepspeed" in layout and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    overrides = "guard.step_timeout=7200", "train.stop_at=1", layout
    output = train(run_dir, *overrides, ranks=ranks, faults={0: print_timeouts_of_groups})
    timeouts = [line for line in output.splitlines() if line.startswith("timeout")]
    assert timeouts == ["timeout 7260"] * groups


def shorten_torchs_default_timeout():
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=2)


def stall_before_the_first_stage():
    forward_backward = TrainStep.forward_backward
    TrainStep.forward_backward = lambda *arguments: time.sleep(3) or forward_backward(*arguments)


def test_a_pipeline_stage_waits_past_torchs_default_timeout(run_dir):
    everyone = dict.fromkeys(range(4), shorten_torchs_default_timeout)
    slow = partial(faults.several, shorten_torchs_default_timeout, stall_before_the_first_stage)
    train(run_dir, "parallel.pp=2", "train.stop_at=1", ranks=4, faults=everyone | {0: slow})


@pytest.mark.parametrize("folder", [".", "checkpoints"])
def test_a_read_only_run_folder_is_refused_before_the_first_step(halfway, folder):
    (halfway / folder).chmod(0o555)
    output = train(halfway, faults={0: faults.obey_permissions}, expect=2)
    (halfway / folder).chmod(0o755)
    one_message(output, f"Cannot write to run.dir={halfway}")
    assert "step 5" not in output


def test_a_run_folder_in_someone_elses_private_folder_gets_one_message(tmp_path):
    (tmp_path / "private").mkdir(0o000)
    output = train(tmp_path / "private/run", faults={0: faults.obey_permissions}, expect=2)
    (tmp_path / "private").chmod(0o700)
    one_message(output, "Permission denied", "private/run")


def test_a_run_folder_that_turns_read_only_ends_the_run_with_one_message(run_dir):
    turn = partial(faults.after_step, 2, os.chmod, run_dir / "metrics.jsonl", 0o444)
    fault = partial(faults.several, faults.obey_permissions, turn)
    one_message(train(run_dir, faults={0: fault}, expect=2), "metrics.jsonl", "its permissions")


def delete(run_dir, and_start_another):
    shutil.rmtree(run_dir)
    if and_start_another:
        run_dir.mkdir()
        (run_dir / "run.json").write_text(json.dumps({"format_version": 2, "id": "another"}))


@pytest.mark.parametrize(("ranks", "and_start_another"), [(1, False), (2, False), (1, True)])
def test_a_run_folder_that_is_deleted_ends_the_run_at_that_step(run_dir, ranks, and_start_another):
    fault = partial(faults.after_step, 3, delete, run_dir, and_start_another)
    output = train(run_dir, "checkpoint.every=4", ranks=ranks, faults={0: fault}, expect=2)
    one_message(output, "was deleted, moved or replaced")
    assert not rows(run_dir)
    assert not saved_steps(run_dir)


def test_a_resume_keeps_as_many_checkpoints_as_were_promised_until_asked(run_dir):
    every = "checkpoint.every=1"
    train(run_dir, every, "checkpoint.keep=6", "train.stop_at=5")
    output = train(run_dir, every, "train.stop_at=7")
    assert saved_steps(run_dir) == [2, 3, 4, 5, 6, 7]
    assert "Keeping the newest 6" in output
    assert f"Removed {run_dir}/checkpoints/step_000001" in output
    assert train(run_dir, every, "checkpoint.keep=3").count("Removed") == 4
    assert saved_steps(run_dir) == [6, 7, 8]


def test_a_run_folder_of_version_1_is_upgraded_only_by_a_launch_that_trains(halfway):
    record = halfway / "run.json"
    record.write_text('{"format_version": 1, "id": "old"}')
    train(halfway, "train.seed=1", expect=2)
    assert json.loads(record.read_text())["format_version"] == 1
    train(halfway, "train.stop_at=5")
    assert json.loads(record.read_text()) == {"format_version": 2, "id": "old"}


def cut_off_the_hub():
    def download(name, *_):
        raise HubUnreachable(f"The hub did not give {name}.")

    load.download = download


def test_a_hub_that_cannot_be_reached_is_worth_a_requeue(run_dir):
    options = {"faults": {0: cut_off_the_hub}, "env": CPU_ENV | {"HF_HUB_OFFLINE": 1}}
    output = train(run_dir, "train.init_from=owner/model", expect=1, **options)
    one_message(output, "did not give owner/model")


def test_an_export_finishes_while_the_run_goes_on_and_prunes(tmp_path, run_dir, monkeypatch):
    overrides = "checkpoint.keep=1", "checkpoint.every=1"
    train(run_dir, *overrides, "train.stop_at=1")
    expected = tensors(run_dir)["norm_f.weight"]
    read = Checkpoint.read
    outputs = []

    def train_on_and_then_read(checkpoint, name):
        if not outputs:
            outputs.append(train(run_dir, *overrides, "train.stop_at=3"))
        return read(checkpoint, name)

    monkeypatch.setattr(Checkpoint, "read", train_on_and_then_read)
    assert main(["export", str(run_dir), str(tmp_path / "hf"), "--dtype=fp32"]) == 0
    assert "step_000001 is being read" in outputs[0]
    assert torch.equal(load.open_source(tmp_path / "hf").read("norm_f.weight"), expected)
