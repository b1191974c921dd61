"""The paper's speed figure from our own measurements: SSD and attention against length, and N.

    python tools/plot_speed.py measure speed.json
    python tools/plot_speed.py plot speed.json speed.png

Forward plus backward in bf16, with 32 heads of 64. A batch is 32,768 tokens, or one longer row.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from bench_ssd import Shape, random_inputs
from timing import kernel_ms, machine
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mamba2_megatron import ssd

TOKENS, HEADS, HEAD_DIM = 32768, 32, 64
LENGTHS = [512 * 2**i for i in range(11)]
STATE_SIZES, LENGTH_FOR_STATES = [16, 32, 64, 128, 256], 4096
ATTENTION = {
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "cuDNN attention": SDPBackend.CUDNN_ATTENTION,
}


def attention(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def ns_per_token(op: Callable[..., Tensor], inputs: dict[str, Tensor], slow: bool) -> float:
    """In GPU time. A slow call takes seconds, and compiles nothing, so it runs only once."""
    dy = torch.randn_like(next(iter(inputs.values())))

    def both() -> None:
        torch.autograd.grad(op(**inputs), list(inputs.values()), dy)

    if not slow:
        both()
    return sum(kernel_ms(both, 1 if slow else 3).values()) * 1e6 / (dy.shape[0] * dy.shape[1])


def measure_shape(T: int, N: int, with_attention: bool) -> dict[str, float]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    inputs = random_inputs(Shape(max(1, TOKENS // T), T, HEADS, HEAD_DIM, N, 1), torch.bfloat16)
    scans = {"ssd": ssd, "mamba_ssm": partial(mamba_chunk_scan_combined, chunk_size=256)}
    times = {
        k: ns_per_token(partial(op, dt_softplus=True), inputs, False) for k, op in scans.items()
    }
    if with_attention:
        qkv = {name: torch.randn_like(inputs["x"], requires_grad=True) for name in "qkv"}
        for name, backend in ATTENTION.items():
            times[name] = ns_per_token(partial(attention, backend), qkv, slow=T > TOKENS)
    return times


def measure(output: Path) -> None:
    report: dict[str, Any] = machine("mamba_ssm") | {"length": {}, "state size N": {}}
    for axis, size, T, N in [
        *(("state size N", N, LENGTH_FOR_STATES, N) for N in STATE_SIZES),
        *(("length", T, T, 128) for T in LENGTHS),
    ]:
        report[axis][size] = measure_shape(T, N, with_attention=axis == "length")
        print(axis, size, {name: round(ns) for name, ns in report[axis][size].items()}, flush=True)
        output.write_text(json.dumps(report, indent=1) + "\n")


def plot(measured: Path, image: Path) -> None:
    from matplotlib.figure import Figure

    report = json.loads(measured.read_text())
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_length, by_state = figure.subplots(1, 2, width_ratios=(3, 2))
    for panel, axis in (by_length, "length"), (by_state, "state size N"):
        sizes, rows = [int(size) for size in report[axis]], list(report[axis].values())
        for name in rows[0]:
            panel.plot(sizes, [row[name] for row in rows], "o-", label=name, markersize=4)
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, [f"{n // 1024}k" if n >= 1024 else str(n) for n in sizes])
        panel.set(xlabel=axis, ylabel="forward + backward, ns a token")
        panel.grid(alpha=0.3)
        panel.legend()
    by_length.set(yscale="log", title=f"N = 128, {report['gpu']}")
    by_state.set(ylim=(0, None), title=f"length {LENGTH_FOR_STATES}")
    figure.savefig(image, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("measure").add_argument("json", type=Path)
    plotting = commands.add_parser("plot")
    plotting.add_argument("json", type=Path)
    plotting.add_argument("image", type=Path)
    args = parser.parse_args()
    if args.command == "measure":
        measure(args.json)
    else:
        plot(args.json, args.image)


if __name__ == "__main__":
    main()
