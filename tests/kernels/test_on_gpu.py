"""What only a real card can show: huge offsets, full grids, repeatability and memory safety."""

import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.norm import gated_norm
from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.kernels.ssd.passes import ssd_forward
from mamba2_megatron.kernels.ssd.steps import planes_size, ssd_steps
from mamba2_megatron.kernels.widths import MambaWidths
from tests.kernels.oracle import (
    assert_close,
    assert_matches,
    assert_same_bits,
    documents,
    results,
    ssd_inputs,
)
from tests.kernels.test_mixer import mix_inputs, mixed

pytestmark = pytest.mark.gpu

bf16_noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def test_offsets_past_two_to_the_31():
    wide = bf16_noise(1, 66_000, 32_768)
    x, z, B, C, dt = wide[..., :514].split([128, 128, 128, 128, 2], -1)
    views = dict(x=x.unflatten(2, (2, 64)), dt=dt, B=B[:, :, None], C=C[:, :, None])
    weights = torch.randn(128, 4, device="cuda")
    for op, inputs in (
        (ssd, ssd_inputs(T=1, H=2) | views),
        (causal_conv, dict(x=x, weight=weights)),
        (gated_norm, dict(x=x, z=z, weight=weights[:, 0])),
    ):
        copies = {name: t.contiguous() for name, t in inputs.items() if torch.is_tensor(t)}
        assert_same_bits(results(op, inputs), results(op, inputs | copies))


@pytest.mark.parametrize(
    "shape",
    [dict(b=8, T=1000, H=40), dict(T=16_001, H=16, G=2), dict(b=3, T=515, H=63, G=3)],
    ids=str,
)
def test_shapes_that_fill_the_card(shape):
    """The token-by-token oracle is too slow here. Other tests tie the chunked form to it."""
    inputs = ssd_inputs(**shape, dtype=torch.bfloat16, states=True)
    inputs["seq_idx"] = documents(300, shape["T"] - 310, 10, batch=shape.get("b", 1))
    assert_matches(ssd, partial(ssd, backend="torch"), inputs, torch.bfloat16)


def test_more_rows_than_a_second_grid_axis_holds():
    inputs = ssd_inputs(b=66_000, T=2, H=1, P=16, N=16, dtype=torch.float16)
    tail = {k: t[-5:] if torch.is_tensor(t) and t.ndim > 1 else t for k, t in inputs.items()}
    want = ssd(**tail, backend="torch")
    assert_close({"y": ssd(**inputs)[-5:]}, {"y": want}, torch.float16)


def test_a_new_thread_that_has_made_no_cuda_call():
    """So is autograd's, if every kernel is compiled and every buffer comes from torch's cache."""
    torch.use_deterministic_algorithms(False)  # filling the buffers would be a CUDA call
    inputs = ssd_inputs(T=128, H=2, dtype=torch.bfloat16)
    x, dt, A, B, C, D, dt_bias, _ = inputs.values()
    planes = torch.empty(planes_size(1, 128, 2, x.dtype), device="cuda")
    ssd_steps(x, dt, dt_bias, A, None, planes, True, False, 0.0, 1.0)
    forward = partial(ssd_forward, x, B, C, D, planes, None, [], None, last=None)
    got, want = torch.zeros_like(x), torch.zeros_like(x)
    forward(y=want)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(forward, y=got).result()
    assert torch.equal(got, want)


def packed_layer(T, H):
    """Every output and gradient of the convolution, the scan and the norm in a row, and fused."""
    torch.manual_seed(0)

    def layer(x, z, taps, scale, seq_idx, **rest):
        x = causal_conv(x.flatten(2), taps, seq_idx=seq_idx).view(x.shape)
        return gated_norm(ssd(x, **rest, seq_idx=seq_idx).flatten(2), z, scale, groups=2)

    inputs = ssd_inputs(T=T, H=H, dtype=torch.bfloat16)
    inputs |= dict(z=bf16_noise(1, T, H * 64), seq_idx=documents(1, 700, T - 702, 1))
    inputs |= dict(taps=bf16_noise(H * 64, 4).float(), scale=bf16_noise(H * 64).float())
    fused = mix_inputs(torch.bfloat16, 1, T, -H % 16, MambaWidths(H, 64, 1, 128))
    fused = results(partial(mixed, "delayed"), fused | dict(seq_idx=inputs["seq_idx"]))
    return results(layer, inputs) | {f"fused {name}": t for name, t in fused.items()}


def digest(T, H):
    content = (t.float().cpu().numpy().tobytes() for t in packed_layer(T, H).values())
    return hashlib.sha256(b"".join(content)).hexdigest()


def in_new_process(code, *prefix, **environment):
    script = f"from tests.kernels.test_on_gpu import *; {code}"
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", script],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_ten_passes_and_two_fresh_processes_give_the_same_bits():
    others = [in_new_process("print(digest(4099, 16))") for _ in range(2)]
    digests = [digest(4099, 16) for _ in range(10)]
    digests += [process.communicate()[0].strip() for process in others]
    assert len(set(digests)) == 1


def keep_the_card_busy():
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    print(x @ x is not None, flush=True)
    while True:
        (x @ x).sum().item()


@pytest.mark.parametrize("division", ["at once", "delayed"])
def test_no_bit_changes_when_another_process_interrupts_the_kernels(division):
    """The GPU then saves and restores their shared memory, barriers included."""
    inputs = mix_inputs(torch.bfloat16, 16, 2048, 8, MambaWidths(24, 64, 1, 128))
    leaves = [t.requires_grad_() for t in inputs.values() if isinstance(t, torch.Tensor)]
    dy = torch.randn(16, 2048, 24 * 64, device="cuda", dtype=torch.bfloat16)

    def passes():
        y = mixed(division, **inputs)
        return y, *torch.autograd.grad(y, leaves, dy)

    expected, changed = passes(), 0
    with in_new_process("keep_the_card_busy()") as other:
        try:
            assert other.stdout.readline()
            for _ in range(300):
                changed += sum((a != b).any() for a, b in zip(passes(), expected, strict=True))
            assert changed == 0
        finally:
            other.kill()


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_access_out_of_bounds():
    # With no caching, each tensor is its own allocation, whose edges the sanitizer knows.
    process = in_new_process(
        "[packed_layer(4099, H) for H in (8, 160)]; torch.cuda.synchronize(); print('finished')",
        "compute-sanitizer",
        # Triton 3.8 loads a kernel with a call that the driver may refuse, and then makes another.
        *("--report-api-errors", "no"),
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )
    report = process.communicate()[0]
    assert "finished" in report
    assert "ERROR SUMMARY: 0 errors" in report, report[:3000]
