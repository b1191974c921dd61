from functools import partial

import pytest
import torch

from mamba2_megatron.kernels.activation import squared_relu, swiglu
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.rotary import rotary
from tests.kernels.oracle import BACKENDS, DTYPES, assert_matches, randn

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("dtype", DTYPES),
]


@pytest.mark.parametrize("width", [96, 7])
def test_swiglu(backend, dtype, width):
    assert_matches(
        lambda t: swiglu(*split_columns(t, [(width,)] * 2), backend=backend),
        lambda t: t[..., :width] * t[..., width:] / (1 + (-t[..., width:]).exp()),
        dict(t=randn(2, 5, 2 * width, dtype=dtype)),
        dtype,
    )


def test_squared_relu(backend, dtype):
    inputs = dict(x=randn(3, 1001, dtype=dtype))
    assert_matches(partial(squared_relu, backend=backend), lambda x: x * x * (x > 0), inputs, dtype)


@pytest.mark.parametrize(("P", "R"), [(16, 8), (80, 20), (7, 1)])
def test_rotary_is_a_complex_product(backend, dtype, P, R):
    angles = randn(11, R)

    def ours(t):
        _, x = split_columns(t, [(8,), (3, P)])
        return rotary(x, angles.cos(), angles.sin(), backend=backend)

    def oracle(t):
        x = t[..., 8:].unflatten(-1, (3, P))
        turned = (
            torch.complex(x[..., :R], x[..., R : 2 * R]) * (1j * angles.double()[:, None]).exp()
        )
        return torch.cat([turned.real, turned.imag, x[..., 2 * R :]], -1)

    assert_matches(ours, oracle, dict(t=randn(2, 11, 8 + 3 * P, dtype=dtype)), dtype)
