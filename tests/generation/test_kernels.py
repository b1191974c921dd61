import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.kernels.decode import mamba_step, normed_projection
from mamba2_megatron.kernels.decode.state import WINDOW, MambaState, MambaWeights
from mamba2_megatron.model.decoding import Decoding, KVCache
from tests.marks import exhaustive

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 8e-3) if GPU else ("cpu", torch.float32, 1e-5)
on_gpu = pytest.mark.gpu
in_interpreter = pytest.mark.skipif(GPU, reason="small shapes are for the interpreter")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def recurrence(projected, weights, history, state):
    """The layer's definition, a token at a time in fp64."""
    taps, bias, dt_bias, A_log, skip = (t.double() for t in weights)
    (b, H, P, N), state, inputs = state.shape, state.double(), history.double()
    for row in projected.double():
        z, xBC, dt = row.split([H * P, len(taps), H], dim=-1)
        inputs = torch.cat([inputs, xBC[:, None]], dim=1)[:, -taps.shape[1] :]
        xBC, dt = F.silu((inputs * taps.T).sum(1) + bias), F.softplus(dt + dt_bias)
        x = xBC[:, : H * P].view(b, H, P)
        B, C = xBC[:, H * P :].view(b, 2, -1, N).unbind(1)
        B, C = (t.repeat_interleave(H // t.shape[1], dim=1)[:, :, None] for t in (B, C))
        state = (-A_log.exp() * dt).exp()[..., None, None] * state + (dt[..., None] * x)[
            ..., None
        ] * B
        yield ((state * C).sum(-1) + skip[:, None] * x).flatten(1) * F.silu(z)


@pytest.mark.parametrize(
    ("backend", "b", "H", "P", "G", "N", "W"),
    [
        ("torch", 2, 4, 8, 2, 8, 4),
        ("torch", 1, 3, 20, 1, 12, 2),
        pytest.param("triton", 1, 2, 20, 1, 12, 3, marks=in_interpreter),
        pytest.param("triton", 2, 4, 32, 2, 16, 4, marks=[in_interpreter, pytest.mark.slow]),
        pytest.param("triton", 1, 24, 64, 1, 128, 4, marks=on_gpu),
        pytest.param("triton", 64, 24, 64, 1, 128, 4, marks=on_gpu),
    ],
)
@pytest.mark.parametrize("window", [WINDOW, 1])
@pytest.mark.slow
def test_steps_follow_the_recurrence(monkeypatch, backend, b, H, P, G, N, W, window):
    if b == 2:  # as if the batch filled the card, so that one program takes a whole head
        monkeypatch.setattr("mamba2_megatron.kernels.decode.stages.FULL_GRID", 1)
    torch.manual_seed(0)
    D, steps = H * P + 2 * G * N, max(2 * window + 2, 8)
    # From a decay of 0.999 a token, which shows a wrong carry, to one that forgets at once.
    A_log = torch.linspace(-4.6, 2.8, H, device=DEVICE)
    weights = MambaWeights(randn(D, W) / 2, randn(D), randn(H) - 2, A_log, randn(H))
    projected = randn(steps, b, H * P + D + H, dtype=DTYPE)
    projected[3:6, 0, -1] = torch.tensor([-30, 0, 30])
    unwritten = torch.full((b, window, D), torch.nan, device=DEVICE, dtype=DTYPE)
    dt = torch.full((b, H, window), torch.nan, device=DEVICE)
    carried = MambaState(randn(b, H, P, N), randn(b, W, D, dtype=DTYPE), unwritten, dt)
    expected = list(recurrence(projected, weights, carried.inputs[:, :-1], carried.state))
    for step in range(steps):
        count = torch.tensor(step, device=DEVICE) if step else None
        found = mamba_step(projected[step], weights, carried, count, backend=backend)
        assert error(found, expected[step]) < TOLERANCE, step


@pytest.mark.parametrize(
    ("backend", "b", "K", "M", "groups"),
    [
        ("torch", 3, 48, 20, 2),
        pytest.param("triton", 1, 1030, 2, 1, marks=in_interpreter),
        pytest.param("triton", 1, 36, 19, 1, marks=in_interpreter),
        pytest.param("triton", 3, 48, 20, 2, marks=in_interpreter),
        pytest.param("triton", 1, 768, 3352, 1, marks=on_gpu),
        pytest.param("triton", 1, 5120, 2560, 1, marks=on_gpu),
    ],
)
@pytest.mark.parametrize("updated", [False, True])
def test_normed_projection(monkeypatch, backend, b, K, M, groups, updated):
    if not GPU:  # several rows in a program, and too few in the last
        monkeypatch.setattr("mamba2_megatron.kernels.decode.stages.FULL_GRID", 2)
    torch.manual_seed(0)
    x, weight, matrix = (
        randn(b, K) * torch.arange(K, device=DEVICE) / K,
        randn(K),
        randn(M, K, dtype=DTYPE),
    )
    update = randn(b, K, dtype=DTYPE) if updated else None
    y, total = normed_projection(
        x, update, weight, matrix, groups=groups, eps=0.01, backend=backend
    )
    expected = x.double() + (update if updated else 0)
    normalised = F.rms_norm(expected.view(b, groups, -1), [K // groups], eps=0.01).view(b, K)
    assert error(total, expected) < 1e-6
    assert error(y, normalised * weight @ matrix.double().T) < TOLERANCE


@pytest.mark.parametrize(
    ("backend", "heads", "key_heads", "P", "pieces", "full_grid"),
    [
        ("torch", 4, 2, 8, [9, 70, 1], None),
        pytest.param("triton", 3, 1, 24, [9, 70, 1], 1, marks=[in_interpreter, pytest.mark.slow]),
        pytest.param("triton", 4, 2, 8, [70, 1], 32, marks=[in_interpreter, pytest.mark.slow]),
        pytest.param("triton", 32, 8, 128, [9, 700, 1, 1], None, marks=on_gpu),
        pytest.param("triton", 5, 5, 80, [1500, 1], None, marks=on_gpu),
        pytest.param("triton", 6, 1, 256, [100, 1], None, marks=on_gpu),
    ],
)
def test_attention_over_the_cache_is_that_of_each_text_alone(
    monkeypatch, backend, heads, key_heads, P, pieces, full_grid
):
    if full_grid:  # which decides among how many programs the keys are split
        monkeypatch.setattr("mamba2_megatron.kernels.decode.attention.FULL_GRID", full_grid)
    torch.manual_seed(0)
    T, padding = sum(pieces), torch.tensor([0, 67], device=DEVICE)
    qkv = randn(2, T, heads + 2 * key_heads, P, dtype=DTYPE)
    q, k, v = qkv.split([heads, key_heads, key_heads], dim=2)
    cache = KVCache(2, key_heads, T + 50, P, q)
    if backend == "triton":  # it must not read what has not been written
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    found = []
    for positions in torch.arange(T, device=DEVICE).split(pieces):
        own = slice(int(positions[0]), int(positions[-1]) + 1)
        decoding = Decoding([], positions, own.stop, padding)
        found.append(cache.attend_causally(q[:, own], k[:, own], v[:, own], decoding, 0.2, backend))
    found = torch.cat(found, dim=1)
    assert found.isfinite().all()
    for row, pad in enumerate(padding.tolist()):
        text = (t[row, pad:].double().transpose(0, 1) for t in (q, k, v))
        expected = F.scaled_dot_product_attention(*text, is_causal=True, scale=0.2, enable_gqa=True)
        assert error(found[row, pad:], expected.transpose(0, 1)) < TOLERANCE
        assert error(found[row, -1], expected[:, -1]) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, *exhaustive(80, 100)])
def test_kernels_compile_and_overlap_only_from_hopper(capability):
    command = [sys.executable, "-m", "tests.generation.cross_compile", str(capability)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    compiled = json.loads(
        subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    )
    ours = {(name, waits) for name, waits in compiled if name in ("_mamba", "_projection")}
    assert ours == {("_mamba", capability >= 90), ("_projection", capability >= 90)}
