"""Token-by-token fp64 oracles that share no code with the package, and the comparison itself."""

import math

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = ["torch", "triton"]
# Triton's interpreter has no bf16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
PER_HEAD_SUMS = {"A", "D", "dt_bias"}
# One head's sum can cancel by chance, leaving only its rounding, so bf16 gets many heads.
HEADS = 16 if DEVICE == "cuda" else 3


def ssd(
    x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, dt_limit=(0.0, math.inf),
    initial_states=None, seq_idx=None, return_final_states=False,
):  # fmt: skip
    b, _, H, P = x.shape
    group = torch.arange(H, device=x.device) // (H // B.shape[2])
    if dt_bias is not None:
        dt = dt + dt_bias
    if dt_softplus:
        dt = torch.logaddexp(dt, torch.zeros_like(dt))
    dt = dt.clamp(*dt_limit)
    decays = (dt * A).exp()
    if seq_idx is not None:
        before = torch.cat([torch.zeros_like(seq_idx[:, :1]), seq_idx[:, :-1]], 1)
        decays = decays * (seq_idx == before)[..., None]
    state = x.new_zeros(b, H, P, B.shape[3]) if initial_states is None else initial_states
    outputs = []
    by_token = (t.unbind(1) for t in (decays, dt[..., None] * x, B[:, :, group], C[:, :, group]))
    for decay, value, key, query in zip(*by_token, strict=True):
        state = decay[..., None, None] * state + value[..., None] * key[:, :, None]
        outputs.append((state * query[:, :, None]).sum(-1))
    y = torch.stack(outputs, 1)
    if D is not None:
        y = y + x * (D if D.ndim == 2 else D[:, None])
    if z is not None:
        y = y * z * z.sigmoid()
    return (y, state) if return_final_states else y


def causal_conv(x, weight, bias=None, history=None, seq_idx=None, silu=True):
    """torch's own convolution, run on each document alone."""
    (b, T, D), W = x.shape, weight.shape[1]
    rows = []
    for i in range(b):
        numbers = x.new_zeros(T) if seq_idx is None else seq_idx[i]
        numbers, lengths = numbers.unique_consecutive(return_counts=True)
        pieces = []
        for k, piece in enumerate(x[i].split(lengths.tolist())):
            continued = history is not None and k == 0 and numbers[0] == 0
            padded = torch.cat([history[i] if continued else x.new_zeros(W - 1, D), piece])
            pieces.append(F.conv1d(padded.T, weight[:, None], bias, groups=D).T)
        rows.append(torch.cat(pieces))
    return F.silu(torch.stack(rows)) if silu else torch.stack(rows)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def documents(*lengths, batch=1):
    numbers = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return numbers.repeat(batch, 1).to(DEVICE, torch.int32)


def ssd_inputs(b=1, T=300, H=HEADS, P=64, N=128, G=1, dtype=torch.float32, states=False):
    """The paper's ranges, with every other head slow enough to remember many chunks."""
    A, dt_bias = -1 - 15 * torch.rand(H), -2.3 - 4.6 * torch.rand(H)
    A[::2], dt_bias[::2] = -0.05, -3
    inputs = dict(
        x=randn(b, T, H, P, dtype=dtype),
        dt=randn(b, T, H, dtype=dtype),
        A=A.to(DEVICE),
        B=randn(b, T, G, N, dtype=dtype),
        C=randn(b, T, G, N, dtype=dtype),
        D=randn(H),
        dt_bias=dt_bias.to(DEVICE),
        dt_softplus=True,
    )
    if states:
        inputs |= dict(initial_states=randn(b, H, P, N), return_final_states=True)
    return inputs


def results(function, inputs, widen=False):
    """Every output, and the gradient of every floating input under fixed random cotangents."""
    leaves = {
        name: (t.double() if widen else t).detach().requires_grad_()
        for name, t in inputs.items()
        if torch.is_tensor(t) and t.is_floating_point()
    }
    outputs = function(**inputs | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator(DEVICE).manual_seed(1)
    # Sixteenths are exact in every dtype, so both sides see the same cotangents.
    cotangents = [
        (torch.randn(t.shape, generator=generator, device=DEVICE) * 16).round().to(t) / 16
        for t in outputs
    ]
    grads = torch.autograd.grad(outputs, list(leaves.values()), cotangents, materialize_grads=True)
    return {f"output {i}": t.detach() for i, t in enumerate(outputs)} | dict(
        zip(leaves, grads, strict=True)
    )


def assert_close(got, want, dtype):
    assert got.keys() == want.keys()
    errors = {}
    for name in want:
        assert got[name].shape == want[name].shape, name
        limit = 1e-4 if dtype == torch.float32 else 1e-2 if name in PER_HEAD_SUMS else 5e-3
        # The floor only excuses what fp32 cannot hold at all.
        error = (got[name].double() - want[name]).norm() / want[name].double().norm().clamp(1e-30)
        if not error <= limit:
            errors[name] = error.item()
    assert not errors, errors


def assert_matches(function, oracle, inputs, dtype=torch.float32):
    assert_close(results(function, inputs), results(oracle, inputs, widen=True), dtype)


def assert_same_bits(got, want):
    assert [name for name in want if not torch.equal(got[name], want[name])] == []
