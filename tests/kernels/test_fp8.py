import pytest
import torch

from mamba2_megatron.kernels.fp8 import E4M3, E5M2, OCTAVES, Caster
from mamba2_megatron.kernels.mixer import fused_mix
from mamba2_megatron.kernels.norm import add_norm, gated_norm
from tests.kernels.oracle import BACKENDS, DEVICE, HALF, randn
from tests.kernels.test_mixer import WIDTHS, mix_inputs

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("dtype", [E4M3, E5M2]),
    pytest.mark.skipif(
        DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
    ),
]


def restored(x, dtype, backend, guess=1.0):
    caster = Caster(dtype, DEVICE)
    caster.guess.fill_(guess)
    q = caster(x.to(HALF), backend=backend)
    assert caster.guess == 1 / q.scale_inv or caster.guess.isnan()
    assert not q.transposed[:, len(x) :].float().any()
    torch.testing.assert_close(
        q.transposed[:, : len(x)].float().T, q.values.float(), rtol=0, atol=0, equal_nan=True
    )
    return q.values.double() * q.scale_inv, q.scale_inv.item()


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


class Consumer(torch.autograd.Function):
    """Casts its gradient as an FP8 projection does, and lists it with the result."""

    @staticmethod
    def forward(ctx, x, cast):
        ctx.cast = cast
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        ctx.cast(dy)
        return dy, None


@pytest.mark.parametrize("producer", ["gate", "residual", "gradient"])
@pytest.mark.slow
def test_a_cast_inside_a_norm_equals_one_after_it(backend, dtype, producer):
    caster, drafted = Caster(dtype, DEVICE), []

    def cast(rows):
        drafted.append(caster._drafted is not None and rows.is_set_to(caster._drafted.source))
        got, want = caster(rows, backend=backend), Caster(dtype, DEVICE)(rows, backend=backend)
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(got, want, strict=True))

    x, residual = randn(131, 48, dtype=HALF), randn(131, 48)
    for size in 1, 1, 100:  # a wrong guess, a right one, and a wrong one again
        weight = torch.full((48,), size, device=DEVICE, dtype=torch.float32)
        if producer == "gate":
            cast(gated_norm(x, x, weight, groups=2, caster=caster, backend=backend))
        elif producer == "residual":
            cast(add_norm(residual, x, weight, dtype=HALF, caster=caster, backend=backend)[0])
        else:
            update = Consumer.apply(x.requires_grad_(), cast)
            y, _ = add_norm(
                residual, update, weight, dtype=HALF, update_caster=caster, backend=backend
            )
            y.backward(x.detach())
    assert drafted == [backend == "triton"] * 3


def test_a_draft_of_another_matrix_is_not_used(backend, dtype):
    caster, (x, other) = Caster(dtype, DEVICE), randn(2, 5, 48, dtype=HALF)
    want = caster(other, backend=backend).values.float()
    gated_norm(x, x, randn(48), caster=caster, backend=backend)
    assert torch.equal(caster(other, backend=backend).values.float(), want)


@pytest.mark.slow
def test_a_gradient_that_the_mixer_drafted_in_part_equals_one_cast_after_it(backend, dtype):
    if backend == "torch":
        pytest.skip("the fused mixer has only Triton kernels")
    caster, drafted = Caster(dtype, DEVICE), []

    def cast(gradient):
        rows = gradient.flatten(0, 1)
        drafted.append(caster._drafted.columns if rows.is_set_to(caster._drafted.source) else 0)
        got = caster(rows, transpose=len(drafted) == 3, backend=backend)
        want = Caster(dtype, DEVICE)(rows, backend=backend)
        assert all(a is None or torch.equal(a.float(), b.float()) for a, b in zip(got, want))  # noqa: B905

    inputs = mix_inputs(HALF, T=20, padding=-WIDTHS.projected_dim % 16)
    projected = inputs.pop("projected").requires_grad_()
    for size in 1, 1, 1, 100:  # a wrong guess, two right ones, and a wrong one again
        y = fused_mix(Consumer.apply(projected, cast), **inputs, gradient_caster=caster)[0]
        y.backward(y.detach().flip(1) * size)
    assert len(drafted) == 4 and min(drafted) >= WIDTHS.inner


@pytest.mark.slow
def test_the_mixer_writes_fp8_alone_and_cannot_overflow(backend, dtype):
    if (backend, dtype) != ("triton", E4M3):
        pytest.skip("the fused mixer has only Triton kernels, and its result is in e4m3")
    inputs, caster = mix_inputs(HALF, T=20), Caster(dtype, DEVICE)
    inputs["norm_weight"][3] = 100
    inputs["projected"][0, 5, : WIDTHS.inner] = 0
    inputs["projected"][0, 5, 3] = 1000  # z: this channel has its group's whole norm
    projected = inputs["projected"].requires_grad_()
    want, stand_in = fused_mix(**inputs)[0], fused_mix(**inputs, caster=caster)[0]
    assert stand_in.isnan().all() and stand_in.untyped_storage().nbytes() == 2
    cast = caster(stand_in.flatten(0, 1))
    assert torch.equal(cast.transposed[:, :20].float().T, cast.values.float())
    assert want[0, 5, 3].abs() > 99 * (WIDTHS.inner / WIDTHS.groups) ** 0.5
    assert 448 / 2 < cast.values.float().abs().max() <= 448
    error = (cast.values.float() * cast.scale_inv - want[0]).abs()
    if DEVICE == "cpu":  # the interpreter rounds some values wrongly
        assert (error / want[0].abs()).nanmedian() < 0.05
    else:
        assert (error <= want[0].abs() / 15 + cast.scale_inv / 2**10).all()

    dy = randn(*want.shape, dtype=HALF)
    got, expected = (torch.autograd.grad(y, projected, dy)[0].float() for y in (stand_in, want))
    assert (got - expected).norm() < 2e-2 * expected.norm()
    assert not fused_mix(**inputs, caster=caster, recompute=True)[0].isnan().any()


def test_zeros_stay_zeros(backend, dtype):
    assert not restored(torch.zeros(3, 16, device=DEVICE), dtype, backend)[0].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_guard_still_sees_what_is_not_finite(backend, dtype, bad):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("the interpreter's FP8 has no NaN")
    x = randn(3, 16)
    x[1, 2] = bad
    assert not restored(x, dtype, backend)[0][1, 2].isfinite()
