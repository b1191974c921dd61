"""Compare `m2m plan` with real steps on this GPU, in one process.

    python tools/check_plan.py --output check.json
    python tools/check_plan.py --cases fitting --output fitting.json

The constants in estimation/hardware.py were never fitted to the held-out cases, and must not be.
The exit status is 1 if an estimate is out of bounds.
"""

import argparse
import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from simulate_rank import random_batch, simulate

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation.hardware import CARDS, GIB, Cluster
from mamba2_megatron.estimation.memory import memory_by_rank
from mamba2_megatron.estimation.timeline import time_by_rank
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.planning.plan import typical_length

BOUNDS = {"peak_allocated_gib": 0.10, "peak_reserved_gib": 0.10, "step_s": 0.10}


class Case(NamedTuple):
    gpus: int
    rank: int
    overrides: str

    def config(self) -> Config:
        """With nothing left open, so that the case is the same on any card."""
        steps_only = "train.valid_every=0", "run.stats_every=0"
        config = load_config([*self.overrides.split(), *steps_only]).for_ranks(self.gpus)
        keep_gathered = config.parallel.keep_gathered is not False
        train = replace(config.train, first_last_layers_bf16=0)
        parallel = replace(config.parallel, keep_gathered=keep_gathered)
        return replace(config, train=train, parallel=parallel)


HELD_OUT = [
    Case(1, 0, "model=transformerpp_2_7b train.global_batch=6 train.micro_batch=2"),
    Case(
        8,
        0,
        "model=mamba2_370m data.reset_at_documents=true train.micro_batch=16 "
        "train.recompute=selective",
    ),
    Case(32, 0, "model=mamba2_attn_2_7b train.micro_batch=4 train.precision=fp8"),
    Case(256, 1, "model=hybrid_8b parallel.tp=2 parallel.sp=true train.micro_batch=2"),
    Case(64, 16, "model=mamba2_2_7b parallel.pp=4 parallel.interleave=2 train.micro_batch=4"),
    Case(16, 3, "model=mamba2_780m data.seq_len=131072 train.global_batch=4 parallel.cp=8"),
    Case(128, 0, "model=mamba2_2_7b parallel.keep_gathered=false train.micro_batch=2"),
]


def launch_bound(pattern: str, gpus: int = 1, overrides: str = "", micro_batches: int = 2) -> Case:
    """So few tokens that the time is the host's. Each case differs from another in one thing."""
    return Case(
        gpus,
        0,
        f"model=mamba2_130m model.pattern='{pattern}' data.seq_len=256 train.micro_batch=1 "
        f"train.global_batch={micro_batches * gpus} train.cuda_graphs=false {overrides}",
    )


FITTING = [
    *(launch_bound(pattern) for pattern in ("M", "M" * 12, "-" * 12, "*" * 12)),
    launch_bound("M" * 12, micro_batches=1),
    launch_bound("M" * 12, 1, "train.recompute=selective"),
    launch_bound("M" * 12, 1, "train.recompute=full"),
    launch_bound("-" * 12, 1, "train.recompute=full"),
    launch_bound("M" * 12, 1, "train.precision=fp8"),
    launch_bound("M" * 12, 8),
    launch_bound("M" * 12, 8, "train.cuda_graphs=true"),
    launch_bound("M" * 12, 8, "parallel.keep_gathered=false"),
    launch_bound("-" * 12, 8, "parallel.keep_gathered=false"),
    launch_bound("M" * 12, 8, "parallel.keep_gathered=false train.cuda_graphs=true"),
    launch_bound("-" * 12, 8, "parallel.keep_gathered=false train.cuda_graphs=true"),
    launch_bound("M" * 12, 2, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("-" * 12, 2, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("M" * 12, 8, "parallel.tp=2 parallel.sp=true", micro_batches=1),
    launch_bound("M" * 12, 2, "parallel.cp=2", micro_batches=1),
    launch_bound("M" * 24, 2, "parallel.pp=2", micro_batches=1),
    Case(1, 0, "model=mamba2_130m train.global_batch=32 train.micro_batch=16"),
    Case(512, 0, "model=hybrid_8b parallel.tp=4 parallel.sp=true train.micro_batch=2"),
    Case(1, 0, "model=mamba2_780m train.global_batch=24 train.micro_batch=8"),
    Case(
        1,
        0,
        "model=mamba2_mlp_attn_2_7b data.reset_at_documents=true train.global_batch=6 "
        "train.micro_batch=2 train.recompute=selective",
    ),
    Case(64, 0, "model=mamba2_2_7b parallel=per_node train.micro_batch=4 train.precision=fp8"),
    Case(
        256,
        0,
        "model=hybrid_8b train.micro_batch=2 train.recompute=full parallel.keep_gathered=false",
    ),
    Case(
        512,
        128,
        "model=hybrid_8b parallel.tp=2 parallel.sp=true parallel.pp=4 train.micro_batch=2",
    ),
    Case(
        32,
        2,
        "model=mamba2_1_3b data.seq_len=65536 train.global_batch=8 train.micro_batch=1 "
        "parallel.tp=2 parallel.sp=true parallel.cp=4 train.recompute=selective",
    ),
    Case(128, 1, "model=mamba2_1_3b parallel.tp=2 parallel.sp=true train.micro_batch=2"),
    Case(64, 0, "model=mamba2_1_3b parallel.keep_gathered=false train.micro_batch=2"),
]


def predict(case: Case, cluster: Cluster) -> dict[str, float]:
    config = case.config()
    rows = config.train.global_batch // config.parallel.dp(case.gpus)
    work = Workload(config, case.gpus, cluster, typical_length(random_batch(config, rows)[1]))
    place = case.rank // (case.gpus // config.parallel.pp)  # in the pipeline
    memory = memory_by_rank(work)[place]
    time = time_by_rank(work)[place]
    return {
        "peak_allocated_gib": memory.allocated / GIB,
        "peak_reserved_gib": memory.reserved / GIB,
        "step_s": time.compute + time.communication,  # a simulated rank waits for no other stage
    }


def compare(case: Case, cluster: Cluster, repeats: int) -> dict[str, Any]:
    measured = simulate(case.config(), case.gpus, case.rank, repeats, cluster)
    predicted = predict(case, cluster)
    errors = {name: predicted[name] / measured[name] - 1 for name in BOUNDS}
    return {"measured": measured, "predicted": predicted, "errors": errors}


def compile_kernels(case: Case) -> None:
    """A few layers of the same widths fill Triton's cache, in little memory."""
    config = case.config()
    layers = (
        "".join(sorted(set(config.model.pattern)))
        * 2
        * config.parallel.pp
        * config.parallel.interleave
    )
    rank = case.rank % (case.gpus // config.parallel.pp)
    for place in {0, config.parallel.pp - 1}:
        shallow = replace(config, model=replace(config.model, pattern=layers))
        simulate(shallow, case.gpus, rank + place * case.gpus // config.parallel.pp, 1, Cluster())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", choices=["held-out", "fitting"], default="held-out")
    add("--only", type=int, nargs="+", metavar="I", help="these cases, counted from 0")
    add("--card", choices=CARDS, default="h100", help="the one in this machine")
    add("--repeats", type=int, default=3, help="timed steps of each case")
    add("--warm-up", action="store_true", help="only compile. Several may run at once")
    add("--output", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this check needs a GPU")
    cases = HELD_OUT if args.cases == "held-out" else FITTING

    results, passed = [], True
    for case in [cases[index] for index in args.only] if args.only else cases:
        print(f"rank {case.rank} of {case.gpus}: {case.overrides}", flush=True)
        try:
            if args.warm_up:
                compile_kernels(case)
                continue
            row = compare(case, Cluster(CARDS[args.card]), args.repeats)
        except Exception:  # the other cases are still worth having
            traceback.print_exc()
            passed = False
            continue
        for name, error in row["errors"].items():
            figures = f"{row['predicted'][name]:8.3f} for {row['measured'][name]:8.3f}"
            print(f"  {name:20}{figures}  {error:+.1%}", flush=True)
            passed &= abs(error) <= BOUNDS[name]
        results.append(case._asdict() | row)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
