from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.norm import gated_norm
from mamba2_megatron.kernels.ssd import ssd
from tests.kernels.oracle import DEVICE, assert_matches, randn, results

conv = partial(causal_conv, backend="triton")


def plain_split(t, shapes):
    start = 0
    for shape in shapes:
        width = torch.Size(shape).numel()
        yield t[..., start : start + width].unflatten(-1, shape)
        start += width


def mixer(split, backend, projected, taps, A, scale):
    z, xBC, dt = split(projected, [(32,), (64,), (2,)])
    x, B, C = split(causal_conv(xBC, taps, backend=backend), [(2, 16), (1, 16), (1, 16)])
    y = ssd(x, dt, A, B, C, dt_softplus=True, backend=backend)
    return gated_norm(y.flatten(2), z, scale, backend=backend)


def mixer_inputs(width):
    A = torch.tensor([-0.1, -1.0], device=DEVICE)
    return dict(projected=randn(2, 9, width), taps=randn(64, 4), A=A, scale=randn(32))


@pytest.mark.parametrize("width", [98, 104])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_mixer_has_the_gradients_of_plain_slices(width, recompute):
    ours = partial(mixer, split_columns, "triton")
    if recompute:
        ours = partial(checkpoint, ours, use_reentrant=False)
    assert_matches(ours, partial(mixer, plain_split, "torch"), mixer_inputs(width))


@pytest.mark.parametrize(("width", "copies"), [(104, 0), (98, 3)])
def test_aligned_pieces_are_never_copied(width, copies):
    copied = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func == torch.ops.aten.copy_.default and not args[0].is_contiguous():
                copied.append(args[0].shape)
            assert func != torch.ops.aten.cat.default
            return func(*args, **kwargs or {})

    inputs = mixer_inputs(width)
    with Copies():
        results(partial(mixer, split_columns, "triton"), inputs)
    assert len(copied) == copies


def test_a_piece_used_twice_and_one_not_used():
    def twice(split, conv, t, taps):
        _, piece = split(t, [(8,), (8,)])
        return conv(piece, taps) * conv(piece, taps + 1)

    oracle = partial(twice, plain_split, partial(causal_conv, backend="torch"))
    inputs = dict(t=randn(1, 5, 24), taps=randn(8, 4))
    assert_matches(partial(twice, split_columns, conv), oracle, inputs)


def test_later_backward_passes_leave_earlier_gradients_alone():
    t = randn(1, 5, 8).requires_grad_()
    (piece,) = split_columns(t, [(8,)])
    y = conv(piece, randn(8, 4))
    gradients = [
        torch.autograd.grad(y, target, torch.full_like(y, factor), retain_graph=True)[0]
        for factor, target in ((1, piece), (2, t), (4, t), (8, t))
    ]
    for power, gradient in enumerate(gradients):
        assert torch.equal(gradient, gradients[0] * 2**power)
