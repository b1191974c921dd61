"""The fused op against the token-by-token oracles in a row."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.kernels.mixer import fused_mix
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


def mix_inputs(dtype, b=1, T=140, padding=0):
    return SETTINGS | dict(
        projected=randn(b, T, WIDTHS.projected_dim + padding, dtype=dtype),
        taps=randn(WIDTHS.conv_dim, 1, 4) / 2,
        conv_bias=randn(WIDTHS.conv_dim),
        dt_bias=randn(WIDTHS.heads) - 3,
        A_log=randn(WIDTHS.heads) / 4,
        D=randn(WIDTHS.heads),
        norm_weight=randn(WIDTHS.inner),
    )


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


def check(inputs):
    got, want = results(fused_mix, inputs), results(mix_oracle, inputs, widen=True)
    if inputs["projected"].dtype == torch.bfloat16:  # the roundings of three ops add up
        errors = {name: (got[name] - t).norm() / t.norm() for name, t in want.items()}
        assert all(error < 3e-2 for error in errors.values()), errors
    else:
        assert_close(got, want, inputs["projected"].dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_rows_with_padded_columns(dtype):
    check(mix_inputs(dtype, b=2, padding=5) | dict(seq_idx=documents(3, 137, batch=2)))


def test_no_bias_and_a_strided_input():
    inputs = mix_inputs(torch.float32, T=40) | dict(conv_bias=None)
    check(inputs | dict(projected=inputs["projected"][:, ::2]))


@pytest.mark.slow
def test_neither_recomputing_nor_a_plan_changes_a_bit():
    inputs = mix_inputs(HALF)
    want = results(fused_mix, inputs)
    for recompute in True, True, False:
        assert_same_bits(results(partial(fused_mix, recompute=recompute), inputs), want)
    with torch.inference_mode():
        for _ in range(2):
            assert torch.equal(fused_mix(**inputs), want["output 0"])


@pytest.mark.slow
def test_torch_compile_sees_one_graph():
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    inputs = mix_inputs(torch.float32, T=20, padding=3)
    whole = torch.compile(fused_mix, fullgraph=True, backend=compiler)
    assert_same_bits(results(whole, inputs), results(fused_mix, inputs))


@pytest.mark.parametrize("name", ["projected", "taps", "D", "norm_weight"])
def test_a_wrong_size_is_named(name):
    inputs = mix_inputs(torch.float32, T=4)
    inputs[name] = inputs[name][..., 1:] if name == "projected" else inputs[name][1:]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        fused_mix(**inputs)
