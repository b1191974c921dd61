import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.errors import UserError
from tests.training.runs import SMALL, rows
from tools.compare_recipes import Runs, steps_to_reach, tune_rate


@settings(max_examples=30, derandomize=True)
@given(st.floats(-4, 4))
def test_tuning_ends_at_the_nearest_rate_with_a_worse_one_on_each_side(octaves):
    def loss(rate):  # too high a rate diverges
        distance = math.log2(rate / 1e-3) - octaves
        return distance**2 if distance < 1.5 or rate <= 1e-3 else math.inf

    losses = tune_rate(lambda rates: list(map(loss, rates)), 1e-3)
    best = min(losses, key=losses.get)
    assert abs(math.log2(best / 1e-3) - octaves) <= 0.5 + 1e-9
    assert min(losses) < best < max(losses)


@settings(max_examples=30, derandomize=True)
@given(st.floats(300, 2000))
def test_the_matching_length_is_found_on_a_power_law(true_steps):
    steps, losses = steps_to_reach(
        lambda lengths: [9 * lengths[0] ** -0.2], 9 * true_steps**-0.2, 700
    )
    assert steps == pytest.approx(true_steps, rel=2e-3)
    assert min(losses) - 1e-6 <= steps <= max(losses) + 1e-6


def test_nothing_is_extrapolated():
    with pytest.raises(UserError, match="either side"):
        steps_to_reach(lambda _: [3.0], 2.0, 700)
    with pytest.raises(UserError, match="edge"):
        tune_rate(lambda rates: [-rate for rate in rates], 1e-3)


@pytest.mark.slow
def test_a_loss_is_the_trainers_last_validation(tmp_path):
    runs = Runs(tmp_path, list(SMALL), jobs=1)
    loss = runs.loss(["optim=muon", "train.steps=3"])
    (run,) = (path.parent for path in tmp_path.glob("*/run.json"))
    assert [row.get("valid_loss/python") for row in rows(run)] == [None, None, loss]
