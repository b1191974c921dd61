import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tools import mqar, mqar_plot

CPU = torch.device("cpu")
RUN = mqar.Run("16", 32, 32, 3e-2, seed=0, vocab_size=32, batch_tokens=1024, steps=8, cycles=1)
TINY = "--lengths 32 --widths 16 --lrs 1e-2 --vocab-size 32 --batch-tokens 64 --steps 4 --cycles 1"


@pytest.fixture(autouse=True)
def brief_test(monkeypatch):
    monkeypatch.setattr(mqar, "TEST_QUERIES", 256)


def look_up(row, place):
    """What follows the first occurrence of the token at `place`."""
    return row[row.index(row[place]) + 1]


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.sampled_from([32, 96, 256]), st.sampled_from(mqar.CURRICULUM), st.integers(0, 99))
def test_every_key_is_asked_once_after_the_pairs_and_has_one_answer(length, ratio, seed):
    torch.manual_seed(seed)
    pairs = length // ratio
    batch = mqar.draw(3, length, pairs, 128, CPU)
    for row, places, answers in zip(*(t.tolist() for t in batch), strict=True):
        keys, values = row[: 2 * pairs : 2], row[1 : 2 * pairs : 2]
        assert len({*keys, *values}) == 2 * pairs
        assert max(keys) < 64 <= min(values)
        assert min(places) >= 2 * pairs
        assert sorted(row[place] for place in places) == sorted(keys)
        assert [look_up(row, place) for place in places] == answers


def test_neither_the_filler_nor_the_order_of_the_queries_gives_an_answer_away():
    torch.manual_seed(0)
    tokens, places, answers = mqar.draw(4000, 32, 8, 1024, CPU)
    assert (tokens.gather(1, places + 1) == answers).float().mean() < 0.005
    assert places.float().mean(0).tolist() == pytest.approx([23] * 8, abs=0.3)


def test_accuracy_is_the_share_of_right_answers():
    def right_about_half(batch):
        rows = zip(batch.tokens.tolist(), batch.places.tolist(), strict=True)
        answers = torch.tensor([look_up(row, place) for row, places in rows for place in places])
        answers[::2] = 0
        return F.one_hot(answers, 32)

    assert mqar.accuracy(right_about_half, RUN, CPU) == 0.5


def test_the_curriculum_cycles_up_to_a_quarter_of_the_length():
    run = replace(RUN, length=256, steps=16, cycles=2)
    assert [run.pairs_at(step) for step in range(16)] == [8, 8, 16, 16, 32, 32, 64, 64] * 2


def test_the_logits_are_the_language_models_at_the_queries():
    model, batch = mqar.Recaller(RUN), RUN.batch(8, CPU)
    expected = model.model(batch.tokens)[torch.arange(32)[:, None], batch.places]
    torch.testing.assert_close(model(batch), expected.flatten(0, 1))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_small_model_learns_to_recall():
    # Guessing among a row's eight values would score an eighth.
    run = replace(RUN, model="attention_conv", lr=1e-2, vocab_size=128, steps=500, cycles=4)
    assert mqar.train(run, CPU)["accuracy"] > 0.8


def test_a_sweep_goes_on_where_it_stopped_and_never_mixes_budgets(tmp_path, capsys):
    arguments = [str(tmp_path), *TINY.split(), "--models"]
    mqar.main([*arguments, "16"])
    mqar.main([*arguments, "16", *mqar.BASELINES])
    assert capsys.readouterr().out.count("accuracy") == len(list(tmp_path.iterdir())) == 3
    with pytest.raises(SystemExit):
        mqar.main([*arguments, "16", "--steps", "8"])
    assert "was trained with other settings" in capsys.readouterr().err

    mqar_plot.main([str(tmp_path), str(tmp_path / "plot.png")])
    recorded = json.loads((tmp_path / "T32-d16-16-lr0.01-seed0.json").read_text())["accuracy"]
    assert f"width 16: {recorded:.3f}" in capsys.readouterr().out.splitlines()[0]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_point_is_the_best_rates_mean_over_seeds():
    results = [
        {"run": {"length": 32, "model": "64", "width": 16, "lr": lr}, "accuracy": accuracy}
        for lr, accuracy in [(0.1, 1.0), (0.1, 0.0), (0.01, 0.5), (0.01, 0.75), (0.2, 0.1)]
    ]
    assert mqar_plot.best_accuracies(results) == {32: {"Mamba-2, N = 64": {16: 0.625}}}
