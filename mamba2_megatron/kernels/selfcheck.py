"""Check the kernels against their references before a run: some Triton versions miscompile."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.activation import column_tiles
from mamba2_megatron.kernels.backend import Backend, logger
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.fp8 import E4M3, E5M2, Caster
from mamba2_megatron.kernels.fp8.products import add_token_product
from mamba2_megatron.kernels.launch import MULTIPROCESSORS, ceil_div
from mamba2_megatron.kernels.mixer import fused_mix, gains_by_delay, scan_convolves
from mamba2_megatron.kernels.moe import routed_experts, top_k
from mamba2_megatron.kernels.moe.passes import ExpertWeights
from mamba2_megatron.kernels.norm import add_norm, gate_and_sum_squares, gated_norm
from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.kernels.widths import MambaWidths
from mamba2_megatron.versions import TESTED_TORCH, TESTED_TRITON

LENGTH = 300  # two whole chunks and part of a third


def check_kernels(
    widths: MambaWidths,
    *,
    d_model: int,
    conv_width: int,
    row_alignment: int,
    dtype: torch.dtype,
    device: torch.device | str,
    packed: bool,
) -> None:
    """Compare every output and gradient at one rank's sizes. Uses no global random numbers."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def tokens(*shape: int) -> Tensor:
        return random(1, LENGTH, *shape).to(dtype)

    heads, head_dim, groups, d_state = widths
    inner, channels = widths.inner, widths.conv_dim
    seq_idx = (torch.arange(LENGTH, device=device) // 170).int()[None] if packed else None
    scan = {
        "x": tokens(heads, head_dim),
        "dt": tokens(heads),
        "A": torch.linspace(-2.3, 2.3, heads, device=device),  # slow heads show a wrong carry
        "B": tokens(groups, d_state),
        "C": tokens(groups, d_state),
        "D": random(heads),
        "dt_bias": random(heads) / 2 - 4,
    }
    conv = {"x": tokens(channels), "weight": random(channels, conv_width), "bias": random(channels)}
    gate = {"x": tokens(inner), "z": tokens(inner), "weight": random(inner)}
    add = {
        "residual": tokens(d_model).float(),
        "update": tokens(d_model),
        "weight": random(d_model),
    }

    padded_width = ceil_div(widths.projected_dim, row_alignment) * row_alignment

    def in_projection(op: Callable[..., Any], name: str, **inputs: Any) -> Any:
        """A row stride is compiled in, so this input gets the one that it will have in training."""
        t = inputs[name]
        (inputs[name],) = split_columns(F.pad(t, (0, padded_width - t.shape[2])), [t.shape[2:]])
        return op(**inputs)

    # Only on a full card does a program of SSD's later stages walk many heads.
    copies = [1, max(1, 8 * MULTIPROCESSORS // heads)] if scan["x"].is_cuda else [1]
    checks: tuple[tuple[str, Callable[..., Any], dict[str, Tensor]], ...] = (
        *(("ssd", partial(_ssd_of_copies, n, seq_idx=seq_idx), scan) for n in copies),
        ("convolution", partial(in_projection, causal_conv, "x", seq_idx=seq_idx), conv),
        ("gated norm", partial(in_projection, gated_norm, "z", groups=groups), gate),
        ("gate", partial(in_projection, gate_and_sum_squares, "z"), gate),
        ("residual norm", partial(add_norm, dtype=dtype), add),
    )
    for kernel, op, inputs in checks:
        _compare(kernel, op, inputs, dtype)

    layer = {
        "projected": tokens(padded_width),
        "taps": conv["weight"][:, None] / 2,
        "conv_bias": conv["bias"],
        "dt_bias": scan["dt_bias"],
        "A_log": scan["A"],
        "D": scan["D"],
        "norm_weight": gate["weight"],
    }
    if scan["x"].is_cuda and scan_convolves(scan["x"], widths):  # or it has no kernel of its own
        want = _results(partial(_in_a_row, widths, seq_idx), layer)
        for delay in {False, gains_by_delay(scan["x"], widths)}:
            _judge(
                "fused mixer", _results(partial(_fused, widths, seq_idx, delay), layer), want, dtype
            )


def _fused(widths: MambaWidths, seq_idx: Tensor | None, delay: bool, **layer: Any) -> Tensor:
    settings: dict[str, Any] = {"norm_eps": 1e-5, "dt_limit": (0, torch.inf), "seq_idx": seq_idx}
    y, scale = fused_mix(**layer, **settings, widths=widths, delay_division=delay)
    return y if scale is None else y * scale[..., None]


def _in_a_row(widths: MambaWidths, seq_idx: Tensor | None, **layer: Tensor) -> Tensor:
    """The ops that were just checked. They round where the fused one does."""
    H, P, G, N = widths
    z, xBC, dt = split_columns(layer["projected"], [(widths.inner,), (widths.conv_dim,), (H,)])
    xBC = causal_conv(xBC, layer["taps"][:, 0], layer["conv_bias"], seq_idx=seq_idx)
    x, B, C = split_columns(xBC, [(H, P), (G, N), (G, N)])
    y = ssd(
        x, dt, layer["A_log"], B, C, D=layer["D"], dt_bias=layer["dt_bias"], dt_softplus=True,
        A_is_log=True, seq_idx=seq_idx,
    )  # fmt: skip
    return gated_norm(y.flatten(2), z, layer["norm_weight"], groups=G)


def check_experts(
    d: int, width: int, gated: bool, k: int, dtype: torch.dtype, device: torch.device | str
) -> None:
    """At one rank's widths, with a few experts. The first gets no token."""
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    count = k + 2
    keys = random(LENGTH, count)
    keys[:, 0] = -torch.inf

    def layer(x: Tensor, scores: Tensor, backend: Backend, **experts: Tensor) -> Tensor:
        choices, weights, _ = top_k(keys, scores, k, backend=backend)
        return routed_experts(x, choices, weights, ExpertWeights(**experts), backend=backend)

    inputs = {
        "x": random(LENGTH, d).to(dtype),
        "scores": random(LENGTH, count),
        "in_proj": (random(count, *(2,) * gated, width, d) * d**-0.5).to(dtype),
        "out_proj": (random(count, d, width) * width**-0.5).to(dtype),
    }
    _compare("routed experts", layer, inputs, dtype)


def _compare(
    kernel: str, op: Callable[..., Any], inputs: dict[str, Tensor], dtype: torch.dtype
) -> None:
    got = _results(partial(op, backend="triton"), inputs)
    with _unlogged():
        wide = {name: t.double() for name, t in inputs.items()}
        want = _results(partial(op, backend="torch"), wide)
    _judge(kernel, got, want, dtype)


def _judge(
    kernel: str, got: dict[str, Tensor], want: dict[str, Tensor], dtype: torch.dtype
) -> None:
    for name, exact in want.items():
        # The per-head sums of a rank with few heads can cancel by chance.
        scale = exact.norm().clamp(min=LENGTH**0.5)
        error = ((got[name] - exact).norm() / scale).item()
        if not error < (1e-3 if dtype == torch.float32 else 2e-2):
            raise _wrong(kernel, f"{name} is off by {error:.2g} of its size")


def check_fp8(widths: Iterable[int], device: torch.device | str) -> None:
    """Casts must be exact for rows of each width: alone or in a norm, with any guessed scale."""
    generator = torch.Generator(device).manual_seed(0)
    for width, dtype in product(widths, (E4M3, E5M2)):
        x = torch.randn(LENGTH, width, generator=generator, device=device).bfloat16()
        caster = Caster(dtype, device)
        for in_a_norm in False, False, True, True:  # the second guess of each is right
            rows = x
            if in_a_norm:
                tiles = column_tiles(width)
                rows = gated_norm(x, x, x[0].float(), groups=tiles, caster=caster, backend="triton")
            got = caster(rows, backend="triton")
            with _unlogged():
                want = Caster(dtype, device)(rows, backend="torch")
            pairs = ((a, b) for a, b in zip(got, want, strict=True) if a is not None)
            if not all(b is not None and torch.equal(a.float(), b.float()) for a, b in pairs):
                raise _wrong("FP8", f"rows of {width} values differ from the reference")
    _check_fp8_weight_gradient(generator, device)


def _check_fp8_weight_gradient(generator: torch.Generator, device: torch.device | str) -> None:
    """For an input projection and an output projection. Small integers make each sum exact."""
    wide, narrow = (
        torch.randint(-1, 2, (LENGTH, width), generator=generator, device=device).bfloat16()
        for width in (400, 272)
    )
    want = wide.double().T @ narrow.double() + 1
    ones = partial(torch.ones, device=device)
    for total, dtypes in (ones(400, 272), (E5M2, E4M3)), (ones(272, 400).T, (E4M3, E5M2)):
        wide8, narrow8 = Caster(dtypes[0], device)(wide), Caster(dtypes[1], device)(narrow)
        add_token_product(total, wide8.operand(), narrow8.operand(transposed=True))
        if not torch.equal(total.double(), want):
            raise _wrong("FP8", "a weight's gradient differs from the reference")


def _wrong(kernel: str, fault: str) -> UserError:
    return UserError(
        f"The Triton kernel for {kernel} is wrong on this machine: {fault}, with Triton "
        f"{version('triton')} and torch {torch.__version__}. Training would be silently wrong. "
        f"Install torch {TESTED_TORCH['cuda']} with Triton {TESTED_TRITON}, which are tested, and "
        "please report this message."
    )


def _ssd_of_copies(copies: int, backend: Backend, **inputs: Any) -> Tensor:
    copies = copies if backend == "triton" else 1
    for name in "x", "dt", "B", "C", "seq_idx":
        if inputs[name] is not None:
            inputs[name] = inputs[name].expand(copies, *inputs[name].shape[1:])
    return ssd(**inputs, dt_softplus=True, A_is_log=True, backend=backend).mean(0)


@contextmanager
def _unlogged() -> Iterator[None]:
    """A line saying that the references run would make users think that training uses them."""
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _results(op: Callable[..., Any], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    leaves = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    with torch.enable_grad():
        outputs = op(**leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator(outputs[0].device).manual_seed(1)
    signs = [torch.randn(t.shape, generator=generator, device=t.device).sign() for t in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), signs)
    return {f"output {i}": t.detach().double() for i, t in enumerate(outputs)} | {
        f"the gradient of {name}": grad.double() for name, grad in zip(leaves, grads, strict=True)
    }
