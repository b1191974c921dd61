import json
import shutil
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import TrainConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.changes import check_changes
from mamba2_megatron.training.schedule import Schedule, learning_rate
from tests.optim.helpers import optim
from tests.training.runs import assert_same_run, column, train
from tests.training.watched_runs import SPECK

SCHEDULES = "cosine", "linear", "wsd"


def test_the_schedule_at_its_landmarks():
    rates = [learning_rate(step, 1000, optim()) for step in (1, 100, 550, 1000)]
    assert rates == pytest.approx([1e-4, 1e-2, (1e-2 + 1e-5) / 2, 1e-5])


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(0, 70), st.sampled_from([0, 1e-6, 1e-2]), st.data())
def test_the_schedule_rises_then_falls_and_never_passes_the_peak(steps, warmup, peak, data):
    config = optim(lr=peak, warmup_steps=warmup, schedule=data.draw(st.sampled_from(SCHEDULES)))
    rates = [learning_rate(step, steps, config) for step in range(1, steps + 1)]
    assert rates[:warmup] == sorted(rates[:warmup])
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert all(0 <= rate <= peak * (1 + 1e-12) for rate in rates)


def test_linear_and_wsd_at_their_landmarks():
    def rates(steps, **changes):
        return [learning_rate(step, 1000, optim(min_lr=0.0, **changes)) for step in steps]

    assert rates((100, 325, 1000), schedule="linear") == pytest.approx([1e-2, 7.5e-3, 0])
    landmarks = rates((50, 101, 700, 701, 850, 1000), schedule="wsd", decay_share=0.3)
    assert landmarks == pytest.approx([5e-3, 1e-2, 1e-2, 1e-2 * 299 / 300, 5e-3, 0])
    assert rates((1000,), schedule="wsd", decay_share=0) == [1e-2]
    assert rates((325,), schedule="wsd", decay_share=1) == rates((325,), schedule="linear")


def planned(steps, **changes):
    return Config(train=TrainConfig(steps=steps, global_batch=1), optim=optim(**changes))


def checkpoint(step, config, schedule=None):
    stored = json.loads(json.dumps(schedule.to_json())) if schedule else {}
    return Manifest(step, asdict(config), {}, {}, schedule=stored)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(SCHEDULES), st.integers(20, 90), st.integers(1, 900), st.data())
def test_an_extension_never_jumps_and_resumes_exactly(name, steps, added, data):
    step = data.draw(st.integers(1, steps))
    short, long = planned(steps, schedule=name), planned(steps + added, schedule=name)
    before = Schedule.planned(short.optim, steps)
    after = Schedule.resumed(checkpoint(step, short), long)
    rates = [before.rate(step), *map(after.rate, range(step + 1, steps + added + 1))]
    assert max(b - a for a, b in pairwise(rates)) <= 1e-2 / round(0.1 * steps) * (1 + 1e-9)
    assert rates[1] >= before.rate(step + 1) * (1 - 1e-9)
    assert rates[-1] == pytest.approx(1e-5)

    later = data.draw(st.integers(step, steps + added))
    again = Schedule.resumed(checkpoint(later, long, after), long)
    assert [*map(again.rate, range(later + 1, steps + added + 1))] == rates[later - step + 1 :]


@pytest.mark.parametrize("step", [4, 10, 50, 80])
def test_wsd_made_longer_before_its_decay_keeps_its_warm_up(step):
    long = planned(2000, schedule="wsd")
    after = Schedule.resumed(checkpoint(step, planned(100, schedule="wsd")), long)
    expected = [min(s / 10, 1, (2000 - s) / 400 * 0.999 + 0.001) / 100 for s in range(1, 2001)]
    assert [*map(after.rate, range(step + 1, 2001))] == pytest.approx(expected[step:])


def test_a_run_with_no_warm_up_still_warms_up_again():
    saved = checkpoint(100, planned(100, warmup_steps=0, schedule="wsd", min_lr=0.0))
    after = Schedule.resumed(saved, planned(200, warmup_steps=0, schedule="wsd", min_lr=0.0))
    assert [after.rate(step) for step in (101, 105, 110)] == pytest.approx([1e-3, 5e-3, 1e-2])


@pytest.mark.parametrize(
    ("name", "step", "steps", "is_free"),
    [
        ("wsd", 80, 101, True),
        ("wsd", 81, 200, False),
        ("wsd", 5, 99, False),
        ("linear", 5, 200, False),
    ],
)
def test_only_wsd_before_its_decay_is_made_longer_without_consent(name, step, steps, is_free):
    identity = {"order_version": 1, "tokenizer": None, "weights": ["1"]}
    identity["sources"] = [{"tokens": 9, "documents": 1, "content": ""}]
    saved = replace(checkpoint(step, planned(100, schedule=name)), data=identity)
    with nullcontext() if is_free else pytest.raises(UserError, match=r"train\.steps was 100"):
        check_changes(saved, planned(steps, schedule=name), identity)


@pytest.mark.slow
def test_a_finished_run_warms_up_again_and_resumes_inside_that_warm_up(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    base = *SPECK, "optim.schedule=wsd", "optim.warmup_steps=4", "optim.lr=0.01", "optim.min_lr=0"
    train(whole, "train.steps=10", base=base)
    shutil.copytree(whole, broken)
    assert "warms up again" in train(whole, "run.allow_changes=[train.steps]", base=base)
    assert column(whole, "lr")[9:15] == pytest.approx([0, 0.0025, 0.005, 0.0075, 0.01, 0.01])
    train(broken, "run.allow_changes=[train.steps]", "train.stop_at=12", base=base)
    train(broken, base=base)
    assert_same_run(broken, whole)
