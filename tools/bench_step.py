"""Time the trainer's micro-step beside mamba_ssm's model, on one GPU in one process.

    python tools/bench_step.py --output step.json
    python tools/bench_step.py --case "model=mamba2_370m train.micro_batch=4" --output step.json

Ours is forward, loss, backward and fp32 gradient accumulation, with the once-a-step cast of the
weights spread over --micro-batches. The peer is at its most favourable: bf16 weights and
gradients, and Liger's cross-entropy. The ratio is the peer's GPU time over our wall time.
Without --no-peer, it needs `pip install mamba-ssm causal-conv1d liger-kernel`.
"""

import argparse
import gc
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peer import peer_model
from timing import kernel_ms, machine, require, require_finite, wall_ms
from torch import Tensor

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.model.size import flops_per_token
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.determinism import deterministic_algorithms, wants_determinism
from mamba2_megatron.training.report import peak_tflops
from mamba2_megatron.training.step import TrainStep

CASES = [
    "model=mamba2_130m train.micro_batch=16",
    "model=mamba2_370m train.micro_batch=16",
    "model=mamba2_1_3b train.micro_batch=8",
    "model=mamba2_2_7b train.micro_batch=4",
]
GPU = torch.device("cuda:0")

Step = Callable[[], Tensor]  # returns its loss


def random_tokens(config: Config, micro_batches: int) -> Tensor:
    assert config.train.micro_batch
    rows = micro_batches * config.train.micro_batch
    return torch.randint(config.model.vocab_size, (rows, config.data.seq_len + 1))


def our_step(config: Config, micro_batches: int) -> Step:
    step = TrainStep.of(config, Mesh(config.parallel, GPU.type), GPU)
    step.load(lambda part: part.fill(torch.empty(part.shape, device=GPU), None))
    tokens, documents = random_tokens(config, micro_batches), None
    if config.data.reset_at_documents:
        documents = (torch.rand(tokens[:, 1:].shape) < 1 / 1000).cumsum(1)
    return partial(step.forward_backward, tokens, documents)


def peer_step(config: Config) -> Step:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    model, tokens = peer_model(config.model, torch.bfloat16), random_tokens(config, 1).to(GPU)

    def step() -> Tensor:
        logits = model(tokens[:, :-1]).logits.flatten(0, 1)
        loss = LigerCrossEntropyFunction.apply(logits, tokens[:, 1:].flatten(), None)[0]
        loss.backward()
        model.zero_grad()  # so that it pays for no accumulation
        return loss.detach()

    step()  # its tuning allocates memory that is no part of a step
    torch.cuda.reset_peak_memory_stats()
    return step


def measure(config: Config, build: Callable[[], Step], per_call: int) -> dict[str, Any]:
    """Figures for one micro-batch, of which a call runs `per_call`."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    built, losses = build(), []

    def step() -> None:
        losses.append(built())

    step()  # compiles, and records our graphs: later steps allocate nothing
    peak, resident = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    wall = wall_ms(step, 1, rounds=3 if per_call == 1 else 1) / per_call
    kernels = {name: ms / per_call for name, ms in kernel_ms(step, 1).items()}
    require_finite(losses)
    assert config.train.micro_batch
    tokens = config.train.micro_batch * config.data.seq_len
    tflops, most = (
        flops_per_token(config.model, config.data.seq_len) * tokens / wall / 1e9,
        peak_tflops(GPU),
    )
    return {
        "gpu_ms": sum(kernels.values()),
        "wall_ms": wall,
        "mfu": tflops / most if most else None,
        "peak_gib": peak / 2**30,
        "activations_gib": (peak - resident) / 2**30,
        "kernel_ms": kernels,
    }


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With those that `measure`'s callers share."""
    parser.add_argument("--micro-batches", type=int, default=8, help="in each timed step")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    if args.micro_batches < 2:
        parser.error("--micro-batches must be 2 or more")
    return args


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--case", action="append", help="overrides, as for m2m train; repeatable")
    parser.add_argument("--no-peer", action="store_true", help="time only our step")
    args = parse_arguments(parser)
    require(parser, *() if args.no_peer else ("mamba_ssm", "liger_kernel"))

    report: dict[str, Any] = machine() if args.no_peer else machine("mamba_ssm")
    report["results"], peers = {}, {}
    for case in args.case or CASES:
        config = load_config(case.split()).for_ranks(1)
        build = partial(our_step, config, args.micro_batches)
        with deterministic_algorithms(wants_determinism(config, GPU.type)):
            ours = measure(config, build, args.micro_batches)
        row = report["results"][case] = {"ours": ours}
        line = f"{case}: {ours['wall_ms']:.1f} ms, {ours['gpu_ms']:.1f} of them on the GPU"
        if not args.no_peer and set(config.model.pattern) == {"M"}:
            shape = repr(config.model), config.train.micro_batch, config.data.seq_len
            if shape not in peers:
                peers[shape] = measure(config, partial(peer_step, config), 1)
            row |= {"mamba_ssm": peers[shape], "ratio": peers[shape]["gpu_ms"] / ours["wall_ms"]}
            line += f"; mamba_ssm {peers[shape]['gpu_ms']:.1f} ms, {row['ratio']:.2f}x"
        print(line, flush=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
