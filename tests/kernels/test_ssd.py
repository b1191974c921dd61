import random
import statistics
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mamba2_megatron import ssd
from mamba2_megatron.kernels.ssd import reference
from tests.kernels import oracle
from tests.kernels.oracle import (
    BACKENDS,
    DEVICE,
    DTYPES,
    HALF,
    HEADS,
    assert_close,
    assert_matches,
    assert_same_bits,
    documents,
    randn,
    results,
    ssd_inputs,
)
from tests.marks import exhaustive

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)
small_inputs = partial(ssd_inputs, H=2, P=16, N=16)
# bf16 takes other kernels on Hopper than the other dtypes do.
in_fp32_and_bf16 = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
TOKENWISE = ("x", "dt", "B", "C")


def check(inputs, backend="triton"):
    assert_matches(partial(ssd, backend=backend), oracle.ssd, inputs, inputs["x"].dtype)


def between(inputs, start, end):
    return inputs | {name: inputs[name][:, start:end] for name in TOKENWISE}


@pytest.mark.parametrize("form", [reference.recurrent, reference.quadratic, reference.chunked])
def test_the_three_forms_are_one_function(form):
    inputs = small_inputs(b=2, T=150, H=4, G=2, states=True)
    x, dt, A, B, C, state = (
        inputs[name].double() for name in ("x", "dt", "A", "B", "C", "initial_states")
    )
    dt = dt.abs() / 20
    want = oracle.ssd(x, dt, A, B, C, initial_states=state, return_final_states=True)
    torch.testing.assert_close(form(x * dt[..., None], dt * A, B, C, state), want)


@on_each_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_the_released_head_shape(backend, dtype):
    check(ssd_inputs(dtype=dtype), backend)


@on_each_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_every_argument_at_once(backend, dtype):
    H = HEADS // 2 * 4
    inputs = small_inputs(b=2, T=200, H=H, G=2, dtype=dtype, states=True)
    inputs |= dict(z=randn(2, 200, H, 16, dtype=dtype), D=randn(H, 16), dt_limit=(0.002, 0.05))
    check(inputs | dict(seq_idx=documents(70, 130, batch=2)), backend)


@on_each_backend
def test_the_rate_as_a_logarithm(backend):
    inputs = small_inputs(T=140)
    assert_matches(
        partial(ssd, A_is_log=True, backend=backend),
        lambda A, **rest: oracle.ssd(A=-A.exp(), **rest),
        inputs | dict(A=(-inputs["A"]).log()),
    )


@on_each_backend
def test_no_optional_argument(backend):
    inputs = small_inputs(T=140)
    inputs["dt"] = inputs["dt"] / 10  # the default limit zeroes the negative half
    check({name: inputs[name] for name in ("x", "dt", "A", "B", "C")}, backend)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*exhaustive(torch.float32), HALF])
@pytest.mark.parametrize("P", [16, 64, 128, *exhaustive(32)])
@pytest.mark.parametrize("N", [16, 128, 256, *exhaustive(32, 64)])
def test_every_tile_configuration(dtype, P, N):
    size = {} if DEVICE == "cuda" else dict(T=150)  # the interpreter pays for each tile
    check(ssd_inputs(P=P, N=N, dtype=dtype, states=True, **size))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("P", "N"), [(80, 192), (20, 43)])
def test_sizes_that_fill_no_tile(dtype, P, N):
    H = HEADS if DEVICE == "cuda" else 2
    check(ssd_inputs(T=150, H=H, P=P, N=N, dtype=dtype, states=True) | dict(D=randn(H, P)))


@pytest.mark.gpu
@pytest.mark.parametrize(("P", "N"), [(72, 128), (80, 128), (96, 64), (112, 128)])
def test_heads_that_are_taken_in_pieces(P, N):
    inputs = ssd_inputs(b=2, T=1100, P=P, N=N, G=2, dtype=HALF, states=True)
    check(inputs | dict(seq_idx=documents(70, 1000, 30, batch=2)))


@pytest.mark.gpu
def test_the_gradient_of_A_keeps_its_bound_on_100_seeds():
    """With the paper's ranges, a few slow heads make up its norm, and theirs can cancel."""
    errors = []
    for seed in range(100):
        torch.manual_seed(seed)
        inputs = ssd_inputs(T=512, H=24, dtype=HALF)
        inputs["A"] = -1 - 15 * torch.rand(24, device=DEVICE)
        inputs["dt_bias"] = -2.3 - 4.6 * torch.rand(24, device=DEVICE)
        got = results(ssd, inputs)["A"]
        want = results(partial(ssd, backend="torch"), inputs, widen=True)["A"]
        errors.append(((got - want).norm() / want.norm()).item())
    print(f"median {statistics.median(errors):.2g}, largest {max(errors):.2g}")
    assert max(errors) < 1e-2
    assert statistics.median(errors) < 1.2e-3


@on_each_backend
@pytest.mark.parametrize("T", [1, 197, pytest.param(257, marks=pytest.mark.slow)])
@pytest.mark.parametrize("raw", [(-30,), (0,), (30,), (-30, 0, 30)], ids=str)
def test_extreme_steps(backend, T, raw):
    inputs = small_inputs(T=T, H=1)
    dt = torch.tensor(raw, dtype=torch.float32)[torch.randint(len(raw), (1, T, 1))]
    inputs |= dict(dt=dt.to(DEVICE), A=torch.tensor([-16.0], device=DEVICE), D=None, dt_bias=None)
    check(inputs, backend)


@on_each_backend
@pytest.mark.parametrize("chunks", [5, pytest.param(25, marks=pytest.mark.slow)])
def test_slow_decay_carries_over_chunks_and_segments(backend, chunks):
    inputs = small_inputs(T=128 * chunks - 3, H=1, states=True)
    inputs |= dict(A=torch.tensor([-0.01], device=DEVICE), dt=torch.full_like(inputs["dt"], 0.1))
    check(inputs | dict(dt_bias=None, dt_softplus=False), backend)


@pytest.mark.gpu
def test_extreme_steps_in_bf16():
    inputs = small_inputs(T=700, H=HEADS, dtype=HALF)
    inputs["dt"] = 30 * torch.randint_like(inputs["dt"], -1, 2)
    check(inputs | dict(A=torch.full_like(inputs["A"], -1.0), dt_bias=None))


@on_each_backend
def test_a_growing_state_is_not_clipped(backend):
    inputs = small_inputs(T=150)
    check(inputs | dict(A=torch.tensor([0.5, 0.1], device=DEVICE)), backend)


@on_each_backend
def test_packed_documents_equal_separate_runs(backend):
    lengths = [1, 63, 64, 65, 127, 128, 107]
    inputs = small_inputs(T=sum(lengths))

    def separately(**inputs):
        ends = torch.tensor(lengths).cumsum(0).tolist()
        bounds = zip([0, *ends], ends, strict=False)
        return torch.cat([oracle.ssd(**between(inputs, *pair)) for pair in bounds], 1)

    assert_matches(partial(ssd, backend=backend, seq_idx=documents(*lengths)), separately, inputs)


@on_each_backend
def test_not_one_bit_crosses_a_document_boundary(backend):
    inputs = small_inputs(T=200, dtype=HALF) | dict(seq_idx=documents(13, 187), backend=backend)
    before = ssd(**inputs)
    for name in TOKENWISE:
        inputs[name][:, :13] += 3
    after = ssd(**inputs)
    assert torch.equal(before[:, 13:], after[:, 13:])
    assert not torch.equal(before[:, :13], after[:, :13])


@on_each_backend
@pytest.mark.parametrize("H", [3, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("packed", [False, True])
def test_views_of_one_projection_with_odd_strides(backend, H, packed):
    def on_views(function, projection, **rest):
        dt, x, B, C = projection.split([H, H * 16, 16, 16], -1)
        return function(x.unflatten(2, (H, 16)), dt, B=B[:, :, None], C=C[:, :, None], **rest)

    inputs = {k: v for k, v in small_inputs(H=H).items() if k not in TOKENWISE}
    inputs["projection"] = randn(1, 140, H * 17 + 32, dtype=torch.float16)
    inputs["seq_idx"] = documents(50, 90) if packed else None
    ours = partial(on_views, partial(ssd, backend=backend))
    assert_matches(ours, partial(on_views, oracle.ssd), inputs, torch.float16)


@on_each_backend
@pytest.mark.parametrize("final_state_alone", [False, True])
def test_two_pieces_equal_one_pass(backend, final_state_alone):
    def in_pieces(**inputs):
        first, state = ssd(**between(inputs, 0, 77), backend=backend)
        second, state = ssd(
            **between(inputs, 77, 200) | dict(initial_states=state), backend=backend
        )
        return state if final_state_alone else (torch.cat([first, second], 1), state)

    def whole(**inputs):
        y, state = oracle.ssd(**inputs)
        return state if final_state_alone else (y, state)

    assert_matches(in_pieces, whole, small_inputs(T=200, states=True))


@on_each_backend
@pytest.mark.parametrize("T", [100, pytest.param(3100, marks=pytest.mark.slow)])
@in_fp32_and_bf16
def test_a_relay_joins_segments(backend, T, dtype):
    """Play the neighbours of the middle segment of three, from the oracle's states."""
    inputs = small_inputs(T=T, H=1 if dtype == torch.float32 else HEADS, dtype=dtype, states=True)
    want = results(oracle.ssd, inputs, widen=True)
    entering = inputs.pop("initial_states")
    d_leaving = results(lambda a, b: (a * 1, b * 1), dict(a=inputs["x"], b=entering))["b"]
    sent = {}

    def relay(decay, local, *, reverse):
        received = d_leaving if reverse else entering
        sent["initial_states" if reverse else "output 1"] = (
            decay[..., None, None] * received + local
        )
        return received

    inputs["return_final_states"] = False
    got = results(partial(ssd, backend=backend, relay=relay, recompute=T == 100), inputs)
    assert_close(got | sent, want, dtype)


@pytest.mark.slow
@on_each_backend
@pytest.mark.parametrize("seed", [*range(4), *exhaustive(*range(4, 8))])
def test_random_shapes_and_documents(backend, seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    b, T, G = draw.randint(1, 2), draw.randint(1, 400), draw.randint(1, 3)
    inputs = small_inputs(b=b, T=T, H=G * draw.randint(1, 4), G=G, states=True)
    # Numbers may repeat and need not start at zero.
    numbers = (torch.rand(b, T) < draw.choice([0.003, 0.03, 0.5])).cumsum(1) % 3
    check(inputs | dict(seq_idx=numbers.to(DEVICE)), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_documents_in_bf16(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    b, T, G = draw.randint(1, 3), draw.choice([2, 63, 65, 129, 700, 2500]), draw.randint(1, 3)
    inputs = ssd_inputs(b=b, T=T, H=G * draw.randint(16, 30), G=G, dtype=HALF, states=seed % 2)
    numbers = (torch.rand(b, T) < draw.choice([0.0005, 0.03, 0.5])).cumsum(1) % 3
    inputs["seq_idx"] = numbers.to(DEVICE)
    assert_matches(ssd, partial(ssd, backend="torch"), inputs, HALF)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["outputs", "score_grads"])
def test_one_program_walks_many_heads(monkeypatch, stage):
    """Test shapes are too small to get more than one head a program unaided."""
    monkeypatch.setattr(f"mamba2_megatron.kernels.ssd.{stage}.split_heads", lambda *_: 2)
    check(ssd_inputs(T=200, H=14, G=2, dtype=torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize("states", [*exhaustive(False), True])
def test_summaries_skip_only_what_is_forgotten(monkeypatch, states):
    """In segments of four chunks, the heads forget never, after two chunks, and within one."""
    monkeypatch.setattr("mamba2_megatron.kernels.ssd.segments.SHORTEST_SEGMENT", 4)
    inputs = small_inputs(T=1500, H=3, states=states)
    inputs |= dict(dt=torch.full_like(inputs["dt"], 0.1), dt_bias=None, dt_softplus=False)
    inputs["A"] = torch.tensor([-0.01, -5, -16], device=DEVICE)
    check(inputs)
    check(inputs | dict(seq_idx=documents(300, 600, 600)))


@pytest.mark.parametrize("states", [False, True])
@in_fp32_and_bf16
def test_recomputing_the_states_changes_no_bit(states, dtype):
    T = 140 if dtype == torch.float32 else 3000
    inputs = small_inputs(T=T, H=1, dtype=dtype, states=states) | dict(seq_idx=documents(9, T - 9))
    kept, found_again = (partial(ssd, backend="triton", recompute=r) for r in (False, True))
    assert_same_bits(results(found_again, inputs), results(kept, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("P", "N"), [(64, 128), (24, 40)])
def test_the_loads_for_cards_before_hopper(monkeypatch, P, N):
    monkeypatch.setattr("mamba2_megatron.kernels.ssd.tiles.capability", lambda _: 80)
    check(ssd_inputs(b=2, T=150, P=P, N=N, dtype=HALF, states=True))


@on_each_backend
@pytest.mark.parametrize("name", TOKENWISE)
@in_fp32_and_bf16
def test_a_nan_is_not_hidden(backend, name, dtype):
    inputs = small_inputs(T=20, dtype=dtype)
    inputs[name][0, 5] = torch.nan
    assert ssd(**inputs, backend=backend)[0, 5].isnan().all()


@on_each_backend
def test_the_gradient_of_a_plain_sum(backend):
    """Its cotangent has zero strides."""
    assert_matches(
        lambda **inputs: ssd(**inputs, backend=backend).sum(),
        lambda **inputs: oracle.ssd(**inputs).sum(),
        small_inputs(T=40),
    )


def test_the_torch_backend_needs_memory_linear_in_length():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if torch.is_tensor(out) else 0)
            return out

    sizes = []
    for T in 1024, 4096:
        with Largest() as largest:
            results(partial(ssd, backend="torch"), small_inputs(T=T))
        sizes.append(largest.size)
    assert sizes[1] == 4 * sizes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(A=torch.zeros(3)), r"A must have shape \(2,\)"),
        (dict(B=torch.zeros(1, 8, 3, 16)), "3 groups of B and C must divide the 2 heads"),
        (dict(x=torch.zeros(1, 0, 2, 16)), "x must be a non-empty"),
        (dict(seq_idx=torch.zeros(8)), r"seq_idx must have shape \(1, 8\)"),
        (dict(backend="cuda"), "backend must be"),
        (dict(x=torch.zeros(1, 8, 2, 16, device=DEVICE).double(), backend="triton"), "float64"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ssd(**small_inputs(T=8) | change)


def test_triton_on_the_cpu_is_refused_not_replaced(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    inputs = {k: v.cpu() if torch.is_tensor(v) else v for k, v in small_inputs(T=8).items()}
    with pytest.raises(ValueError, match="needs tensors on a GPU"):
        ssd(**inputs, backend="triton")


@pytest.mark.slow
def test_without_triton_the_cpu_runs_and_says_how():
    script = """
import logging, sys
sys.modules["triton"] = None
import torch
from mamba2_megatron import ssd
logging.basicConfig(level="INFO")
ones = torch.ones(1, 2, 1, 1)
print(ssd(ones, ones[..., 0], torch.zeros(1), ones, ones).flatten().tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[1.0, 2.0]", done.stderr
    assert "kernels run on the torch backend" in done.stderr
