"""Compare `m2m plan` with simulated ranks on this GPU, and find what the links cost them.

    python tools/check_plan.py --output check.json
    python tools/check_plan.py --cases links --output links.json
    python tools/check_plan.py --cases fitting --output fitting.json

The constants in estimation/hardware.py were never fitted to the held-out cases, and must not be.
The `links` cases also run with free links and no overlap. The exit status is 1 if an estimate is
out of bounds, or the links cost more than their target.
"""

import argparse
import json
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from plan_cases import FITTING, HELD_OUT, LINKS, Case
from simulate_rank import random_batch, simulate
from timing import NOT_FINITE, require

from mamba2_megatron.cli.options import positive
from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation.hardware import CARDS, GIB, Cluster
from mamba2_megatron.estimation.memory import memory_by_rank
from mamba2_megatron.estimation.timeline import time_by_rank
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.planning.plan import typical_length
from mamba2_megatron.planning.report import table

CASES = {"held-out": HELD_OUT, "links": LINKS, "fitting": FITTING}
BOUNDS = {"peak_allocated_gib": 0.10, "peak_reserved_gib": 0.10, "step_s": 0.10}
PARTS = "compute", "exposed_communication", "idle"
COMPILERS = 4  # processes that share the card, before anything is timed


def in_new_process(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Or one run's memory, streams and cached meshes would be left to the next."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mamba2_megatron.training.step", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments, **options).result()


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
        "cost_of_links": time.communication / time.compute,
    }


def compare(case: Case, cluster: Cluster, repeats: int) -> dict[str, Any]:
    config = case.config()
    run = partial(
        in_new_process, simulate, gpus=case.gpus, rank=case.rank, repeats=repeats, cluster=cluster
    )
    measured, predicted = run(config, profile=bool(case.most_cost)), predict(case, cluster)
    errors = {name: predicted[name] / measured[name] - 1 for name in BOUNDS}
    row = case._asdict() | {"measured": measured, "predicted": predicted, "errors": errors}
    if not case.most_cost:
        return row
    free = measured
    if config.parallel.tp > 1:  # whose overlap slows the matmuls, even on free links
        plain = replace(config, parallel=replace(config.parallel, tp_overlap=False))
        free = run(plain, free_links=True)
    return row | {"free": free, "cost_of_links": measured["step_s"] / free["free_step_s"] - 1}


def is_finite(row: dict[str, Any]) -> bool:
    return all(row[run]["finite"] for run in ("measured", "free") if run in row)


def holds(row: dict[str, Any]) -> bool:
    is_planned = all(abs(error) <= BOUNDS[name] for name, error in row["errors"].items())
    is_hidden = not row["most_cost"] or row["cost_of_links"] <= row["most_cost"]
    return is_planned and is_hidden and is_finite(row)


def links_table(rows: list[dict[str, Any]]) -> Iterator[str]:
    def cells(row: dict[str, Any]) -> list[str]:
        measured = row["measured"]
        times = measured["step_s"], row["free"]["free_step_s"]
        parts = (measured["profiled_step"][f"{part}_s"] for part in PARTS)
        costs = row["cost_of_links"], row["most_cost"], row["predicted"]["cost_of_links"]
        return [
            *(f"{seconds:.3f}" for seconds in (*times, *parts)),
            *(f"{cost:.1%}" for cost in costs),
            f"{measured['transfers']:,}",
            f"{row['name']} on {row['gpus']:,} GPUs" + ": NOT FINITE" * (not is_finite(row)),
        ]

    yield "Simulated seconds. The three parts of a step are from one more, under the profiler."
    header = "step", "free", *PARTS, "cost", "target", "planned", "transfers", "job"
    yield from table([header, *map(cells, rows)])


def compile_kernels(case: Case, config: Config) -> None:
    """A few layers of the same widths fill Triton's cache, in little memory."""
    pp = config.parallel.pp
    layers = "".join(sorted(set(config.model.pattern))) * 2 * pp * config.parallel.interleave
    shallow = replace(config, model=replace(config.model, pattern=layers))
    stage_ranks = case.gpus // pp
    for place in {0, pp - 1}:
        rank = case.rank % stage_ranks + place * stage_ranks
        in_new_process(simulate, shallow, case.gpus, rank, 1, Cluster())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--cases", choices=CASES, default="held-out")
    add("--only", type=int, nargs="+", metavar="I", help="these cases, counted from 0")
    add("--card", choices=CARDS, default="h100", help="the one in this machine")
    add("--repeats", type=positive(int), default=3, help="timed steps of each case")
    add("--compiled", action="store_true", help="Triton's cache has the kernels already")
    add("--output", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    cases = CASES[args.cases]
    if not set(args.only or []) <= set(range(len(cases))):
        parser.error(f"--only takes numbers from 0 to {len(cases) - 1}")
    require(parser)
    cases = [cases[index] for index in args.only] if args.only else cases

    if not args.compiled:
        with ThreadPoolExecutor(COMPILERS) as pool:
            # Hydra is not for threads, so the settings are read in this one.
            compiling = {case: pool.submit(compile_kernels, case, case.config()) for case in cases}
            for case, done in compiling.items():
                if error := done.exception():
                    print(f"Could not compile ahead for {case.overrides}: {error!r}", flush=True)

    rows = []
    for case in cases:
        print(f"Simulating rank {case.rank} of {case.gpus}: {case.overrides}", flush=True)
        try:
            rows.append(row := compare(case, Cluster(CARDS[args.card]), args.repeats))
        except Exception:  # the other cases are still worth having
            traceback.print_exc()
            continue
        for name, error in row["errors"].items():
            figures = f"{row['predicted'][name]:8.3f} for {row['measured'][name]:8.3f}"
            print(f"  {name:20}{figures}  {error:+.1%}", flush=True)
        if not is_finite(row):
            print(f"  {NOT_FINITE}", flush=True)
        if args.output:
            args.output.write_text(json.dumps(rows, indent=1) + "\n")
    if cases[0].most_cost:
        print(*links_table(rows), sep="\n")
    return 0 if len(rows) == len(cases) and all(map(holds, rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
