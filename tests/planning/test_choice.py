"""The settings that a run on a GPU chooses for itself, and those that a resume keeps."""

import json
import random
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.cli.main import main
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Choices
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation import hardware
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import CARDS, GIB, Cluster, card_named
from mamba2_megatron.estimation.layers import Layers
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.training import choices, phase_engines
from mamba2_megatron.training.choices import RecordedRun, settle
from tests.marks import exhaustive, slow
from tests.planning.dry_gpu import watch_step
from tests.planning.jobs import workload
from tests.training.runs import ROOT

H100, H200, A100_40GB = CARDS["h100"], CARDS["h200"], CARDS["a100-40gb"]
RTX_4090 = card_named("NVIDIA GeForce RTX 4090", 23.5)


@cache
def settings(overrides):
    return load_config(overrides.split()).for_device("cuda")


def chosen(overrides, ranks, card, recorded=None):
    return Choices.of(settle(settings(overrides), ranks, card, recorded))


def record(overrides, ranks, card):
    return RecordedRun(asdict(settle(settings(overrides), ranks, card)), ranks)


def every_setting(config, gpus, card):
    """The estimates of all that the trainer would accept, with no shortcut."""
    layers, rows = Layers(config), config.train.global_batch // config.parallel.dp(gpus)
    sizes = [n for n in range(1, rows + 1) if rows % n == 0]
    for values in product(sizes, ("none", "selective", "full"), (True, False)):
        option = config.with_choices(Choices(*values))
        try:
            option.check(gpus)
        except UserError:
            continue
        yield Estimate.of(Workload(option, gpus, Cluster(card), layers=layers))


def random_job(seed):
    pick = random.Random(seed).choice
    models = "mamba2_130m mamba2_780m mamba2_2_7b mamba2_attn_2_7b transformerpp_2_7b hybrid_8b"
    config = settings(f"model={pick(models.split())}")
    while True:
        layout = {"tp": pick([1, 1, 2]), "cp": pick([1, 1, 2]), "pp": pick([1, 1, 1, 4])}
        job = replace(
            config,
            parallel=replace(config.parallel, **layout, sp=layout["tp"] > 1),
            data=replace(config.data, seq_len=pick([2048, 4096, 32768])),
            train=replace(
                config.train, global_batch=pick([96, 512]), precision=pick(["bf16", "fp8"])
            ),
        )
        gpus = pick([1, 8, 8, 32, 256])
        try:
            job.check(gpus)
        except UserError:
            continue
        return job, gpus, pick([RTX_4090, A100_40GB, H100, H200])


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 12)), *exhaustive(*range(12, 30))])
def test_the_default_is_near_the_fastest_and_fits_if_anything_does(seed):
    config, gpus, card = random_job(seed)
    ours = Estimate.of(Workload(settle(config, gpus, card), gpus, Cluster(card)))
    others = list(every_setting(config, gpus, card))
    room = min(0.95 * card.memory_gib, card.memory_gib - 2) * GIB
    if times := [other.time.total for other in others if other.memory.total <= room]:
        assert ours.memory.total <= room
        assert ours.time.total <= 1.011 * min(times)
    else:
        assert ours.memory.total == min(other.memory.total for other in others)


@pytest.mark.parametrize(
    ("overrides", "ranks", "card", "expected"),
    [
        ("model=hybrid_8b", 512, H100, (1, "none", True)),
        ("model=hybrid_8b", 512, A100_40GB, (1, "none", False)),
        ("model=mamba2_2_7b", 64, H100, (4, "none", True)),
        ("model=mamba2_780m", 1, RTX_4090, (2, "selective", None)),
        ("model=mamba2_780m train.recompute=none", 1, RTX_4090, (1, "none", None)),
        ("model=mamba2_780m train.micro_batch=8", 1, RTX_4090, (8, "full", None)),
        ("model=mamba2_2_7b parallel.keep_gathered=false", 64, H100, (8, "none", False)),
        ("model=mamba2_2_7b", 64, None, (1, "none", None)),
    ],
)
def test_what_is_given_stays_and_the_rest_suits_the_card(overrides, ranks, card, expected):
    assert chosen(overrides, ranks, card) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "mebibytes"),
    [
        ("", 100),
        ("dp=4 seq_len=2048", 125),
        ("dp=2 precision=fp8 first_last_layers_bf16=1 pattern=MMMM", 100),
        ("pattern=MMM heads=multi_head denominator=true feature_map=performer", 400),
        ("pattern=MMM sequential=true feature_map=based d_state=64", 400),
    ],
)
def test_the_real_step_fits_the_card_that_it_was_chosen_for(job, mebibytes, monkeypatch):
    for name in "SPARE_BYTES", "RUNTIME_BYTES", "COMMUNICATOR_BYTES", "WORKSPACE_BYTES":
        monkeypatch.setattr(hardware, name, 0)  # none of those shrinks with the model
    given = workload(f"{job} micro_batch=1 micro_batches=32")
    card = replace(H100, memory_gib=mebibytes / 1024)
    config = settle(given.config.with_choices(Choices()), given.gpus, card)
    rows = min(2 * config.train.micro_batch, 32)  # more micro-batches take no more memory
    config = replace(config, train=replace(config.train, global_batch=rows * given.dp))
    peak = watch_step(Workload(config, given.gpus, Cluster(card))).peak
    assert 0.1 * mebibytes < peak / 2**20 < mebibytes


@pytest.mark.parametrize("rough", ["parallel.engine=deepspeed", "model.ablation.norm=false"])
def test_a_rough_estimate_leaves_more_room(rough):
    for card in RTX_4090, H100:
        cautious = chosen(f"model=mamba2_130m {rough}", 1, card)
        assert 1 < cautious.micro_batch <= chosen("model=mamba2_130m", 1, card).micro_batch / 2
        assert cautious[1:] == ("none", None)
    assert chosen(f"model=mamba2_130m data.seq_len=65536 {rough}", 1, RTX_4090)[:2] == (1, "full")


def test_deepspeeds_later_stages_need_less_recomputation():
    zero = "model=mamba2_2_7b parallel.engine=deepspeed parallel.zero_stage"
    assert chosen(f"{zero}=1", 16, H100).recompute == "none"
    assert chosen(f"{zero}=1", 16, RTX_4090)[:2] == (1, "full")
    assert chosen(f"{zero}=3", 16, RTX_4090).recompute != "full"


@pytest.mark.slow
def test_a_resume_keeps_its_choices_on_a_larger_card_but_not_on_another_layout():
    run = "model=mamba2_1_3b"
    before, recorded = chosen(run, 8, RTX_4090), record(run, 8, RTX_4090)
    assert chosen(run, 8, H100, recorded) == before != chosen(run, 8, H100)
    assert chosen(f"{run} train.micro_batch=1", 8, H100, recorded) == (1, *before[1:])
    changes = {"": 16, "parallel.tp=2": 8, "train.precision=fp8": 8, "data.seq_len=1024": 8}
    for change, ranks in changes.items():
        assert chosen(f"{run} {change}", ranks, H100, recorded) == chosen(
            f"{run} {change}", ranks, H100
        )


def test_choices_that_cannot_fit_are_made_anew_with_a_warning(caplog):
    run = "model=mamba2_1_3b"
    assert chosen(run, 8, RTX_4090, record(run, 8, H100)) == chosen(run, 8, RTX_4090)
    assert "The checkpoint's train.micro_batch=8 " in caplog.text


def as_format_1(overrides, ranks, micro_batch):
    saved = asdict(settings(overrides).with_choices(Choices(micro_batch, "none")))
    del saved["train"]["first_last_layers_bf16"]
    return RecordedRun(saved, ranks)


@pytest.mark.parametrize(
    ("model", "ranks", "kept"), [("mamba2_2_7b", 64, True), ("hybrid_8b", 512, False)]
)
def test_a_run_of_format_1_goes_on_as_it_was(model, ranks, kept):
    recorded = as_format_1(f"model={model}", ranks, 1)
    assert chosen(f"model={model}", ranks, H100, recorded) == (1, "none", kept)


def test_the_frozen_checkpoint_of_format_1_is_known_by_its_layout():
    saved = Manifest.read(ROOT / "tests/checkpoint/format_1/run/checkpoints/step_000003")
    recorded, train = RecordedRun.of(saved), saved.config["train"]
    layout = " ".join(f"parallel.{k}={v}" for k, v in saved.config["parallel"].items() if v)
    sizes = (
        f"train.global_batch={train['global_batch']} data.seq_len={saved.config['data']['seq_len']}"
    )
    config = settings(f"{layout} {sizes} train.precision={train['precision']}")
    assert [n for n in (1, 2, 4) if recorded.has_layout_of(config, n)] == [2]


@pytest.mark.slow
def test_a_deep_fp8_model_has_bf16_ends_unless_it_began_without():
    def count(overrides, recorded=None):
        return settle(settings(overrides), 1, H100, recorded).train.first_last_layers_bf16

    deep = "model=mamba2_130m train.precision=fp8"
    assert (count(deep), count("train.precision=fp8"), count("model=mamba2_130m")) == (2, 0, None)
    assert count(deep, as_format_1(deep, 8, 1)) == 0
    assert count(deep, as_format_1("model=mamba2_130m", 1, 1)) == 2
    assert count(deep, record(f"{deep} train.first_last_layers_bf16=4", 8, H100)) == 4
    assert count(f"{deep} train.first_last_layers_bf16=1", as_format_1(deep, 1, 1)) == 1
    with pytest.raises(UserError, match="leaves none of the 24 layer"):
        settings(f"{deep} train.first_last_layers_bf16=12").check(1)
    with pytest.raises(UserError, match="no layer is in FP8"):
        settings("train.first_last_layers_bf16=1")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (["elsewhere", "A100-SXM4-40GB", 39.4], A100_40GB),
        (["elsewhere", "H200", 139.8], replace(H100, memory_gib=72)),
        (None, replace(H100, memory_gib=36)),  # a second rank on the same GPU
    ],
)
def test_the_ranks_go_by_the_least_memory_that_any_may_use(other, expected, monkeypatch):
    properties = SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=80 * GIB, uuid="a")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.9)
    runtime = SimpleNamespace(
        device=torch.device("cuda"), gather=lambda _, own: [own, other or own]
    )
    assert choices.smallest_card(runtime) == expected


@pytest.mark.slow
def test_the_plan_shows_what_the_trainer_would_choose(capsys):
    links = "--network=1", "--nvlink=1"  # which the trainer cannot know
    run = "model=mamba2_1_3b"
    assert main(["plan", "--gpus=8", "--card=other", *links, "--no-data", "--json", run]) == 0
    given = json.loads(capsys.readouterr().out)["given"]
    shown = given["micro_batch"], given["recompute"], given["parallel"]["keep_gathered"]
    assert shown == chosen(run, 8, RTX_4090)


@pytest.mark.slow
def test_a_whole_run_resumes_on_a_larger_card_with_the_same_bits(tmp_path, monkeypatch):
    run = "train.steps=4 train.global_batch=8 train.precision=bf16 train.valid_every=0"
    small = replace(H100, memory_gib=1)  # where nothing fits, so the least is taken

    def train(name, card, *overrides):
        monkeypatch.setattr(phase_engines, "smallest_card", lambda _: card)
        assert main(["train", *run.split(), f"run.dir={tmp_path / name}", *overrides]) == 0
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [(row["loss"], row["grad_norm"]) for row in rows]

    train("moved", small, "train.stop_at=2")
    assert train("moved", H100) == train("stayed", small) != train("large", H100)
