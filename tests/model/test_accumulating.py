"""Layers that add their weight's gradient in place must agree with autograd's."""

from functools import partial

import pytest
import torch

from mamba2_megatron.model import init
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.embedding import VocabParallelEmbedding
from mamba2_megatron.parallel.linear import ColumnParallelLinear
from tests.kernels.oracle import DEVICE, randn


def gradient_after_two_passes(build, x, fused):
    layer = build(ComputeConfig(gradient_accumulation_fusion=fused)).to(DEVICE)
    torch.manual_seed(0)
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.data.normal_()
    for _ in range(2):
        y = layer(x)
        y.backward(torch.randn_like(y))
    return layer.weight.grad


@pytest.mark.parametrize("rows", [40, 8192, 8192 + 64])
def test_a_projection(rows):
    build, x = partial(ColumnParallelLinear, init.input_projection({"y": rows}, 8)), randn(2, 3, 8)
    got, want = (gradient_after_two_passes(build, x, fused) for fused in (True, False))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("vocabulary", [1, 7, 10_000])
def test_an_embedding_with_repeated_tokens(vocabulary):
    build = partial(VocabParallelEmbedding, vocabulary, 8)
    tokens = torch.randint(vocabulary, (2, 2001), device=DEVICE)[:, :-1]
    got, again, want = (
        gradient_after_two_passes(build, tokens, fused) for fused in (True, True, False)
    )
    assert torch.equal(got, again)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-5)
