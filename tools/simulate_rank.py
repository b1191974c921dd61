"""Run one rank of a large job on one device, and report its memory and compute time as JSON.

The other ranks answer at once, with what this one sent. So the time has no communication in it
and no wait for another pipeline stage, and the loss means nothing.

    python tools/simulate_rank.py --gpus 512 model=hybrid_8b parallel.tp=4 parallel.sp=true
"""

import argparse
import gc
import json
import statistics
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from echo_group import as_rank

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import flops_per_token
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.choices import card_of, settle
from mamba2_megatron.training.step import TrainStep

DOCUMENT_LENGTH = 1000  # on average, with data.reset_at_documents


def settled(config: Config, gpus: int) -> Config:
    """With the choices that the trainer would make on this device."""
    config.check(gpus)
    card = card_of(torch.device("cuda:0")) if torch.cuda.is_available() else None
    return settle(config, gpus, card)


def simulate(config: Config, gpus: int, rank: int, repeats: int) -> dict[str, Any]:
    config = settled(config, gpus)
    if not 0 <= rank < gpus:
        raise UserError(f"--rank must be from 0 to {gpus - 1}, not {rank}.")
    with as_rank(rank, gpus):
        return {"gpus": gpus, "rank": rank, **measure(config, repeats)}


def random_batch(config: Config, rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Tokens, and their documents if the run needs them."""
    generator, length = torch.Generator().manual_seed(0), config.data.seq_len
    tp = config.parallel.tp
    tokens = torch.randint(config.model.vocab_size // tp, (rows, length + 1), generator=generator)
    if not config.data.reset_at_documents:
        return tokens, None
    return tokens, (torch.rand(rows, length, generator=generator) < 1 / DOCUMENT_LENGTH).cumsum(1)


def measure(config: Config, repeats: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    while gc.collect():  # an earlier run's FSDP state takes more than one round to go
        pass
    if on_gpu:
        torch.cuda.set_device(device)
        torch._C._cuda_clearCublasWorkspaces()  # an earlier run's, one for each of its streams
        torch.cuda.empty_cache()
    train, length = config.for_device(device.type).train, config.data.seq_len
    mesh = Mesh(config.parallel, device.type)
    step = TrainStep.of(config, mesh, device)
    step.load(lambda part: part.fill(torch.empty(part.shape, device=device), None))
    if on_gpu:  # the trainer draws its initial weights on the CPU
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    optimizer = Optimizer(step.parameters, step.weights.parts, config.optim)
    rows = train.global_batch // mesh.dp_size
    tokens, documents = random_batch(config, rows)
    # No other rank will supply an embedding, so the tokens are from this one's rows.
    tokens += step.model.tp.rank * config.model.vocab_size // config.parallel.tp

    def take_step() -> dict[str, float]:
        start = time.perf_counter()
        step.forward_backward(tokens, documents)
        norm = step.gradient_norm()
        optimizer.step(0.0, norm, skip=torch.zeros((), device=device))
        launched = time.perf_counter()
        norm_value = norm.item()  # as in the trainer, the step's one wait for the device
        return {"s": time.perf_counter() - start, "host_s": launched - start, "norm": norm_value}

    for _ in range(2):  # the first compiles, and the second may record CUDA graphs
        take_step()
    steps = [take_step() for _ in range(repeats)]
    compute = statistics.median(taken["s"] for taken in steps)
    flops = flops_per_token(config.model, length) * config.tokens_per_step / mesh.world_size
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": torch.__version__,
        "parallel": asdict(config.parallel) | {"dp": mesh.dp_size},
        "kept_gathered": step.weights.keep_gathered,
        "seq_len": length,
        "micro_batch": step.micro_batch,
        "micro_batches": rows // step.micro_batch,
        "precision": train.precision,
        "recompute": train.recompute,
        "compute_s": compute,
        "steps": steps,
        "model_tflops": flops / compute / 1e12,
        "peak_allocated_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None,
    }


def without_cp(config: Config) -> Config:
    """The same tokens on each rank, as whole sequences: dp takes the ranks that cp had."""
    cp = config.parallel.cp
    return replace(
        config,
        parallel=replace(config.parallel, cp=1),
        data=replace(config.data, seq_len=config.data.seq_len // cp),
        train=replace(config.train, global_batch=config.train.global_batch * cp),
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="as for m2m train")
    parser.add_argument("--gpus", type=int, required=True, help="ranks in the whole job")
    parser.add_argument("--rank", type=int, default=0, help="the one to run")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, after warming up")
    parser.add_argument(
        "--compare-cp", action="store_true", help="also time the same local length with no CP"
    )
    parser.add_argument("--output", type=Path, help="write the JSON here too")
    args = parser.parse_intermixed_args(arguments)
    if args.repeats < 1 or args.gpus < 1:
        parser.error("--gpus and --repeats must be 1 or more")

    config = settled(load_config(args.overrides), args.gpus)
    report = {"overrides": args.overrides, **simulate(config, args.gpus, args.rank, args.repeats)}
    if args.compare_cp:
        plain = simulate(without_cp(config), args.gpus, args.rank, args.repeats)
        report["without_cp"] = plain
        report["cp_time_ratio"] = report["compute_s"] / plain["compute_s"]
    text = json.dumps(report, indent=2)
    print(text)
    if args.output:
        args.output.write_text(text + "\n")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
