"""`train.phases`, against runs that make the same changes by hand."""

import json
import shutil
import statistics
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.reader import open_checkpoint
from mamba2_megatron.cli.main import main
from mamba2_megatron.cli.train import load_settings
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.phases import Position, check_launch, timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import PhaseConfig, TrainConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.training import start
from mamba2_megatron.training.step import TrainStep
from tests.data.helpers import write_with_megatron
from tests.training import faults
from tests.training.runs import assert_same_run, column, rows, saved_steps, tensors, train
from tests.training.watched_runs import SPECK, counting, inspected_tokens, watch

slow = pytest.mark.slow
HYBRID = (
    *SPECK,
    "model.pattern='M*'",
    "model.attn_head_dim=8",
    "model.attn_kv_heads=1",
    "train.steps=9",
    "optim.lr=0.01",
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    return counting(folder / "a", 0), counting(folder / "b", 1000)


def phased(files, at_last=300):
    """Steps 1-2 read a; 3-4 add b; 5-7 have twice the batch; 8-9 are longer, with another base."""
    a, b = files
    phases = (
        f"{{at_tokens:64,mix:[1,{a},3,{b}]}},{{at_tokens:100,global_batch:8}},"
        f"{{at_tokens:{at_last},seq_len:16,rotary_base:50,mix:[{b}]}}"
    )
    return *HYBRID, f"data.train=[{a}]", f"train.phases=[{phases}]", "checkpoint.keep=null"


@pytest.fixture(scope="module")
def whole(files, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("phased") / "run"
    train(run_dir, base=phased(files))
    return run_dir


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(1, 300), st.integers(1, 9), max_size=5), st.integers(0, 20))
def test_a_step_belongs_to_the_last_phase_whose_tokens_have_been_reached(batches, done):
    phases = [PhaseConfig(at, global_batch=batch) for at, batch in sorted(batches.items())]
    config = Config(train=TrainConfig(steps=20, global_batch=3, phases=phases))
    config = replace(config, data=replace(config.data, seq_len=4))
    tokens, expected = [0], []
    for _ in range(20):
        expected.append(({0: 3} | batches)[max(at for at in [0, *batches] if at <= tokens[-1])])
        tokens.append(tokens[-1] + 4 * expected[-1])
    found = timeline(config, Position(done, tokens[done]))
    assert [s.phase.config.train.global_batch for s in found for _ in s.steps] == expected[done:]
    assert found[-1].tokens == tokens[-1]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("{at_tokens:64,seq_length:8}", r"seq_length in train\.phases: .*any of mix, seq_len"),
        ("{seq_len:8}", "at_tokens"),
        ("{at_tokens:64,seq_len:long}", "seq_len.*'long'"),
        ("{at_tokens:0,seq_len:8}", "each above 0"),
        ("{at_tokens:0.5,seq_len:8}", "whole numbers"),
        ("{at_tokens:9,seq_len:8},{at_tokens:9,seq_len:4}", "above the one before"),
        ("{at_tokens:64}", "sets nothing"),
        ("{at_tokens:64,mix:[]}", "empty mix"),
        ("{at_tokens:64,mix:[1,a,b]}", r"in phase 2 .*put a weight before every one"),
        ("{at_tokens:64,rotary_base:50}", "no layer of this model has a rotary"),
        ("{at_tokens:64,seq_len:99999999}", r"in phase 2 .*data\.seq_len is 99,999,999"),
        ("{at_tokens:64,global_batch:3}", r"in phase 2 \(from 64 tokens\).*not a multiple"),
    ],
)
def test_a_bad_phase_is_refused_by_name(phases, message):
    with pytest.raises(UserError, match=message):
        check_launch(load_config([*SPECK, f"train.phases=[{phases}]"]), 2, Position())


def test_only_the_phases_of_this_launch_must_suit_its_layout(caplog):
    phases = (
        "{at_tokens:64,global_batch:8},{at_tokens:256,global_batch:2},{at_tokens:9e9,seq_len:4}"
    )
    config = load_config([*SPECK, f"train.phases=[{phases}]", "train.stop_at=5"])
    check_launch(config, 8, Position(2, 64))
    assert "will need another layout. train.phases, in phase 3" in caplog.text
    assert "phase 4 (from 9,000,000,000 tokens) takes no step" in caplog.text
    with pytest.raises(UserError, match=r"train\.global_batch=4 is not a multiple"):
        check_launch(config, 8, Position(1, 32))


@slow
def test_phases_equal_resumes_that_make_the_same_changes(files, whole, run_dir, capsys):
    a, b = files
    given, fed = ["run.allow_changes=[data,train,model]", f"data.train=[{a}]"], []
    for last, changes in {
        2: [],
        4: [f"data.train=[1,{a},3,{b}]"],
        7: ["train.global_batch=8"],
        9: ["data.seq_len=16", "model.rotary_base=50", f"data.train=[{b}]"],
    }.items():
        given += changes
        fed += watch(run_dir, *given, f"train.stop_at={last}", base=HYBRID)[0]
    assert_same_run(whole, run_dir)
    assert inspected_tokens(capsys, whole, range(1, 10)) == fed
    assert saved_steps(whole) == [2, 4, 7, 9]
    bases = [open_checkpoint(p).model_config.rotary_base for p in sorted(whole.glob("*/step_*"))]
    assert bases == [10000, 10000, 10000, 50]


@slow
def test_a_run_stopped_inside_a_phase_or_at_its_end_goes_on_exactly(files, whole, run_dir):
    for last in (3, 7, 8, 9):
        output = train(run_dir, f"train.stop_at={last}", base=phased(files))
        assert "with a change" not in output
    assert_same_run(run_dir, whole)


@slow
def test_phases_need_no_checkpoints(files, whole, run_dir):
    train(run_dir, "checkpoint.every=0", "checkpoint.keep=3", base=phased(files))
    assert column(run_dir, "loss") == column(whole, "loss")
    assert not list(run_dir.rglob("*.safetensors"))


def require_old_engines_gone():
    """Whenever one is built, no weight of an earlier one may be alive."""
    build, weights = start._build_engine, []

    def checked(config, **others):
        assert [weight for weight in weights if weight() is not None] == []
        engine = build(config, **others)
        model = engine.model
        held = model.parameters.values() if isinstance(model, TrainStep) else model.parameters()
        weights.extend(map(weakref.ref, [engine, *held]))
        return engine

    start._build_engine = checked


@slow
@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.pp=2"],
        [],
        ["parallel.engine=deepspeed", "parallel.zero_stage=3"],
    ],
    ids=["pp", "dp", "zero3"],
)
def test_another_layout_goes_on_through_phases_and_frees_each_engine(files, whole, run_dir, layout):
    if "parallel.engine=deepspeed" in layout:
        pytest.importorskip("deepspeed")
    shutil.copytree(whole / "checkpoints/step_000002", run_dir / "checkpoints/step_000002")
    hooks = dict.fromkeys(range(2), require_old_engines_gone)
    train(run_dir, *layout, base=phased(files), ranks=2, faults=hooks)
    assert column(run_dir, "loss") == pytest.approx(column(whole, "loss")[2:], rel=1e-5)
    torch.testing.assert_close(tensors(run_dir), tensors(whole), atol=2e-4, rtol=0)


def run_out_of_memory_on_long_rows():
    original = TrainStep.forward_backward

    def forward_backward(self, tokens, *rest):
        if tokens.shape[1] > 9:
            raise torch.OutOfMemoryError("simulated")
        return original(self, tokens, *rest)

    TrainStep.forward_backward = forward_backward


@slow
def test_a_late_phase_that_cannot_run_is_refused_before_the_first_step(files, run_dir):
    output = train(
        run_dir, base=phased(files), faults={0: run_out_of_memory_on_long_rows}, expect=2
    )
    assert "in phase 4 (from 300 tokens): The GPU ran out of memory" in output
    output = train(run_dir, base=phased((files[0], "missing")), expect=2)
    assert "in phase 2 (from 64 tokens): data.train: " in output
    assert rows(run_dir) == []


@slow
def test_other_phases_need_consent_but_other_paths_do_not(files, whole, run_dir, tmp_path):
    shutil.copytree(whole / "checkpoints/step_000002", run_dir / "checkpoints/step_000002")
    assert "'run.allow_changes=[train.phases]'" in train(run_dir, base=phased(files, 200), expect=2)
    other = files[0], counting(tmp_path / "other", 2000)
    assert "in train.phases, from 300 tokens, data.train" in train(
        run_dir, base=phased(other), expect=2
    )
    moved = files[0], counting(tmp_path / "moved", 1000)
    train(run_dir, "train.stop_at=7", base=phased(moved))
    assert column(run_dir, "loss") == column(whole, "loss")[2:7]

    # The last phase reads only b, and has a length of its own.
    output = train(run_dir, "data.seq_len=4", base=phased(("gone", files[1])))
    assert "data.seq_len=4 has no effect, because phase 1 is over" in output
    assert column(run_dir, "loss") == column(whole, "loss")[2:]


@slow
def test_a_rollback_returns_to_the_phase_of_its_checkpoint(files, run_dir):
    phases = "train.phases=[{at_tokens:64,global_batch:2,rotary_base:50}]"
    guard = "guard.spike_factor=1.04", "guard.rollback_steps=13"
    base = *HYBRID, f"data.train=[{files[0]}]", phases, *guard, "train.steps=15", "optim.lr=0.001"
    fault = partial(faults.wreck_weights, {2 + 13})  # the later phase is tried for two steps
    fed, output = watch(run_dir, base=base, fault=fault)
    assert "Rolled back to step 0" in output
    assert [len(batch) for batch in fed[2:]] == [4] * 2 + [2] * 12 + [4] * 2 + [2] * 13
    first_tokens = [row[0] for batch in fed[2:] for row in batch]
    assert len(set(first_tokens)) == len(first_tokens)
    assert column(run_dir, "tokens")[-1] == 64 + 13 * 16


@slow
def test_harder_data_in_a_new_phase_is_no_spike(files, run_dir, tmp_path):
    easy = write_with_megatron(tmp_path / "easy", [[7] * 999])
    phases = f"train.phases=[{{at_tokens:384,mix:[{files[1]}]}}]"
    settings = f"data.train={easy}", phases, "train.steps=14", "optim.lr=0.1"
    train(run_dir, *settings, "guard.spike_factor=1.2", base=SPECK)
    assert column(run_dir, "loss")[12] > 1.2 * statistics.median(column(run_dir, "loss")[:12])
    assert column(run_dir, "rollbacks")[-1] == 0


@slow
def test_inherited_settings_are_those_of_the_first_phase_on_a_resume(whole, run_dir):
    shutil.copytree(whole / "checkpoints/step_000009", run_dir / "checkpoints/step_000009")
    last = run_dir / "checkpoints/step_000009"
    manifest = Manifest.read(last)
    for origin in ("init_from", "branch_from"):
        manifest.config["train"][origin] = "gone"
        manifest.write(last)
        config = load_settings([f"train.{origin}=gone", f"run.dir={run_dir}"])
        assert config.model.rotary_base == 10000
    assert (config.data.seq_len, len(config.train.phases)) == (8, 3)


@slow
def test_the_plan_has_each_phase_and_the_epochs_that_the_run_reads(files, whole, capsys, tmp_path):
    model = "model.d_model=64", "model.head_dim=32", "model.d_state=16", "model.attn_head_dim=32"
    command = ["plan", "--gpus=2", *phased(files), *model, f"run.dir={tmp_path}"]
    assert main([*command, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [(p["first_step"], p["steps"]) for p in plan["phases"]] == [
        (1, 2),
        (3, 2),
        (5, 3),
        (8, 2),
    ]
    assert plan["tokens"] == column(whole, "tokens")[-1]
    # Of 100 samples each: 8 of a, then a quarter and three quarters of 32. Then 16 of b's 50.
    assert plan["epochs"] == pytest.approx({"a": 0.16, "b": 0.24 + 0.32})
    assert plan["layouts"]

    assert main([*command, "train.phases=[{at_tokens:64,global_batch:3}]"]) == 2
    printed = capsys.readouterr()
    assert "Phase 2: steps 3 to 9 of 3 x 8 tokens" in printed.out
    assert "in phase 2 (from 64 tokens): train.global_batch=3" in printed.err
