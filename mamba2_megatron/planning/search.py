"""The layouts that fit, fastest first. Only settings that leave the run the same are varied."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.planning.estimate import Estimate, fullest, unsupported_on_gpu
from mamba2_megatron.planning.hardware import GIB, Cluster
from mamba2_megatron.planning.layers import Layers
from mamba2_megatron.planning.workload import Workload

USABLE_MEMORY = 0.95  # of the card. The rest is for the estimate's error
SAME_SPEED = 0.01  # within this, the plainer settings are better, and then the smaller in memory
INTERLEAVES = 1, 2, 4


class Search:
    def __init__(
        self, config: Config, gpus: int, cluster: Cluster, document_length: float | None = None
    ) -> None:
        self._config, self._gpus, self._cluster = config, gpus, cluster
        self._document_length = document_length
        self._layers = Layers(config)
        self._job = Job(config.model, gpus, config.data.seq_len, config.train.global_batch, 1)

    def workload(self, config: Config) -> Workload:
        return Workload(config, self._gpus, self._cluster, self._document_length, self._layers)

    def without_cost(self) -> str | None:
        """The layers that give the planner no cost, if there are any."""
        work = self._laid_out(ParallelConfig(), 1, "none")
        kinds = self._layers.by_letter.items()
        return next((kind.description for letter, kind in kinds if letter not in work.costs), None)

    def best_layouts(self) -> list[Estimate]:
        """For each choice of tp, cp and pp, the best of all the other choices, if any fits."""
        found = []
        for grid in self._grids():
            if options := [e for layout in self._variants(grid) for e in self._that_fit(layout)]:
                enough = (1 + SAME_SPEED) * min(option.time.total for option in options)
                fast = (option for option in options if option.time.total <= enough)
                found.append(min(fast, key=lambda option: (_extras(option), option.memory.total)))
        return sorted(found, key=lambda estimate: estimate.time.total)

    def _grids(self) -> Iterator[ParallelConfig]:
        # A tensor-parallel layer waits for every collective, so it stays within a node.
        for tp in _divisors(min(self._gpus, self._cluster.gpus_per_node)):
            for cp in _divisors(math.gcd(self._gpus // tp, self._job.seq_len)):
                for pp in _divisors(self._gpus // (tp * cp)):
                    yield ParallelConfig(tp=tp, cp=cp, pp=pp)

    def _variants(self, grid: ParallelConfig) -> Iterator[ParallelConfig]:
        per_node = self._cluster.gpus_per_node
        sharding = [None, per_node] if self._gpus // grid.pp > per_node else [None]
        for sp, interleave, shard_within in product({False, grid.tp > 1}, INTERLEAVES, sharding):
            layout = replace(grid, sp=sp, interleave=interleave, shard_within=shard_within)
            optimizer = self._config.optim.kind().unsupported_reason(layout, self._gpus)
            if not (self._job.unsupported_reason(layout) or optimizer):
                yield layout

    def _that_fit(self, layout: ParallelConfig) -> Iterator[Estimate]:
        plain = self._laid_out(layout, 1, "none")
        if unsupported_on_gpu(plain):
            return
        other = [replace(layout, keep_gathered=not plain.keep_gathered)] if plain.uses_fsdp else []
        sizes = _divisors(self._job.global_batch // plain.dp)
        sizes = [
            n for n in sizes if not replace(self._job, micro_batch=n).unsupported_reason(layout)
        ]
        capacity = USABLE_MEMORY * self._cluster.card.memory_gib * GIB
        for variant in [layout, *other]:
            # Recomputing only costs time, so it is tried only at sizes that did not fit without.
            left = list(sizes)
            for recompute in "none", "selective", "full":
                while left:
                    work = self._laid_out(variant, left[0], recompute)
                    if (memory := fullest(work)).total > capacity:
                        break
                    yield Estimate.of(work, memory)
                    del left[0]

    def _laid_out(self, layout: ParallelConfig, micro_batch: int, recompute: str) -> Workload:
        train = replace(self._config.train, micro_batch=micro_batch, recompute=recompute)
        return self.workload(replace(self._config, parallel=layout, train=train))


def _extras(estimate: Estimate) -> int:
    layout = estimate.work.layout
    chosen = layout.interleave > 1, layout.shard_within, not estimate.work.keep_gathered
    return sum(map(bool, chosen)) + (estimate.work.recompute != "none")


def _divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
