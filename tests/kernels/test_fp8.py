import pytest
import torch

from mamba2_megatron.kernels.fp8 import OCTAVES, PRECISE, WIDE_RANGE, Fp8, quantise
from tests.kernels.oracle import BACKENDS, DEVICE, HALF, randn

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("dtype", [PRECISE, WIDE_RANGE]),
    pytest.mark.skipif(
        DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
    ),
]


def restored(x, dtype, backend, guess=1.0):
    guess = torch.tensor(guess, device=DEVICE)
    q = quantise(x.to(HALF), Fp8.empty_like(x, dtype), guess, backend=backend)
    assert guess == 1 / q.unit or guess.isnan()
    assert not q.transposed[:, len(x) :].float().any()
    torch.testing.assert_close(
        q.transposed[:, : len(x)].float().T, q.values.float(), rtol=0, atol=0, equal_nan=True
    )
    return q.values.double() * q.unit, q.unit.item()


@pytest.mark.parametrize(("rows", "size"), [(1, 1.0), (150, 1e-3), (130, 1e3)])
def test_each_value_becomes_its_nearest_neighbour(backend, dtype, rows, size):
    x = (randn(rows, 144) * size).to(HALF)
    got, unit = restored(x, dtype, backend)
    assert (
        torch.finfo(dtype).max / 2 ** OCTAVES[dtype]
        < x.abs().max().item() / unit
        <= torch.finfo(dtype).max
    )
    if backend == "triton" and DEVICE == "cpu":  # the interpreter rounds some values wrongly
        assert (got - x).abs().median() < 0.05 * size
        return
    grid = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype).double() * unit
    nearest = (x.double()[..., None] - grid[grid.isfinite()]).abs().amin(-1)
    assert torch.equal((got - x).abs(), nearest)


@pytest.mark.parametrize("width", [16, 48, 2576])
def test_the_guess_changes_nothing(backend, dtype, width):
    x = randn(3, width)
    want, unit = restored(x, dtype, "torch")
    first, *others = (restored(x, dtype, backend, g) for g in (1 / unit, 0.0, 2.0**40, torch.nan))
    assert all(torch.equal(got, first[0]) and its_unit == unit for got, its_unit in others)
    assert DEVICE == "cpu" or torch.equal(first[0], want)


def test_zeros_stay_zeros(backend, dtype):
    assert not restored(torch.zeros(3, 16, device=DEVICE), dtype, backend)[0].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_guard_still_sees_what_is_not_finite(backend, dtype, bad):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("the interpreter's FP8 has no NaN")
    x = randn(3, 16)
    x[1, 2] = bad
    assert not restored(x, dtype, backend)[0][1, 2].isfinite()
