import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.training.schedule import learning_rate
from tests.optim.helpers import optim


def test_the_schedule_at_its_landmarks():
    rates = [learning_rate(step, 1000, optim()) for step in (1, 100, 550, 1000)]
    assert rates == pytest.approx([1e-4, 1e-2, (1e-2 + 1e-5) / 2, 1e-5])


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(0, 70), st.sampled_from([0, 1e-6, 1e-2]))
def test_the_schedule_rises_then_falls_and_never_passes_the_peak(steps, warmup, peak):
    config = optim(lr=peak, warmup_steps=warmup)
    rates = [learning_rate(step, steps, config) for step in range(1, steps + 1)]
    assert rates[:warmup] == sorted(rates[:warmup])
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert all(0 <= rate <= peak * (1 + 1e-12) for rate in rates)
