import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.kernels.cross_entropy import cross_entropy, logsumexp
from tests.model.oracle import relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check(backend, dtype, V, pieces, z_loss=0.0):
    """Rows are strided, as the real columns of a padded projection are."""
    generator = torch.Generator().manual_seed(V)
    padded = torch.randn(5, V + 8, generator=generator) * 4
    padded[1] += 200  # its exponentials overflow
    padded = padded.to(DEVICE, dtype)
    targets = torch.tensor([0, V - 1, V // 2, V // 2 - 1, V // 3], device=DEVICE).clamp(min=0)
    logits, padding = padded[:, :V], padded[:, V:].clone()
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, targets, reduction="none")
    weights = torch.tensor([0.25, 1, 0, 2, 0.5], device=DEVICE)
    exact_z = z_loss * exact.logsumexp(1).square()
    (weights * (expected + exact_z)).sum().backward()
    z_losses = torch.empty(5, device=DEVICE) if z_loss else None

    shards, normaliser = logits.chunk(pieces, dim=1), None
    if pieces > 1:
        normaliser = torch.stack([logsumexp(s, backend=backend) for s in shards]).logsumexp(0)

    def losses(**options):
        options |= {"normaliser": normaliser, "backend": backend}
        offsets = range(0, V, V // pieces)
        pairs = zip(shards, offsets, strict=True)
        return sum(cross_entropy(shard, targets - offset, **options) for shard, offset in pairs)

    assert relative_error(losses(), expected) < 1e-5
    assert torch.equal(logits.double(), exact)
    found = losses(gradient_weights=weights, z_loss=z_loss, z_losses=z_losses)
    assert relative_error(found, expected) < 1e-5
    assert z_losses is None or relative_error(z_losses, exact_z) < 1e-5
    assert relative_error(logits, exact.grad) < TOLERANCE[dtype]
    assert torch.equal(padded[:, V:], padding)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("V", "pieces"), [(3, 1), (272, 1), (272, 2), (20_001, 1), (20_002, 2)])
def test_loss_and_gradient_match_fp64(backend, dtype, V, pieces):
    check(backend, dtype, V, pieces)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("pieces", [1, 2])
def test_the_z_loss_joins_the_gradient_and_not_the_loss(backend, pieces):
    check(backend, torch.float32, 272, pieces, z_loss=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize("z_loss", [0.0, 0.01])
def test_the_real_vocabulary_in_bf16(pieces, z_loss):
    check("triton", torch.bfloat16, 50_288, pieces, z_loss)
