from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.kernels.norm import add_norm, divide_by_rms, gate_and_sum_squares, gated_norm
from tests.kernels.oracle import BACKENDS, DEVICE, DTYPES, assert_matches, randn

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def gated_oracle(x, z, weight, groups=1):
    pieces = (x * F.silu(z)).chunk(groups, -1)
    return torch.cat([F.rms_norm(p, p.shape[-1:], eps=1e-5) for p in pieces], -1) * weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_groups_at_very_different_scales(backend, dtype, groups):
    scales = torch.logspace(-2, 2, groups, device=DEVICE).repeat_interleave(192 // groups)
    x, z = (randn(2, 5, 192) * scales).to(dtype), randn(2, 5, 395, dtype=dtype)[..., 3:195]
    inputs = dict(x=x, z=z, weight=randn(192), groups=groups)
    assert_matches(partial(gated_norm, backend=backend), gated_oracle, inputs, dtype)


def test_one_program_walks_many_rows(backend, monkeypatch):
    monkeypatch.setattr("mamba2_megatron.kernels.norm.stages._backward_programs", lambda *_: 2)
    inputs = dict(x=randn(21, 1000), z=randn(21, 1000), weight=randn(1000))
    assert_matches(partial(gated_norm, backend=backend), gated_oracle, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_group_split_in_two_with_a_delayed_division(backend, dtype):
    def delayed(x, z, weight):
        halves = zip(x.chunk(2, -1), z.chunk(2, -1), weight.chunk(2), strict=True)
        (y0, squares0), (y1, squares1) = (gate_and_sum_squares(*h, backend=backend) for h in halves)
        y = torch.cat([y0, y1], -1)
        return divide_by_rms(y, squares0 + squares1, 96, 1e-5, backend=backend)

    inputs = dict(x=randn(2, 3, 96, dtype=dtype), z=randn(2, 3, 96, dtype=dtype), weight=randn(96))
    assert_matches(delayed, gated_oracle, inputs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_update", [False, True])
def test_add_norm(backend, dtype, has_update):
    def add_oracle(residual, update, weight):
        total = residual if update is None else residual + update
        return F.rms_norm(total, (96,), weight, 1e-5), total

    update = randn(2, 3, 96, dtype=dtype) if has_update else None
    inputs = dict(residual=randn(2, 3, 96), update=update, weight=randn(96))
    ours = partial(add_norm, dtype=dtype, backend=backend)
    assert [t.dtype for t in ours(**inputs)] == [dtype, torch.float32]
    assert_matches(ours, add_oracle, inputs, dtype)


def test_an_update_that_is_still_to_be_scaled(backend):
    scale = randn(2, 3)

    def add_oracle(residual, update, weight):
        total = residual + update * scale[..., None]
        return F.rms_norm(total, (96,), weight, 1e-5), total

    ours = partial(add_norm, dtype=torch.float32, update_scale=scale, backend=backend)
    inputs = dict(residual=randn(2, 3, 96), update=randn(2, 3, 96), weight=randn(96))
    assert_matches(ours, add_oracle, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("small", [0.0, -1e-30, 1e-12, 1e-6])
@pytest.mark.parametrize("which", ["z", "weight", "both"])
def test_the_gradient_of_a_zero_gate_or_weight(backend, dtype, small, which):
    """The backward pass divides the output by both."""
    x, z, weight = randn(6, 64, dtype=dtype), randn(6, 64, dtype=dtype), randn(64)
    if which != "weight":
        z[:, ::2] = small
    if which != "z":
        weight[::4] = small
    inputs = dict(x=x, z=z, weight=weight)
    assert_matches(partial(gated_norm, backend=backend), gated_oracle, inputs, dtype)
    assert_matches(
        lambda x, weight: add_norm(x, None, weight, dtype=dtype, backend=backend)[0],
        lambda x, weight: F.rms_norm(x, (64,), weight, 1e-5),
        dict(x=x.float(), weight=weight),
        dtype,
    )


def test_triton_keeps_no_input_but_the_gate(backend):
    x, z, weight, kept = *(randn(4, 64).requires_grad_() for _ in range(2)), randn(64), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        y = gated_norm(x, z, weight, backend="triton")
        u, _ = add_norm(x, z, weight, dtype=x.dtype, backend="triton")
    large = {t.data_ptr() for t in kept if t.numel() == x.numel()}
    assert large == {t.data_ptr() for t in (y, z, u)}


def test_groups_must_divide_the_width(backend):
    with pytest.raises(ValueError, match="5 groups do not divide 8 channels"):
        gated_norm(randn(2, 8), randn(2, 8), randn(8), groups=5, backend=backend)
