"""No sample comes again within its source's epoch, whatever changes between resumes."""

import json
import logging
import random
import re
from collections import Counter, defaultdict

import pytest

from mamba2_megatron.data.history import DataHistory, Segment
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.source import SourceRecord, match_sources

T = 8


def source(name, samples, prefix=None, digest=None):
    return SourceRecord(prefix or name, None, samples * T + 1, 1, name, digest)


def wanted(weights, seed=0, seq_len=T):
    return Mixture.from_start(list(weights), list(weights.values()), seq_len, seed)


def read(mixture, count):
    """The (content, sample) of the next rows, and the mixture after them."""
    samples = range(mixture.first_sample, mixture.first_sample + count)
    rows = [(mixture.sources[i].content, sample) for i, sample in mixture.locate(samples)]
    return rows, mixture.advanced_to(samples.stop)


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mamba2_megatron"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("mamba2_megatron"), "propagate", False)
    caplog.set_level(logging.INFO, "mamba2_megatron")
    return caplog


@pytest.mark.parametrize("seed", range(12))
def test_no_sample_comes_again_before_its_sources_epoch_ends(seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 40) for name in "abcde"}

    def any_settings():
        names = rng.sample(list(sizes), rng.randint(1, 4))
        moved = [source(name, sizes[name], f"{rng.random()}/{name}") for name in names]
        return wanted({record: rng.randint(1, 5) for record in moved}, rng.randrange(3))

    history = DataHistory((Segment(1, 3, any_settings()),))
    step, seen, standing = 0, defaultdict(list), {}
    for _ in range(25):
        for _ in range(rng.randint(0, 4)):
            step += 1
            mixture = history.current.mixture
            standing[step] = list(mixture.locate(history.current.samples_of(step)))
            for index, sample in standing[step]:
                seen[mixture.sources[index].content].append(sample)
        if step and rng.random() < 0.2:
            earlier = rng.randrange(step)
            history, step = history.rolled_back(step, earlier), earlier
        else:
            history = history.changed_after(step, any_settings(), rng.randint(1, 6))
        history = DataHistory.from_json(json.loads(json.dumps(history.to_json())))

    assert any(len(seen[name]) > size for name, size in sizes.items())
    for name, size in sizes.items():
        for start in range(0, len(seen[name]), size):
            epoch = seen[name][start : start + size]
            assert len(set(epoch)) == len(epoch)
            assert set(epoch) <= set(range(size))
    for past in range(1, step + 1):
        segment = history.segment_of(past)
        assert list(segment.mixture.locate(segment.samples_of(past))) == standing[past]


def test_new_weights_are_met_at_once_and_repeat_nothing():
    a, b, c = (source(name, 10_000) for name in "abc")
    before, mixture = read(wanted({a: 6, b: 3, c: 1}), 4000)
    after, _ = read(mixture.changed_to(wanted({a: 2, b: 3, c: 5})), 1000)
    assert Counter(name for name, _ in after) == {"a": 200, "b": 300, "c": 500}
    assert not set(before) & set(after)


def test_a_source_goes_on_in_its_own_shuffle_after_a_time_away():
    a, b = source("a", 100), source("b", 100)
    alone, _ = read(wanted({a: 1}), 60)
    first, mixture = read(wanted({a: 1}), 30)
    _, mixture = read(mixture.changed_to(wanted({b: 1})), 17)
    later, _ = read(mixture.changed_to(wanted({b: 1, a: 1})), 60)
    assert first + [row for row in later if row[0] == "a"] == alone


def test_the_same_mixture_in_another_order_or_place_changes_nothing():
    a, b, c = (source(name, 50) for name in "abc")
    history = DataHistory((Segment(1, 4, wanted({a: 6, b: 3, c: 1})),))
    moved = source("a", 50, "elsewhere/a", digest="recorded since")
    [segment] = history.changed_after(5, wanted({c: 1, moved: 6, b: 3}), 4).segments
    assert read(segment.mixture, 100)[0] == read(history.current.mixture, 100)[0]
    assert segment.mixture.sources == [moved, b, c]


def test_a_new_batch_takes_the_same_samples_in_other_groups():
    mixture = wanted({source("a", 50): 7, source("b", 50): 3})
    segment = DataHistory((Segment(1, 3, mixture),)).changed_after(3, mixture, 5).current
    assert segment.samples_of(4) == range(9, 14)
    assert read(segment.mixture, 80)[0] == read(mixture, 89)[0][9:]


def test_a_new_seed_reorders_the_rest_of_the_epoch_and_then_is_the_seed(messages):
    a = source("a", 100)
    _, mixture = read(wanted({a: 1}), 40)
    unchanged, _ = read(mixture, 60)
    changed, _ = read(mixture.changed_to(wanted({a: 1}, seed=1)), 160)
    assert changed[:60] != unchanged
    assert sorted(changed[:60]) == sorted(unchanged)
    assert changed[60:] == read(wanted({a: 1}, seed=1), 200)[0][100:]
    assert "0% will repeat" in messages.text


@pytest.mark.parametrize("seq_len", [3, 4, 32])
def test_a_new_length_repeats_the_share_of_text_that_it_says(messages, seq_len):
    def targets(rows, length):
        return {sample * length + i for _, sample in rows for i in range(length)}

    a = source("a", 4000)
    before, mixture = read(wanted({a: 1}), 1200)
    mixture = mixture.changed_to(wanted({a: 1}, seq_len=seq_len))
    after = targets(read(mixture, 16_000 // seq_len)[0], seq_len)
    assert re.findall(r"([\d.]+)%", messages.text) == ["30"]
    assert len(after & targets(before, T)) / len(after) == pytest.approx(0.3, abs=0.02)
    assert mixture.epochs() == {"a": pytest.approx(0.3, abs=1e-3)}


def test_an_edited_source_is_new_and_does_not_begin_with_what_was_read(messages):
    before, mixture = read(wanted({source("a", 1000, digest="old"): 1}), 100)
    after, _ = read(mixture.changed_to(wanted({source("a", 1000, digest="new"): 1})), 100)
    assert len(set(before) & set(after)) < 25
    assert "about 10% will repeat" in messages.text


def test_sources_that_differ_only_in_the_full_digest_are_told_apart():
    one, other, unknown = (source("a", 9, digest=digest) for digest in ("1", "2", None))
    assert match_sources([other], [one]) == {}
    assert match_sources([other, one], [unknown, one]) == {0: 0, 1: 1}
    assert match_sources([one, other], [unknown]) == {0: 0}
