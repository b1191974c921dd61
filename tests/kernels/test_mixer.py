"""The fused op against the token-by-token oracles in a row."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.kernels.launch import forget_plans
from mamba2_megatron.kernels.mixer import fused_mix
from mamba2_megatron.kernels.norm import divide_by_rms
from mamba2_megatron.kernels.widths import MambaWidths
from tests.kernels import oracle
from tests.kernels.oracle import (
    DEVICE,
    DTYPES,
    HALF,
    HEADS,
    assert_close,
    assert_same_bits,
    documents,
    randn,
    results,
)

WIDTHS = MambaWidths(HEADS // 2 * 2, 16, 2, 16)
SETTINGS = dict(widths=WIDTHS, norm_eps=1e-3, dt_limit=(0.0, 0.5))


def mix_inputs(dtype, b=1, T=140, padding=0, widths=WIDTHS, taps=4):
    return SETTINGS | dict(
        widths=widths,
        projected=randn(b, T, widths.projected_dim + padding, dtype=dtype),
        taps=randn(widths.conv_dim, 1, taps) / 2,
        conv_bias=randn(widths.conv_dim),
        dt_bias=randn(widths.heads) - 3,
        A_log=randn(widths.heads) / 4,
        D=randn(widths.heads),
        norm_weight=randn(widths.inner),
    )


def mixed(division="at once", **inputs):
    """The normalised result, whoever does the division."""
    if division == "delayed":
        y, scale = fused_mix(**inputs, delay_division=True)
        return (y * scale[..., None]).to(y.dtype)
    if division == "shared":
        y, squares = fused_mix(**inputs | dict(norm_eps=None))
        return divide_by_rms(y, squares, y.shape[2], inputs["norm_eps"], backend="triton")
    return fused_mix(**inputs)[0]


def mix_oracle(
    projected, taps, conv_bias, dt_bias, A_log, D, norm_weight, widths, norm_eps, dt_limit,
    seq_idx=None,
):  # fmt: skip
    H, P, G, N = widths
    z, xBC, dt = projected[..., : widths.projected_dim].split([H * P, widths.conv_dim, H], -1)
    xBC = oracle.causal_conv(xBC, taps[:, 0], conv_bias, seq_idx=seq_idx)
    x, B, C = xBC.split([H * P, G * N, G * N], -1)
    y = oracle.ssd(
        x.unflatten(2, (H, P)), dt, -A_log.exp(), B.unflatten(2, (G, N)), C.unflatten(2, (G, N)),
        D, z.unflatten(2, (H, P)), dt_bias, True, dt_limit, seq_idx=seq_idx,
    )  # fmt: skip
    y = y.reshape(*z.shape[:2], G, -1)
    return F.rms_norm(y, y.shape[-1:], eps=norm_eps).flatten(2) * norm_weight


def check(inputs, division="at once"):
    got, want = results(partial(mixed, division), inputs), results(mix_oracle, inputs, widen=True)
    if inputs["projected"].dtype == torch.bfloat16:  # the roundings of three ops add up
        errors = {name: (got[name] - t).norm() / t.norm() for name, t in want.items()}
        assert all(error < 3e-2 for error in errors.values()), errors
    else:
        assert_close(got, want, inputs["projected"].dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_rows_with_padded_columns(dtype):
    check(mix_inputs(dtype, b=2, padding=5) | dict(seq_idx=documents(3, 137, batch=2)))


@pytest.mark.slow
@pytest.mark.parametrize("division", ["delayed", "shared"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_division_that_is_left_undone(dtype, division):
    check(mix_inputs(dtype, b=2, T=12, widths=WIDTHS._replace(groups=1)), division)


def test_a_division_cannot_be_left_undone_in_two_groups():
    with pytest.raises(ValueError, match="needs one group"):
        fused_mix(**mix_inputs(torch.float32, T=4), delay_division=True)


def heads_of_64(b, T, packed=True, groups=1, taps=4):
    """What the scan convolves itself. Documents start at every offset from a run of its tokens."""
    inputs = mix_inputs(torch.bfloat16, b, T, 8, MambaWidths(24, 64, groups, 128), taps)
    numbers = (torch.rand(b, T, device=DEVICE) < 0.03).cumsum(1) % 3
    return inputs | dict(seq_idx=numbers if packed else None)


@pytest.mark.gpu
@pytest.mark.parametrize("division", ["at once", "delayed", "shared"])
def test_the_scan_with_its_neighbours(division):
    check(heads_of_64(2, 300), division)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("division", "options"),
    [
        ("at once", dict(packed=False, groups=2, taps=3)),
        ("delayed", dict(packed=False)),
        ("delayed", dict()),
    ],
    ids=str,
)
def test_the_scan_agrees_with_its_neighbours_own_kernels(monkeypatch, division, options):
    """Token by token, as a fault at the edge of a segment would be lost in a norm over all."""
    cases = [heads_of_64(*size, **options) for size in [(3, 1), (3, 66), (1, 4099), (11, 1021)]]
    if "taps" in options:
        cases = [inputs | dict(conv_bias=None) for inputs in cases]
    fused = [results(partial(mixed, division), inputs) for inputs in cases]
    for got, inputs in zip(fused, cases, strict=True):
        assert_same_bits(results(partial(mixed, division, recompute=True), inputs), got)

    forget_plans()
    monkeypatch.setattr("mamba2_megatron.kernels.mixer.autograd.can_convolve", lambda *_: False)
    for got, inputs in zip(fused, cases, strict=True):
        for name, want in results(partial(mixed, division), inputs).items():
            dim = -1 if name in ("output 0", "projected") else None
            error = (got[name].float() - want).norm(dim=dim)
            assert (error <= 5e-3 * want.float().norm(dim=dim) + 1e-6).all(), name


@pytest.mark.gpu
def test_the_scan_convolves_nothing_across_a_document_boundary():
    inputs = heads_of_64(2, 300) | dict(seq_idx=documents(127, 2, 171, batch=2))
    before = results(partial(mixed, "delayed"), inputs)
    inputs["projected"][:, 127:129] += 3
    after = results(partial(mixed, "delayed"), inputs)
    for name in "output 0", "projected":
        changed = (before[name] != after[name]).any(2).any(0)
        assert changed.nonzero().flatten().tolist() == [127, 128]


def test_no_bias_and_a_strided_input():
    inputs = mix_inputs(torch.float32, T=40) | dict(conv_bias=None)
    check(inputs | dict(projected=inputs["projected"][:, ::2]))


@pytest.mark.slow
def test_neither_recomputing_nor_a_plan_changes_a_bit():
    inputs = mix_inputs(HALF)
    want = results(mixed, inputs)
    for recompute in True, True, False:
        assert_same_bits(results(partial(mixed, recompute=recompute), inputs), want)
    with torch.inference_mode():
        for _ in range(2):
            assert torch.equal(mixed(**inputs), want["output 0"])


@pytest.mark.slow
def test_torch_compile_sees_one_graph():
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    inputs = mix_inputs(torch.float32, T=20, padding=3)
    whole = torch.compile(mixed, fullgraph=True, backend=compiler)
    assert_same_bits(results(whole, inputs), results(mixed, inputs))


@pytest.mark.parametrize("name", ["projected", "taps", "D", "norm_weight"])
def test_a_wrong_size_is_named(name):
    inputs = mix_inputs(torch.float32, T=4)
    inputs[name] = inputs[name][..., 1:] if name == "projected" else inputs[name][1:]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        fused_mix(**inputs)
