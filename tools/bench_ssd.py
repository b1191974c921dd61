"""Time `ssd` beside mamba_ssm's `mamba_chunk_scan_combined`, on one GPU in one process.

    python tools/bench_ssd.py --output ssd.json
    python tools/bench_ssd.py --shape 8,4096,48,64,128,1 --documents 6 --output ssd.json

Both get the same inputs, with D, dt_bias and softplus. GPU time is the sum of kernel durations.
Without --no-peer, it needs `pip install mamba-ssm`.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timing import kernel_ms, machine, require, require_finite, wall_ms
from torch import Tensor

from mamba2_megatron import ssd


class Shape(NamedTuple):
    b: int
    T: int
    H: int
    P: int
    N: int
    G: int


SHAPES = {
    "130M": Shape(16, 2048, 24, 64, 128, 1),
    "2.7B": Shape(4, 2048, 80, 64, 128, 1),
    "8B": Shape(2, 8192, 128, 64, 128, 8),
    "long": Shape(1, 65536, 32, 64, 128, 1),
    "8B at TP 8": Shape(1, 8192, 16, 64, 128, 1),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def shape(text: str) -> Shape:
    return Shape(*map(int, text.split(",")))


def random_inputs(size: Shape, dtype: torch.dtype) -> dict[str, Tensor]:
    b, T, H, P, N, G = size
    widths = {"x": (H, P), "dt": (H,), "B": (G, N), "C": (G, N)}
    inputs = {k: torch.randn(b, T, *width, device="cuda").to(dtype) for k, width in widths.items()}
    A, D, bias = torch.rand(3, H, device="cuda")
    inputs |= {"A": -1 - 15 * A, "D": 1 + D, "dt_bias": -2.3 - 4.6 * bias}  # the paper's ranges
    return {name: t.requires_grad_() for name, t in inputs.items()}


def measure(
    op: Callable[..., Tensor], inputs: dict[str, Tensor], dy: Tensor, repeats: int
) -> tuple[dict[str, Any], list[Tensor]]:
    """The timings, and the output followed by the gradients."""

    def both() -> list[Tensor]:
        y = op(**inputs)
        return [y.detach(), *torch.autograd.grad(y, list(inputs.values()), dy)]

    results = both()  # compiles, and lets mamba_ssm tune
    require_finite(results)
    wall, kernels = wall_ms(both, repeats), kernel_ms(both, repeats)
    forward = sum(kernel_ms(lambda: op(**inputs), repeats).values())
    times = {"gpu_ms": sum(kernels.values()), "forward_gpu_ms": forward, "wall_ms": wall}
    return times | {"kernel_ms": kernels}, results


def compare(size: Shape, args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = random_inputs(size, DTYPES[args.dtype])
    dy, seq_idx = torch.randn_like(inputs["x"]), None
    if args.documents > 1:
        starts = torch.rand(size.b, size.T, device="cuda") < (args.documents - 1) / size.T
        seq_idx = starts.cumsum(1, dtype=torch.int32)
    options = {"dt_softplus": True, "seq_idx": seq_idx}
    ours, results = measure(partial(ssd, **options), inputs, dy, args.repeats)
    row = {"shape": size._asdict(), "ours": ours}
    if args.no_peer:
        return row

    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    op = partial(mamba_chunk_scan_combined, chunk_size=args.peer_chunk, **options)
    peer, expected = measure(op, inputs, dy, args.repeats)
    differences = {
        name: ((got.float() - want).norm() / want.float().norm()).item()
        for name, got, want in zip(["y", *inputs], results, expected, strict=True)
    }
    ratios = {
        f"{clock}_ratio": peer[f"{clock}_ms"] / ours[f"{clock}_ms"] for clock in ("gpu", "wall")
    }
    return row | {"mamba_ssm": peer, "relative_differences": differences} | ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", type=shape, action="append", metavar="b,T,H,P,N,G")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--documents", type=int, default=1, help="packed in a row, on average")
    parser.add_argument("--peer-chunk", type=int, default=256, help="mamba_ssm's chunk_size")
    parser.add_argument("--no-peer", action="store_true", help="time only our kernels")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    require(parser, *() if args.no_peer else ["mamba_ssm"])

    report: dict[str, Any] = machine() if args.no_peer else machine("mamba_ssm")
    report |= {"dtype": args.dtype, "documents": args.documents, "results": {}}
    shapes = {",".join(map(str, size)): size for size in args.shape} if args.shape else SHAPES
    for name, size in shapes.items():
        row = report["results"][name] = compare(size, args)
        line = f"{name}: {row['ours']['gpu_ms']:.3f} ms"
        if not args.no_peer:
            line += f", mamba_ssm {row['mamba_ssm']['gpu_ms']:.3f} ms, {row['gpu_ratio']:.2f}x"
        print(line, flush=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
