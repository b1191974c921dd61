"""Layers that add their weight's gradient in place must agree with autograd's."""

import pytest
import torch

from mamba2_megatron.model.embedding import Embedding
from mamba2_megatron.model.projection import Projection
from tests.kernels.oracle import DEVICE, randn


def gradient_after_two_passes(layer, apply, in_place):
    torch.manual_seed(0)
    layer.accumulate_in_place, layer.weight.grad = in_place, torch.zeros_like(layer.weight)
    layer.weight.data.normal_()
    for _ in range(2):
        y = apply()
        y.backward(torch.randn_like(y))
    return layer.weight.grad


@pytest.mark.parametrize("rows", [40, 8192, 8192 + 64])
def test_a_projection(rows):
    layer, x = Projection(8, rows, device=DEVICE), randn(2, 3, 8)
    got, want = (gradient_after_two_passes(layer, lambda: layer(x), p) for p in (True, False))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("vocabulary", [1, 7, 10_000])
def test_an_embedding_with_repeated_tokens(vocabulary):
    layer = Embedding(vocabulary, 8, device=DEVICE)
    tokens = torch.randint(vocabulary, (2, 2001), device=DEVICE)[:, :-1]
    got, again, want = (
        gradient_after_two_passes(layer, lambda: layer.look_up(tokens), in_place)
        for in_place in (True, True, False)
    )
    assert torch.equal(got, again)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-5)
