"""A weight's gradient from FP8 operands, against fp64 on the same rounded values."""

import pytest
import torch

from mamba2_megatron.kernels.fp8 import E4M3, E5M2, Caster
from mamba2_megatron.kernels.fp8.products import add_in_passes, add_token_product
from mamba2_megatron.parallel.sm_margin import leave_sms_free
from tests.kernels.oracle import DEVICE, HALF, randn

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
)


def added(add, wide, narrow, start, transposed):
    """As for an input projection, or if `transposed` as for an output projection."""
    dtypes = (E4M3, E5M2) if transposed else (E5M2, E4M3)
    wide8 = Caster(dtypes[0], DEVICE)(wide, transpose=False)
    narrow8 = Caster(dtypes[1], DEVICE)(narrow)
    total = start.T.contiguous().T if transposed else start.clone()
    add(total, wide8.operand(), narrow8.operand(transposed=True))
    left, right = (cast.values.double() * cast.scale_inv for cast in (wide8, narrow8))
    return total, start + left.T @ right


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "add", [add_token_product, pytest.param(add_in_passes, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("M", [1, 22])
def test_small_integers_give_an_exact_sum(add, transposed, M):
    wide, narrow = (torch.randint(-2, 3, (M, n), device=DEVICE).to(HALF) for n in (48, 32))
    total, want = added(add, wide * 64, narrow / 1024, randn(48, 32).round() / 4096, transposed)
    assert torch.equal(total.double(), want)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("R", "C"), [(400, 272), (8848, 512)])  # a few tiles, and 132 + 8
def test_ragged_tiles_and_long_sums_are_right_and_repeat(transposed, R, C):
    for M in 130, 4099, 16384:  # the longer ones are cut into parts
        inputs = randn(M, R, dtype=HALF) + 0.5, randn(M, C, dtype=HALF) + 0.5, randn(R, C) * 100
        total, want = added(add_token_product, *inputs, transposed)
        # A mean makes the sum grow, which would show any that stayed in the tensor cores.
        assert (total - want).norm() < 2e-3 * want.norm()
        assert (total - want).abs().max() < 5e-3 * want.abs().max()
        assert torch.equal(added(add_token_product, *inputs, transposed)[0], total)
        with leave_sms_free(24):  # each program then takes several pieces
            beside_a_collective, _ = added(add_token_product, *inputs, transposed)
        assert (beside_a_collective - total).abs().max() < 1e-5 * total.abs().max()


def test_operands_of_other_lengths_are_refused():
    wide, narrow = (Caster(E4M3, DEVICE)(randn(M, 16, dtype=HALF)) for M in (16, 32))
    with pytest.raises(ValueError, match="narrow must have shape"):
        add_token_product(randn(16, 16), wide.operand(), narrow.operand(transposed=True))
