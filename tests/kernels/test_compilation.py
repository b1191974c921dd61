"""The kernels compile for each supported card, with none here."""

import json
import os
import subprocess
import sys

import pytest
import torch

from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.norm import add_norm, gated_norm
from mamba2_megatron.kernels.ssd import ssd
from tests.kernels.oracle import DEVICE, assert_close, documents, randn, results, ssd_inputs
from tests.marks import exhaustive

pytestmark = pytest.mark.slow

# The most that one block may ask for, from NVIDIA's tuning guides.
SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}


def compiled(capability, cases):
    command = [sys.executable, "-m", "tests.kernels.cross_compile", str(capability)]
    done = subprocess.run(
        [*command, *map(json.dumps, cases)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_fits_shared_memory(capability):
    cases = [
        dict(op="ssd", dtype="bfloat16"),
        dict(op="ssd", dtype="bfloat16", P=128, N=256, packed=True),
        dict(op="ssd", dtype="float32", P=128, N=256, packed=True),
        dict(op="conv", dtype="bfloat16"),
        dict(op="elementwise", dtype="bfloat16"),
        dict(op="conv", dtype="float32", packed=True),
        dict(op="norm", dtype="bfloat16", D=8192),
        dict(op="norm", dtype="float32", D=4096),
    ]
    if capability == 90:  # the widest heads that the scan takes, whole and in pieces
        cases += [dict(op="ssd", dtype="bfloat16", P=P) for P in (96, 128)]
        cases.append(dict(op="ssd", dtype="bfloat16", P=16, N=16))
        cases.append(dict(op="mix", dtype="bfloat16", packed=True))
        cases.append(dict(op="ssd", dtype="float16", P=128, N=256))  # which the scan leaves out
    if capability != 86:
        cases += [dict(op="moe", dtype=dtype) for dtype in ("bfloat16", "float32")]
    if capability >= 89:
        cases.append(dict(op="fp8", dtype="bfloat16"))
    for case, kernels in zip(cases, compiled(capability, cases), strict=True):
        assert kernels, case
        assert [k for k in kernels if k[1] > SHARED_KIB[capability] * 1024] == [], case


@pytest.mark.parametrize("capability", [90, *exhaustive(80)])
def test_a_new_length_or_batch_compiles_nothing(capability):
    sizes = [(2, 256), (1, 1), (1, 17), (3, 128), (16, 2048), (1, 4099)]
    for op in "ssd", "conv", "norm", "elementwise", "mix":
        cases = [dict(op=op, dtype="bfloat16", packed=True, b=b, T=T) for b, T in sizes]
        if op == "mix":  # its views of a single token have no row stride to keep
            cases[1]["b"] = 2
        first, *later = compiled(capability, cases)
        assert first
        assert not any(later), (op, later)


@pytest.mark.parametrize("backend", ["triton", *exhaustive("torch")])
def test_torch_compile_sees_one_graph(backend):
    def layer(x, z, residual, taps, scale, seq_idx, **rest):
        x = causal_conv(x.flatten(2), taps, seq_idx=seq_idx, backend=backend).view(x.shape)
        y = ssd(x, **rest, seq_idx=seq_idx, backend=backend).flatten(2)
        y = gated_norm(y, z, scale, backend=backend)
        return add_norm(residual, y, scale, dtype=y.dtype, backend=backend)

    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" and backend == "triton" else "aot_eager"
    whole = torch.compile(layer, fullgraph=True, backend=compiler)
    for T in 128, 192:
        inputs = ssd_inputs(T=T, H=2, P=16, N=16) | dict(seq_idx=documents(50, T - 50))
        inputs |= dict(z=randn(1, T, 32), residual=randn(1, T, 32))
        inputs |= dict(taps=randn(32, 4), scale=randn(32))
        assert_close(results(whole, inputs), results(layer, inputs), torch.float32)
