"""The layouts that fit, fastest first. Only settings that leave the run the same are varied."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mamba2_megatron.config.parallel import Job, ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError
from mamba2_megatron.planning.estimate import Estimate, fullest, gpu_obstacle
from mamba2_megatron.planning.hardware import GIB, Cluster
from mamba2_megatron.planning.layers import Layers
from mamba2_megatron.planning.workload import Workload

USABLE_MEMORY = 0.95  # of the card. The rest is for the estimate's error
SAME_SPEED = 0.01  # within this, the smaller in memory is better
INTERLEAVES = 1, 2, 4


class Search:
    def __init__(
        self, config: Config, gpus: int, cluster: Cluster, document_length: float | None = None
    ) -> None:
        self._config, self._gpus, self._cluster = config, gpus, cluster
        self._document_length = document_length
        self._layers = Layers(config.model, config.data.seq_len)
        self._job = Job(config.model, gpus, config.data.seq_len, config.train.global_batch, 1)

    def workload(self, config: Config) -> Workload:
        return Workload(config, self._gpus, self._cluster, self._document_length, self._layers)

    def best_layouts(self) -> list[Estimate]:
        """For each choice of tp, cp and pp, the best of all the other choices, if any fits."""
        found = []
        for grid in self._job.layouts(ParallelConfig()):
            # A tensor-parallel layer waits for every collective, so it must stay on NVLink.
            if self._gpus > self._cluster.gpus_per_node and self._cluster.gpus_per_node % grid.tp:
                continue
            if options := [e for layout in self._variants(grid) for e in self._that_fit(layout)]:
                enough = (1 + SAME_SPEED) * min(option.time.total for option in options)
                fast = (option for option in options if option.time.total <= enough)
                found.append(min(fast, key=lambda option: option.memory.total))
        return sorted(found, key=lambda estimate: estimate.time.total)

    def _variants(self, grid: ParallelConfig) -> Iterator[ParallelConfig]:
        per_node = self._cluster.gpus_per_node
        sharding = [None, per_node] if self._gpus // grid.pp > per_node else [None]
        for sp, interleave, shard_within in product((False, True), INTERLEAVES, sharding):
            layout = replace(grid, sp=sp, interleave=interleave, shard_within=shard_within)
            if (grid.tp > 1 or not sp) and not self._job.obstacle(layout):
                yield layout

    def _that_fit(self, layout: ParallelConfig) -> Iterator[Estimate]:
        try:
            default = self.workload(self._with(layout, 1, "none").for_ranks(self._gpus))
        except UserError:
            return
        if gpu_obstacle(default):
            return
        other = replace(layout, keep_gathered=not default.keep_gathered)
        share = self._job.global_batch // default.dp
        sizes = [
            size
            for size in range(1, share + 1)
            if share % size == 0 and not replace(self._job, micro_batch=size).obstacle(layout)
        ]
        capacity = USABLE_MEMORY * self._cluster.card.memory_gib * GIB
        for rhythm in [layout, other] if default.uses_fsdp else [layout]:
            # Recomputing only costs time, so it is tried only at sizes that did not fit without.
            left = list(sizes)
            for recompute in "none", "selective", "full":
                while left:
                    work = self.workload(self._with(rhythm, left[0], recompute))
                    if fullest(work).total > capacity:
                        break
                    yield Estimate.of(work)
                    del left[0]

    def _with(self, layout: ParallelConfig, micro_batch: int, recompute: str) -> Config:
        train = replace(self._config.train, micro_batch=micro_batch, recompute=recompute)
        return replace(self._config, parallel=layout, train=train)
