"""The layouts that fit, fastest first. Only settings that leave the run the same are varied."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tqdm import tqdm

from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.estimation.choice import best_of, divisors, options_that_fit
from mamba2_megatron.estimation.estimate import Estimate, unsupported_on_gpu
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.layers import Layers
from mamba2_megatron.estimation.workload import Workload

INTERLEAVES = 1, 2, 4


class Search:
    def __init__(
        self, config: Config, gpus: int, cluster: Cluster, document_length: float | None = None
    ) -> None:
        self._config, self._gpus, self._cluster = config, gpus, cluster
        self._document_length = document_length
        self._layers = Layers(config)
        self._optimizer = config.optim.kind()
        self._experts = config.model.expert_count
        self._job = Job(config.model, gpus, config.data.seq_len, config.train.global_batch, 1)

    def workload(self, config: Config) -> Workload:
        return Workload(config, self._gpus, self._cluster, self._document_length, self._layers)

    def without_cost(self) -> str | None:
        """The layers that give the planner no cost, if there are any."""
        letters = self._laid_out(ParallelConfig()).without_cost
        return self._layers.by_letter[letters[0]].description if letters else None

    def best_layouts(self) -> list[Estimate]:
        """For each choice of tp, cp, pp and ep, the best of all the other choices, if any fits."""
        found = []
        grids = list(self._grids())
        for grid in tqdm(grids, "Comparing layouts", leave=False, disable=None, delay=2):
            if options := [e for layout in self._variants(grid) for e in self._that_fit(layout)]:
                found.append(best_of(options))
        return sorted(found, key=lambda estimate: estimate.time.total)

    def _grids(self) -> Iterator[ParallelConfig]:
        # A tensor-parallel layer waits for every collective, so it stays within a node.
        for tp in divisors(min(self._gpus, self._cluster.gpus_per_node)):
            for cp in divisors(math.gcd(self._gpus // tp, self._job.seq_len)):
                for pp in divisors(self._gpus // (tp * cp)):
                    for ep in divisors(math.gcd(self._gpus // (tp * pp), self._experts or 1)):
                        grid = ParallelConfig(tp=tp, cp=cp, pp=pp, ep=ep)
                        yield grid.for_experts(self._experts, self._gpus)

    def _variants(self, grid: ParallelConfig) -> Iterator[ParallelConfig]:
        per_node = self._cluster.gpus_per_node
        sharding = [grid.shard_within]
        if grid.shards(self._gpus) * grid.tp > per_node:
            sharding.append(per_node)
        for sp, interleave, shard_within in product({False, grid.tp > 1}, INTERLEAVES, sharding):
            layout = replace(grid, sp=sp, interleave=interleave, shard_within=shard_within)
            optimizer = self._optimizer.unsupported_reason(layout)
            if not (self._job.unsupported_reason(layout) or optimizer):
                yield layout

    def _that_fit(self, layout: ParallelConfig) -> Iterator[Estimate]:
        work = self._laid_out(layout)
        if not unsupported_on_gpu(work):
            yield from options_that_fit(work, Choices())

    def _laid_out(self, layout: ParallelConfig) -> Workload:
        plain = Choices(micro_batch=1, recompute="none")
        return self.workload(replace(self._config, parallel=layout).with_choices(plain))
