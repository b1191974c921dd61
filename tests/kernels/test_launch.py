"""A launcher repeats its launches only for arguments that they are right for."""

import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl

from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.launch import Launch, Launches, Scratch, launcher
from mamba2_megatron.kernels.norm import gated_norm
from mamba2_megatron.kernels.ssd import ssd
from tests.kernels.oracle import DEVICE, HALF, assert_same_bits, randn, results, ssd_inputs

described = []


@triton.jit
def _add_scaled(A, others, Out, scale, stride, size, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.load(A + at * stride, at < size) + scale * tl.load(others[0] + at, at < size)
    tl.store(Out + at, total, at < size)


@launcher("out")
def add_scaled(
    a: torch.Tensor, others: list[torch.Tensor], out: torch.Tensor, scale: float
) -> Launches:
    described.append(scale)
    b = others[0].contiguous()
    yield Launch(_add_scaled, 1, a, (b,), out, scale, a.stride(0), len(a), BLOCK=1024)


def check(a, b, scale=2.0):
    """Returns whether the launcher had to describe its launches."""
    described.clear()
    out = torch.empty(len(a), device=DEVICE)
    add_scaled(a, [b], out, scale=scale)
    torch.testing.assert_close(out, (a + scale * b).float())
    return bool(described)


def test_new_tensors_of_a_known_layout_reuse_the_plan():
    assert [check(randn(512), randn(512)) for _ in range(3)] == [True, False, False]


CHANGES = {
    "size": lambda: dict(a=randn(511), b=randn(511)),
    "stride": lambda: dict(a=randn(1024)[::2]),
    "alignment": lambda: dict(a=randn(513)[1:]),
    "alignment in a list": lambda: dict(b=randn(513)[1:]),
    "dtype": lambda: dict(a=randn(512, dtype=torch.float16)),
    "number": lambda: dict(scale=3.0),
    "type of a number": lambda: dict(scale=2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_layout_gets_its_own_plan(change):
    usual = dict(a=randn(512), b=randn(512))
    check(**usual)
    assert [check(**usual | CHANGES[change]()) for _ in range(2)] == [True, False]
    assert not check(**usual)


def test_one_tensor_given_twice_may_later_be_two():
    a = randn(512)
    check(a, a)
    assert not check(a, randn(512))


def test_a_launch_on_a_copy_is_never_repeated():
    assert all(check(randn(512), randn(1024)[::2]) for _ in range(3))


@launcher("out")
def add_halves(pair: torch.Tensor, other: torch.Tensor, out: torch.Tensor) -> Launches:
    """`out = pair[0] + pair[1] + other`, through views and scratch."""
    described.append(None)
    size = len(out)
    _unused = yield Scratch(3, dtype=torch.float16)
    total = yield Scratch(2, size)
    yield Launch(_add_scaled, 1, pair[0], (pair[1],), total[1], 1.0, 1, size, 1024)
    yield Launch(_add_scaled, 1, total[1], (other,), out, 1.0, 1, size, 1024)


def check_halves(pair, other):
    described.clear()
    out = torch.empty_like(other)
    add_halves(pair, other, out)
    torch.testing.assert_close(out, pair.sum(0) + other)
    return bool(described)


def test_views_and_scratch_move_with_the_arguments():
    assert check_halves(randn(2, 64), randn(64))
    assert not check_halves(randn(5, 64)[3:], randn(64))


def test_a_view_of_memory_that_two_arguments_share_is_not_planned():
    whole = randn(3, 64)
    check_halves(whole[1:], whole[0])
    assert check_halves(randn(2, 64), randn(64))


def test_a_plan_keeps_no_tensor_alive():
    inputs = ssd_inputs(T=20, H=1, P=16, N=16)
    ssd(**inputs, backend="triton")
    storages = [weakref.ref(inputs.pop(name).untyped_storage()) for name in ("x", "dt")]
    if DEVICE == "cpu":
        gc.collect()  # the interpreter leaves cycles of its own
    assert all(storage() is None for storage in storages)


def test_a_launcher_must_yield():
    with pytest.raises(TypeError, match="must yield"):
        launcher()(lambda x: None)


def layer(x, z, taps, scale, **rest):
    x = causal_conv(x.flatten(2), taps, backend="triton").view(x.shape)
    return gated_norm(ssd(x, **rest, backend="triton").flatten(2), z, scale, backend="triton")


def layer_inputs():
    own = dict(z=randn(1, 20, 32, dtype=HALF), taps=randn(32, 4), scale=randn(32))
    return ssd_inputs(T=20, H=2, P=16, N=16, dtype=HALF) | own


def test_a_repeated_layer_has_the_bits_of_its_first_call():
    inputs = layer_inputs()
    first = results(layer, inputs)
    results(layer, layer_inputs())
    moved = {name: t.clone() for name, t in inputs.items() if torch.is_tensor(t)}
    assert_same_bits(results(layer, inputs | moved), first)


@pytest.mark.gpu
def test_a_plan_runs_on_the_current_stream_and_in_a_cuda_graph():
    inputs, later = layer_inputs(), layer_inputs()
    want = layer(**later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer(**inputs)
    for name, t in later.items():
        if torch.is_tensor(t):
            inputs[name].copy_(t)
    graph.replay()
    assert torch.equal(got, want)


@pytest.mark.gpu
def test_a_tensor_on_the_cpu_is_refused_even_after_a_plan():
    check(randn(512), randn(512))
    with pytest.raises(ValueError, match="cpu tensor"):
        check(randn(512), torch.randn(512))
