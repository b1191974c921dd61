from collections import Counter
from math import ceil, log2

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mamba2_megatron.data.order import mix, mix_counts, shuffle

quick = settings(derandomize=True, deadline=None, max_examples=40)


@pytest.mark.parametrize("size", [*range(1, 18), 255, 256, 257, 1000])
def test_shuffle_is_a_permutation(size):
    assert sorted(shuffle(i, size, "key") for i in range(size)) == list(range(size))


def test_shuffle_draws_evenly_from_a_huge_source_from_the_start():
    size = 300 * 10**9 // 2048
    places = np.array([shuffle(i, size, "key") for i in range(5000)]) / size
    counts, _ = np.histogram(places, bins=50, range=(0, 1))
    assert ((counts - 100) ** 2 / 100).sum() < 90  # chi-squared, 49 degrees, p = 0.0003
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.05


def test_every_order_of_a_small_source_is_about_as_likely():
    orders = Counter(tuple(shuffle(i, 3, str(key)) for i in range(3)) for key in range(1200))
    assert len(orders) == 6
    assert all(150 < count < 250 for count in orders.values())


@quick
@given(st.lists(st.integers(1, 12), min_size=1, max_size=9))
def test_mix_takes_each_source_in_turn_and_keeps_to_its_share(weights):
    total, taken = sum(weights), [0] * len(weights)
    for position in range(3 * total):
        source, before = mix(position, weights)
        assert before == taken[source]
        assert mix_counts(position, weights) == taken
        taken[source] += 1
        error = max(
            abs(n - (position + 1) * w / total) for n, w in zip(taken, weights, strict=True)
        )
        assert error <= ceil(log2(len(weights))) / 2 + 1e-9
        if (position + 1) % total == 0:
            assert taken == [w * (position + 1) // total for w in weights]


def test_mix_is_exact_past_the_reach_of_floats():
    periods = 10**18
    for position in range(10):
        source, before = mix(position, [7, 2, 1])
        later = (source, before + periods * [7, 2, 1][source])
        assert mix(10 * periods + position, [7, 2, 1]) == later


def test_the_order_that_saved_runs_resume_into_has_not_changed():
    assert [shuffle(i, 146_484_375, "0/0/0") for i in range(3)] == [9142576, 62066951, 39076820]
    assert [mix(i, [3, 2, 1])[0] for i in range(6)] == [0, 1, 0, 2, 0, 1]
