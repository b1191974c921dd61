import random
from functools import partial

import pytest
import torch

from mamba2_megatron.kernels.conv import causal_conv
from tests.kernels import oracle
from tests.kernels.oracle import BACKENDS, DEVICE, DTYPES, HALF, assert_matches, documents, randn
from tests.marks import slow

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def conv_inputs(b=1, T=40, D=24, W=4, dtype=torch.float32):
    return dict(x=randn(b, T, D, dtype=dtype), weight=randn(D, W), bias=randn(D))


def check(inputs, backend):
    ours = partial(causal_conv, backend=backend)
    assert_matches(ours, oracle.causal_conv, inputs, inputs["x"].dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_torch_convolution(backend, dtype):
    check(conv_inputs(D=300, T=20, dtype=dtype), backend)


def test_no_bias_or_activation(backend):
    check(conv_inputs() | dict(bias=None, silu=False), backend)


@pytest.mark.slow
def test_packed_documents_equal_separate_runs(backend):
    seq_idx = documents(1, 63, 64, 65, 127, 128, 107)
    check(conv_inputs(T=555) | dict(seq_idx=seq_idx), backend)


@pytest.mark.parametrize("T", [1, 2, 18])
@pytest.mark.parametrize("W", [2, 3, 4])
def test_history(backend, T, W):
    check(conv_inputs(b=2, T=T, W=W) | dict(history=randn(2, W - 1, 24)), backend)


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 8))])
def test_random_short_documents_with_history(backend, seed):
    torch.manual_seed(seed)
    T = random.Random(seed).randint(1, 50)
    seq_idx = ((torch.rand(2, T) < 0.4).cumsum(1) % 2).to(DEVICE)
    check(conv_inputs(b=2, T=T) | dict(history=randn(2, 3, 24), seq_idx=seq_idx), backend)


@pytest.mark.parametrize("view", [lambda t: t[:, 2:20, 3:27], lambda t: t[:, :24, :18].mT])
def test_strided_views(backend, view):
    check(conv_inputs() | dict(x=view(randn(2, 29, 29, dtype=HALF))), backend)


def test_a_wrong_shape_is_named(backend):
    with pytest.raises(ValueError, match=r"history must have shape \(1, 3, 24\)"):
        causal_conv(**conv_inputs(), history=randn(1, 4, 24), backend=backend)
