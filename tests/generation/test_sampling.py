import math

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.sampling import Sampling


@pytest.mark.parametrize("temperature", [0.5, 2.0])
@pytest.mark.parametrize("top_k", [0, 1, 5, 100])
@pytest.mark.parametrize("top_p", [1e-9, 0.8, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.3])
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p, min_p):
    expected = logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    for warp in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 20),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        expected = warp(None, expected)
    draws = torch.arange(2000)[:, None] / 2000  # evenly spread, so there is no sampling error
    chosen = Sampling(temperature, top_k, top_p, min_p=min_p).choose(logits.expand(2000, -1), draws)
    torch.testing.assert_close(
        chosen.bincount(minlength=20) / 2000, expected[0].softmax(0), rtol=0, atol=1e-3
    )
    assert expected[0, chosen].isfinite().all()


def test_extremes_choose_a_possible_token():
    logits, draws = (
        torch.tensor([[-math.inf, 3e4, 1.0, -math.inf]] * 2),
        torch.tensor([[0], [1 - 2**-24]]),
    )
    assert Sampling(1e-30).choose(logits, draws).tolist() == [1, 1]
    assert Sampling(1e30).choose(logits, draws).tolist() == [1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        dict(temperature=-1),
        dict(temperature=math.nan),
        dict(top_k=-1),
        dict(top_p=0),
        dict(seed=-1),
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings)).replace("_", "-")):
        Sampling(**settings)
