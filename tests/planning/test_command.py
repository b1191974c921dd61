"""`m2m plan`, as a user meets it."""

import json
import shlex
import subprocess
import sys
from dataclasses import asdict
from itertools import product

import pytest
import torch

from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.choice import SAME_SPEED
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import GIB, Cluster
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.planning.plan import typical_length
from mamba2_megatron.planning.search import Search
from tests.planning.jobs import workload
from tests.training.runs import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan(capsys):
    def run(arguments, status=0):
        capsys.readouterr()
        assert main(["plan", *shlex.split(arguments)]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Of 100 and 300 samples of 100 tokens."""
    folder = tmp_path_factory.mktemp("data")
    for name, samples in ("web", 100), ("code", 300):
        (folder / f"{name}.txt").write_text("x" * 100 * samples)
        arguments = [f"{folder}/{name}.txt", f"--output={folder}/{name}", "--tokenizer=bytes"]
        assert main(["prepare", *arguments, "--workers=1"]) == 0
    return f"data.train=[3,{folder}/web,1,{folder}/code] data.seq_len=100"


def train_arguments(command):
    words = [word for word in shlex.split(command) if not word.startswith("--ranks=")]
    return words[next(i for i, w in enumerate(words) if w in ("train", "slurm/train.sbatch")) + 1 :]


@pytest.mark.slow
def test_it_counts_parameters_tokens_and_epochs_and_writes_nothing(plan, corpora, tmp_path):
    arguments = f"--gpus 2 {corpora} train.steps=50 train.global_batch=12"
    found, model = plan(f"{arguments} --json"), LanguageModel(load_config().model)
    assert found["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert (found["tokens"], found["epochs"]) == (60_000, {"web": 4.5, "code": 0.5})
    given = found["given"]
    assert given["gpu_hours"] == pytest.approx(2 * 50 * given["step_seconds"]["total"] / 3600)
    assert "4.5 of web, 0.5 of code" in plan(arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_best_command_trains_and_the_run_is_then_known(plan, corpora):
    arguments = f"{corpora} train.steps=4 train.global_batch=2 train.valid_every=0 'run.dir=my run'"
    [best] = plan(f"--gpus 1 {arguments} train.stop_at=1 --json")["layouts"]
    assert main(shlex.split(best["command"])[1:]) == 0

    found = plan(f"--gpus 2 {arguments} --json")
    seconds = found["given"]["step_seconds"]["total"]
    assert found["steps_done"] == 1
    assert found["given"]["gpu_hours"] == pytest.approx(2 * 3 * seconds / 3600)
    assert "holds a different run" in plan(f"--gpus 2 {arguments} optim.lr=1", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "overrides", "launcher"),
    [
        (1, "model=mamba2_370m train.recompute=full", "m2m train"),
        (4, "model=mamba2_2_7b parallel.tp=2 +parallel.sp=true", "m2m train --ranks=4"),
        (4, "parallel.engine=deepspeed parallel.zero_stage=3", "m2m train --ranks=4"),
        (16, "parallel=per_node parallel.shard_within=null 'run.dir=a $b; c'", "sbatch --nodes=2"),
    ],
)
def test_each_command_gives_its_layout_and_changes_nothing_else(plan, gpus, overrides, launcher):
    layouts = plan(f"--gpus {gpus} --no-data --json --top 3 {overrides}")["layouts"]
    before = asdict(load_config(shlex.split(overrides)))
    for layout in layouts:
        assert layout["command"].startswith(launcher)
        arguments = train_arguments(layout["command"])
        again = plan(f"--gpus {gpus} --no-data --json {shlex.join(arguments)}")["given"]
        assert again | {"command": ""} == layout | {"command": ""}
        after = asdict(load_config(arguments))
        after["train"] |= {key: before["train"][key] for key in ("micro_batch", "recompute")}
        assert after | {"parallel": None} == before | {"parallel": None}


def test_a_users_own_experiment_is_planned_and_named_in_the_command(plan, tmp_path):
    (tmp_path / "my conf/experiment").mkdir(parents=True)
    (tmp_path / "my conf/experiment/mine.yaml").write_text("train:\n  recompute: full\n")
    found = plan("--gpus 1 --no-data --json --config-dir 'my conf' experiment=mine")
    assert found["given"]["recompute"] == "full"
    arguments = train_arguments(found["layouts"][0]["command"])
    assert {"--config-dir=my conf", "experiment=mine", "train.recompute=none"} <= {*arguments}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_search_finds_what_trying_everything_finds():
    size = f"pattern={'M-' * 24} d_model=4096 mlp_width=16384 n_groups=4 seq_len=32768"
    fastest = {}
    options = product((1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2, 4), ("true", "false"))
    for tp, cp, pp, micro_batch, interleave, keep in options:
        for sp, recompute in product(("true", "false"), ("none", "selective", "full")):
            dp = 4 // (tp * cp * pp)
            if dp == 0 or dp * micro_batch > 8:
                continue
            try:
                work = workload(
                    f"{size} tp={tp} cp={cp} pp={pp} dp={dp} sp={sp} interleave={interleave} "
                    f"keep_gathered={keep} recompute={recompute} micro_batch={micro_batch} "
                    f"micro_batches={8 // (dp * micro_batch)}"
                )
            except UserError:
                continue
            if (estimate := Estimate.of(work)).memory_share <= 0.95:
                best = fastest.get((tp, cp, pp), estimate.time.total)
                fastest[tp, cp, pp] = min(best, estimate.time.total)

    found = Search(work.config, 4, Cluster()).best_layouts()
    times = {(e.work.layout.tp, e.work.layout.cp, e.work.layout.pp): e.time.total for e in found}
    assert times == pytest.approx(fastest, rel=SAME_SPEED)
    assert list(times.values()) == sorted(times.values())
    assert len({estimate.work.recompute for estimate in found}) > 1  # so memory did bind


def test_a_smaller_card_gets_layouts_that_fit_it(plan):
    found = plan(
        "--gpus 4 --memory 20 --no-data --json model=mamba2_2_7b train.recompute=none", status=2
    )
    assert "do not fit" in found["problem"]
    assert found["given"]["memory_bytes"]["total"] > 20 * GIB
    assert max(layout["memory_bytes"]["total"] for layout in found["layouts"]) < 20 * GIB


def test_the_report_names_its_assumptions(plan):
    text = plan("--gpus 4 --gpus-per-node 2 --card A100 --network 25 --no-data parallel.tp=2")
    assert "300 GB/s on NVLink and 25 GB/s a GPU across nodes" in text
    assert "scaled from an H100" in text
    assert "tp: 2 ranks on NVLink" in text and "dp: 2 ranks across nodes" in text


@pytest.mark.parametrize(
    ("arguments", "message", "has_layouts"),
    [
        ("--gpus 1 model=hybrid_8b", "do not fit", False),
        ("--gpus 4 parallel.tp=3", "does not divide", True),
        ("--gpus 8 train.global_batch=4", "train.global_batch=4 is not a multiple", True),
        ("--gpus 1 model.d_conv=5", "model.d_conv is 5", False),
        ("--gpus 1 --card a100 train.precision=fp8", "needs an H100", False),
        (
            "--gpus 2 model.pattern=- model.mlp_width=48 parallel.tp=2 train.precision=fp8",
            "of 16",
            True,
        ),
        ("--gpus 1 model.head_dim=7", "model.head_dim is 7", False),
        ("--gpus 1 train.micro_batch=0", "train.micro_batch must be 1 or more", True),
        ("--gpus 1 train.stpes=3", "Did you mean train.steps", False),
        ("--gpus 12", "not a whole number of nodes", False),
        ("--gpus 800000000", "takes up to", False),
    ],
)
def test_a_run_that_would_not_start_is_refused(plan, arguments, message, has_layouts):
    text = plan(f"--no-data {arguments}", status=2)
    assert message in text.partition("error: ")[2]
    assert ("Run the best with" in text) == has_layouts


def test_missing_data_is_refused_with_the_way_round(plan):
    text = plan("--gpus 8 experiment=pile_130m", status=2)
    assert "data/pile" in text and "--no-data" in text


@pytest.mark.parametrize("setting", ["parallel.engine=deepspeed", "model.ablation.norm=false"])
def test_what_is_not_modelled_gets_no_figures(plan, setting):
    text = plan(f"--gpus 2 --no-data {setting}")
    assert "There is no estimate" in text and "Memory per GPU" not in text


def test_long_documents_weigh_by_their_tokens():
    assert typical_length(torch.tensor([[0, 0, 0, 1], [0, 1, 2, 3]])) == (3 * 3 + 5 * 1) / 8


@pytest.mark.slow
def test_the_manuals_example_is_what_the_command_prints():
    example = (ROOT / "docs/planning.md").read_text().split("```console\n$ m2m ")[1]
    command, _, expected = example.partition("```")[0].partition("\n")
    script = "import sys; sys.modules['triton'] = None\n"  # as on a login node's CPU build
    script += "from mamba2_megatron.cli.main import main; main()"
    arguments = [sys.executable, "-c", script, *shlex.split(command)]
    assert subprocess.run(arguments, capture_output=True, text=True, check=True).stdout == expected
