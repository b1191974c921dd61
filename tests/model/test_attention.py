"""Each back end of `attend`, against masked softmax in fp64."""

import pytest
import torch

from mamba2_megatron.model.attend import attend
from mamba2_megatron.model.sequence import SequenceContext
from tests.model.oracle import relative_error
from tests.model.test_step import Operations

LENGTHS = [[1, 63, 64, 65, 127], [128, 192]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-3, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 1e-2, marks=pytest.mark.gpu),
    ],
)
def test_fused_attention_and_its_gradients(device, dtype, tolerance, kv_heads, packed):
    torch.manual_seed(0)
    qkv = torch.randn(2, 320, 4 + 2 * kv_heads, 64).to(device, dtype).requires_grad_()
    heads, dy = [4, kv_heads, kv_heads], torch.randn(2, 320, 4, 64).to(dtype)
    numbers = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in LENGTHS]) * packed
    context = SequenceContext.of(numbers if packed else None, qkv.device)
    scale = None if kv_heads == 4 else 0.2
    with Operations() as operations:
        y = attend(*qkv.split(heads, dim=2), context, scale)
    y.backward(dy.to(device))

    exact = qkv.detach().cpu().double().requires_grad_()
    q, k, v = (t.repeat_interleave(4 // t.shape[2], dim=2) for t in exact.split(heads, dim=2))
    visible = (numbers[:, None, :, None] == numbers[:, None, None, :]).tril()
    scores = torch.einsum("bihp,bjhp->bhij", q, k) * (scale or 1 / 8)
    scores = scores.masked_fill(~visible, -torch.inf)
    expected = torch.einsum("bhij,bjhp->bihp", scores.softmax(-1), v)
    expected.backward(dy.double())
    assert relative_error(y, expected) < tolerance
    assert relative_error(qkv.grad, exact.grad) < tolerance

    ran = " ".join(name for name, _ in operations.seen)
    assert "softmax" not in ran, "the unfused back end ran"
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= (9, 0):
        assert ("flash" if packed else "cudnn") in ran
