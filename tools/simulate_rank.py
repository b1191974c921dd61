"""Run one rank of a large job on one device, and report its memory and its time as JSON.

The other ranks answer with what this one sent, so the loss means nothing. They are never late, so
there is no wait for another pipeline stage. On a GPU, steps with emulated links alternate with
steps whose links are free. Every time is therefore a simulated one.

    python tools/simulate_rank.py --gpus 512 model=hybrid_8b parallel.tp=4 parallel.sp=true
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from echo_group import as_rank
from emulated_links import EmulatedLinks
from step_profile import profile_step
from timing import NOT_FINITE

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import GIB, Cluster
from mamba2_megatron.model.size import flops_per_token
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.choices import card_of, settle
from mamba2_megatron.training.determinism import deterministic_algorithms, wants_determinism
from mamba2_megatron.training.engine import TorchEngine

DOCUMENT_LENGTH = 1000  # on average, with data.reset_at_documents


def settled(config: Config, gpus: int) -> Config:
    """With the choices that the trainer would make on this device."""
    config.check(gpus)
    card = card_of(torch.device("cuda:0")) if torch.cuda.is_available() else None
    return settle(config, gpus, card)


def random_batch(config: Config, rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Tokens, and their documents if the run needs them."""
    generator, length = torch.Generator().manual_seed(0), config.data.seq_len
    tp = config.parallel.tp
    tokens = torch.randint(config.model.vocab_size // tp, (rows, length + 1), generator=generator)
    if not config.data.reset_at_documents:
        return tokens, None
    return tokens, (torch.rand(rows, length, generator=generator) < 1 / DOCUMENT_LENGTH).cumsum(1)


def _keep_scores_apart(engine: TorchEngine, device: torch.device) -> None:
    """A gathered weight has this rank's rows many times over. Where each row gives a score, those
    would tie, and send every token to the same few experts. So each pass puts whole values back."""
    model = engine.language_model
    for part in engine.model.weights.small.parts:
        if part.scalar_outputs and part.split is None and not part.part:
            owner = model.get_submodule(part.parameter.rpartition(".")[0])
            copy = model.get_parameter(part.parameter).data
            owner.register_forward_pre_hook(partial(_put_back, copy, part.initial(0, device)))


def _put_back(copy: torch.Tensor, values: torch.Tensor, *_: object) -> None:
    copy.copy_(values)


class SimulatedRank:
    """The trainer's engine, with random weights and one batch. See `simulated_rank`."""

    def __init__(self, config: Config, links: EmulatedLinks, device: torch.device) -> None:
        self._config = config
        self._links = links
        self._on_gpu = device.type == "cuda"
        self._mesh = Mesh(config.parallel, device.type)
        self.engine = TorchEngine(config, self._mesh, device)
        self.engine.load(lambda part: part.initial(0, device))
        _keep_scores_apart(self.engine, device)
        if self._on_gpu:  # the trainer draws its initial weights on the CPU
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        tokens, documents = random_batch(config, config.train.global_batch // self._mesh.dp_size)
        # No other rank will supply an embedding, so the tokens are from this one's rows.
        tokens += self.engine.model.model.tp.rank * config.model.vocab_size // config.parallel.tp
        self._batch = Batch(tokens, documents)
        self._is_finite = True

    def step(self, free_links: bool = False) -> float:
        """Its seconds."""
        self._links.are_free = free_links
        self._links.transfers = 0
        start = time.perf_counter()
        self._is_finite &= not self.engine.step(self._batch, lr=0.0).skipped
        return time.perf_counter() - start

    def warm_up(self) -> None:
        for _ in range(2):  # the first compiles, and the second may record CUDA graphs
            self.step()

    def times(self, repeats: int, free_links: bool) -> dict[str, Any]:
        """With `free_links`, and on a CPU, there are no others to time."""
        kinds = {"free_step_s": True}
        if self._on_gpu and not free_links:
            kinds["step_s"] = False
        self.step(free_links)  # the first after a pause has a cool GPU
        steps = [{name: self.step(free) for name, free in kinds.items()} for _ in range(repeats)]
        medians = {name: statistics.median(taken[name] for taken in steps) for name in kinds}
        config = self._config
        flops = flops_per_token(config.model, config.data.seq_len) * config.tokens_per_step
        seconds = medians.get("step_s", medians["free_step_s"])
        tflops = flops / self._mesh.world_size / seconds / 1e12
        return {**medians, "model_tflops": tflops, "steps": steps}

    def description(self) -> dict[str, Any]:
        config, step, on_gpu = self._config, self.engine.model, self._on_gpu
        return {
            "simulated": True,
            "gpus": self._mesh.world_size,
            "rank": self._mesh.rank,
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "torch": torch.__version__,
            "parallel": asdict(config.parallel) | {"dp": self._mesh.dp_size},
            "kept_gathered": step.weights.keep_gathered,
            "seq_len": config.data.seq_len,
            "micro_batch": step.micro_batch,
            "micro_batches": len(self._batch.tokens) // step.micro_batch,
            "precision": config.for_device(step.device.type).train.precision,
            "recompute": config.train.recompute,
            "finite": self._is_finite,
            "transfers": self._links.transfers,  # in a step
            "peak_allocated_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else None,
            "peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB if on_gpu else None,
        }


@contextmanager
def simulated_rank(
    config: Config, gpus: int, rank: int, cluster: Cluster
) -> Iterator[SimulatedRank]:
    config = settled(config, gpus)
    if not 0 <= rank < gpus:
        raise UserError(f"--rank must be from 0 to {gpus - 1}, not {rank}.")
    if config.parallel.engine != "torch":
        raise UserError("Only parallel.engine=torch can be simulated.")
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    while gc.collect():  # an earlier run's FSDP state takes more than one round to go
        pass
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch._C._cuda_clearCublasWorkspaces()  # an earlier run's, one for each of its streams
        torch.cuda.empty_cache()
    links = EmulatedLinks(cluster)
    deterministic = wants_determinism(config, device.type)
    with as_rank(rank, gpus, links), deterministic_algorithms(deterministic):
        yield SimulatedRank(config, links, device)


def simulate(
    config: Config,
    gpus: int,
    rank: int,
    repeats: int,
    cluster: Cluster,
    *,
    free_links: bool = False,
    profile: bool = False,
) -> dict[str, Any]:
    with simulated_rank(config, gpus, rank, cluster) as simulated:
        simulated.warm_up()
        report = simulated.times(repeats, free_links)
        if profile and torch.cuda.is_available():
            report["profiled_step"] = profile_step(lambda: simulated.step(free_links))
        return simulated.description() | report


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
    parser.add_argument("--free-links", action="store_true", help="transfers take no time")
    parser.add_argument(
        "--network", type=float, default=Cluster.network_gbps, help="GB/s, as for m2m plan"
    )
    parser.add_argument(
        "--compare-cp", action="store_true", help="also time the same local length with no CP"
    )
    parser.add_argument("--output", type=Path, help="write the JSON here too")
    args = parser.parse_intermixed_args(arguments)
    if args.repeats < 1 or args.gpus < 1:
        parser.error("--gpus and --repeats must be 1 or more")
    if not 0 < args.network < float("inf"):
        parser.error("--network must be a number above 0")

    def run(config: Config) -> dict[str, Any]:
        job = config, args.gpus, args.rank, args.repeats, Cluster(network_gbps=args.network)
        return simulate(*job, free_links=args.free_links, profile=True)

    config = settled(load_config(args.overrides), args.gpus)
    report = {"overrides": args.overrides, **run(config)}
    if args.compare_cp:
        plain = run(without_cp(config))
        report["without_cp"] = plain
        report["cp_time_ratio"] = report["free_step_s"] / plain["free_step_s"]
    text = json.dumps(report, indent=2)
    print(text)
    if args.output:
        args.output.write_text(text + "\n")
    if not (report["finite"] and report.get("without_cp", report)["finite"]):
        sys.exit(NOT_FINITE)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
