"""The routed experts and the router, against every expert run on every token."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.moe import reference, routed_experts, router_logits, stages, top_k
from mamba2_megatron.kernels.moe.passes import ExpertWeights
from mamba2_megatron.kernels.moe.routes import NOWHERE
from mamba2_megatron.kernels.selfcheck import check_experts
from tests.kernels.oracle import BACKENDS, DEVICE, DTYPES, assert_matches, randn


def dense(x, choices, weights, in_proj, out_proj):
    hidden = torch.einsum("td,e...wd->...tew", x, in_proj)
    activation = F.silu(hidden[0]) * hidden[1] if in_proj.ndim == 4 else hidden.relu() ** 2
    is_choice = choices[..., None] == torch.arange(len(in_proj), device=x.device)
    return torch.einsum(
        "tew,te,edw->td", activation, (weights[..., None] * is_choice).sum(1), out_proj
    )


def problem(T, d, w, E, k, gated, routing, dtype):
    keys = randn(T, E)
    if routing == "the same for all":  # so the first, the last and others get no token
        keys[:, 1 : k + 1] += 100
    choices = keys.topk(k).indices.int()
    if routing == "some elsewhere":  # as under expert parallelism
        choices = choices.where(randn(T, k) > 0, NOWHERE)
    inputs = dict(
        x=randn(T, d, dtype=dtype),
        weights=randn(T, k).abs(),
        in_proj=randn(E, *(2,) * gated, w, d, dtype=dtype) * d**-0.5,
        out_proj=randn(E, d, w, dtype=dtype) * w**-0.5,
    )
    return choices, inputs


def check(backend, dtype, *shape):
    choices, inputs = problem(*shape, dtype)

    def ours(x, weights, **experts):
        return routed_experts(x, choices, weights, ExpertWeights(**experts), backend=backend)

    assert_matches(ours, lambda **inputs: dense(choices=choices, **inputs), inputs, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (70, 72, 40, 5, 3, True, "random"),
        (70, 10, 67, 5, 2, False, "the same for all"),  # too odd for a descriptor
        (300, 16, 8, 2, 2, True, "some elsewhere"),
        (1, 16, 8, 6, 2, False, "random"),
    ],
    ids=str,
)
def test_routed_experts(backend, dtype, shape):
    check(backend, dtype, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("routing", ["random", "the same for all", "some elsewhere"])
@pytest.mark.parametrize("gated", [False, True])
def test_routed_experts_over_many_tiles(gated, routing):
    check("triton", torch.bfloat16, 1500, 336, 464, 12, 3, gated, routing)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_can_be_added_to_what_is_there(backend):
    choices, inputs = problem(40, 16, 8, 4, 2, True, "the same for all", torch.float32)
    x, weights, *experts = (t.requires_grad_() for t in inputs.values())
    expected = torch.autograd.grad(dense(x, choices, weights, *experts).sum(), experts)
    for matrix in experts:
        matrix.grad = torch.ones_like(matrix)
    routed_experts(
        x, choices, weights, ExpertWeights(*experts), accumulate=True, backend=backend
    ).sum().backward()
    found = tuple(matrix.grad - 1 for matrix in experts)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_check_at_start_up_passes_and_notices_a_wrong_kernel():
    arguments = 16, 8, True, 2, torch.float32, DEVICE
    check_experts(*arguments)
    with (
        mock.patch.object(stages, "combine", lambda *given: 1.1 * reference.combine(*given)),
        pytest.raises(UserError, match="routed experts is wrong"),
    ):
        check_experts(*arguments)


@pytest.mark.parametrize("backend", BACKENDS)
def test_top_k_prefers_the_first_of_equals_and_survives_any_key(backend):
    keys = randn(9, 6)
    keys[0], keys[1], keys[2] = 0, torch.nan, -torch.inf
    scores = randn(9, 6).requires_grad_()
    choices, picked, chosen = top_k(keys, scores, 3, backend=backend)
    assert choices.tolist() == [[0, 1, 2]] * 3 + keys[3:].topk(3).indices.tolist()
    assert torch.equal(picked, scores.gather(1, choices.long()))
    assert torch.equal(chosen, F.one_hot(choices.long(), 6).any(1))
    assert torch.equal(*torch.autograd.grad(picked.square().sum(), scores), 2 * scores * chosen)


def test_the_router_keeps_the_precision_of_fp32_beside_bf16_tokens():
    x, weight = randn(50, 256).bfloat16().requires_grad_(), randn(6, 256).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = router_logits(x, weight)
    exact = x.double() @ weight.double().T
    assert (logits - exact).norm() < 1e-5 * exact.norm()
    found, expected = (torch.autograd.grad(y.sin().sum(), [x, weight]) for y in (logits, exact))
    assert all((a - b).norm() < 1e-2 * b.norm() for a, b in zip(found, expected, strict=True))


@pytest.mark.gpu
def test_a_graph_replays_another_routing_with_the_bits_of_an_eager_pass():
    choices, inputs = problem(1500, 336, 464, 12, 3, True, "random", torch.bfloat16)
    x, weights, *experts = leaves = [t.requires_grad_() for t in inputs.values()]

    def passes():
        y = routed_experts(x, choices, weights, ExpertWeights(*experts))
        return y.detach(), *torch.autograd.grad(y, leaves, y.detach())

    passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which would fail on any wait for the host
        replayed = passes()
    choices.copy_(torch.arange(3).expand(choices.shape))
    graph.replay()
    torch.testing.assert_close(replayed, passes(), rtol=0, atol=0)
