"""Time each op between the matmuls, as a share of the card's copy bandwidth.

    python tools/bench_ops.py --output ops.json
    python tools/bench_ops.py --size 4096,1024 --output ops.json

An op's bytes are one pass over each tensor that it must read or write. Its time is that of all its
kernels, small reductions included. The copy is timed in the same run.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from timing import kernel_ms, machine, require
from torch import Tensor

from mamba2_megatron.kernels.activation import squared_relu, swiglu
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.cross_entropy import cross_entropy
from mamba2_megatron.kernels.fp8 import E4M3, Caster
from mamba2_megatron.kernels.norm import add_norm, divide_by_rms, gated_norm
from mamba2_megatron.kernels.rotary import rotary
from mamba2_megatron.model.loss import CHUNK_TOKENS

SIZES = ["32768,768", "16384,2048", "8192,2560"]  # a micro-batch of 130M, 1.3B and 2.7B
LENGTH, VOCABULARY, REPEATS = 2048, 50304, 10

Timed = tuple[str, Callable[[], object], int]  # a name, a call and its bytes


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).requires_grad_()


def both_ways(name: str, op: Callable[..., Any], *inputs: Tensor, kept: int) -> Iterator[Timed]:
    """Backward reads and writes what forward wrote and read, and also reads `kept` bytes."""
    outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [torch.randn_like(t) for t in outputs]
    moved = sum(t.nbytes for t in (*inputs, *outputs))
    yield f"{name}, forward", lambda: op(*inputs), moved
    yield (
        f"{name}, backward",
        lambda: torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True),
        moved + kept,
    )


def ops(tokens: int, d: int) -> Iterator[Timed]:
    rows, wide = (tokens // LENGTH, LENGTH), torch.float32
    x, z, u, xBC = (noise(*rows, width) for width in (2 * d, 2 * d, d, 2 * d + 256))
    taps = noise(2 * d + 256, 4, dtype=wide), noise(2 * d + 256, dtype=wide)
    yield from both_ways("convolution", causal_conv, xBC, *taps, kept=xBC.nbytes)
    yield from both_ways("gated norm", gated_norm, x, z, noise(2 * d), kept=2 * x.nbytes)
    yield from both_ways(
        "residual norm", lambda *given: add_norm(*given, dtype=u.dtype),
        noise(*rows, d, dtype=wide), u, noise(d), kept=u.nbytes,
    )  # fmt: skip
    squares = torch.full(rows, 2.0 * d, device="cuda", requires_grad=True)
    yield from both_ways(
        "delayed division", lambda *given: divide_by_rms(*given, 2 * d, 1e-5),
        u, squares, kept=u.nbytes,
    )  # fmt: skip
    yield from both_ways("SwiGLU", swiglu, x, z, kept=2 * x.nbytes)
    yield from both_ways("squared ReLU", squared_relu, x, kept=x.nbytes)
    angles, q = torch.rand(LENGTH, 32, device="cuda"), noise(*rows, d // 64, 64)
    yield from both_ways("rotary", lambda q: rotary(q, angles, angles), q, kept=0)

    logits = noise(CHUNK_TOKENS, VOCABULARY).detach()
    targets = torch.randint(VOCABULARY, (CHUNK_TOKENS,), device="cuda")
    ones = torch.ones(len(logits), device="cuda")
    yield "loss", lambda: cross_entropy(logits, targets, gradient_weights=ones), 2 * logits.nbytes
    caster, matrix = Caster(E4M3, "cuda"), x.detach().flatten(0, 1)
    yield "FP8 cast", lambda: caster(matrix), 2 * matrix.nbytes


def terabytes_per_s(call: Callable[[], object], moved: int) -> float:
    call()
    return moved / sum(kernel_ms(call, REPEATS).values()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", action="append", help="TOKENS,D_MODEL; repeatable")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    require(parser)

    source, target = noise(2, 2**28).detach()
    copy = terabytes_per_s(lambda: target.copy_(source), 2 * source.nbytes)
    sizes, shares = args.size or SIZES, {}
    for size in sizes:
        for name, call, moved in ops(*map(int, size.split(","))):
            shares.setdefault(name, {})[size] = terabytes_per_s(call, moved) / copy
    print(f"{f'copy: {copy:.2f} TB/s':28}", *(f"{size:>11}" for size in sizes))
    for name, by_size in shares.items():
        print(f"{name:28}", *(f"{share:11.0%}" for share in by_size.values()))
    report = machine() | {"copy_terabytes_per_s": copy, "shares": shares}
    args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
