"""Time the routed experts, forward and backward in bf16, beside torch's grouped matmul.

    python tools/bench_experts.py [--shape NAME]... [--output FILE.json]

The peer is that matmul with PyTorch around it, as in transformers and torchtitan. Both sides sort
the choices and return bf16 gradients. "Adding" is ours as training runs it: the weights' gradients
go straight into fp32 totals. Times are the kernels' own, from the profiler.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timing import kernel_ms, machine, require
from torch import Tensor

from mamba2_megatron.kernels.moe import routed_experts
from mamba2_megatron.kernels.moe.passes import ExpertWeights


class Shape(NamedTuple):
    tokens: int
    d_model: int
    width: int
    experts: int
    top_k: int
    gated: bool


SHAPES = {
    "granite_tiny": Shape(16384, 1536, 512, 64, 6, gated=True),
    "granite_small": Shape(8192, 4096, 768, 72, 10, gated=True),
    "nano": Shape(16384, 2688, 1856, 128, 6, gated=False),
    "nano_ep8": Shape(8192, 2688, 1856, 16, 6, gated=False),
}


def peer(x: Tensor, choices: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    sorted_choices, order = choices.flatten().sort(stable=True)
    every_expert = torch.arange(len(experts.out_proj), device=x.device, dtype=choices.dtype)
    ends = torch.searchsorted(sorted_choices, every_expert, right=True, out_int32=True)
    hidden = F.grouped_mm(
        x[order // choices.shape[1]], experts.in_proj.flatten(1, -2).mT, offs=ends
    )
    if experts.in_proj.ndim == 4:
        gate, up = hidden.chunk(2, dim=1)
        activation = F.silu(gate) * up
    else:
        activation = hidden.relu().square()
    activated = activation * weights.flatten()[order, None].to(x.dtype)
    rows = F.grouped_mm(activated, experts.out_proj.mT, offs=ends)
    return rows[order.argsort()].view(*choices.shape, -1).sum(1)


def random_inputs(shape: Shape, device: str) -> tuple[Tensor, Tensor, Tensor, ExpertWeights]:
    """Some experts are more popular than others, as in training."""
    T, d, w, E, k, gated = shape
    random = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    logits, choices = (random(T, E) + 0.3 * random(E)).topk(k)

    def leaf(*size: int, scale: float = 1) -> Tensor:
        return random(size, dtype=torch.bfloat16).mul_(scale).requires_grad_()

    experts = leaf(E, *(2,) * gated, w, d, scale=d**-0.5), leaf(E, d, w, scale=w**-0.5)
    return leaf(T, d), choices.int(), logits.softmax(1).requires_grad_(), ExpertWeights(*experts)


def measure(shape: Shape, repeats: int, device: str = "cuda") -> dict[str, Any]:
    x, choices, weights, experts = random_inputs(shape, device)
    dy = torch.randn_like(x)

    def passes(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        y = function(x, choices, weights, experts)
        return y, *torch.autograd.grad(y, [x, weights, *experts], dy, allow_unused=True)

    pairs = zip(passes(routed_experts), passes(peer), strict=True)
    difference = max(((a - b).float().norm() / b.float().norm()).item() for a, b in pairs)
    functions = {"ours": routed_experts, "peer": peer}
    kernels = {name: kernel_ms(partial(passes, f), repeats) for name, f in functions.items()}
    for matrix in experts:
        matrix.grad_dtype = torch.float32
        matrix.grad = torch.zeros_like(matrix, dtype=torch.float32)
    adding = partial(routed_experts, accumulate=True)
    passes(adding)
    kernels["adding"] = kernel_ms(partial(passes, adding), repeats)
    return {
        "ms": {name: sum(times.values()) for name, times in kernels.items()},
        "flops": 6 * choices.numel() * sum(matrix[0].numel() for matrix in experts),
        "largest_load": choices.flatten().bincount().max().item() * shape.experts / choices.numel(),
        "difference": difference,
        "kernels": kernels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=SHAPES, help="by default, all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, help="a JSON file, with each kernel's time")
    arguments = parser.parse_args()
    require(parser)
    results = {}
    for name in arguments.shape or SHAPES:
        result = results[name] = measure(SHAPES[name], arguments.repeats)
        times = (
            f"{side} {ms:.2f} ms ({result['flops'] / ms / 1e9:.0f} TFLOP/s)"
            for side, ms in result["ms"].items()
        )
        print(
            f"{name}: {', '.join(times)}; largest load {result['largest_load']:.1f}, "
            f"results differ by {result['difference']:.1e}"
        )
    ratios = [result["ms"]["ours"] / result["ms"]["peer"] for result in results.values()]
    print(f"Ours over the peer, in the geometric mean: {statistics.geometric_mean(ratios):.2f}")
    if arguments.output:
        arguments.output.write_text(json.dumps({**machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
