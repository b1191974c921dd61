"""The `parallel` settings: how one run is spread over the ranks, and which layouts can work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError

# The settings that only one engine reads.
ENGINES = {
    "torch": (
        *("tp", "cp", "pp", "ep", "sp", "interleave", "shard_within", "keep_gathered"),
        *("tp_overlap", "tp_chunks", "tp_sm_margin"),
    ),
    "deepspeed": ("zero_stage", "offload_optimizer"),
}


# With fewer chunks, some collectives have no matmul beside them. With more, all are slower.
CHUNKS = 4
SMALLEST_CHUNK = 20 * 2**20  # bytes. Smaller ones may cost more in launches than they hide
SMALLEST_OVERLAPPED = 32 * 2**20  # likewise, for the backward pass, which needs no chunks


class Axis(NamedTuple):
    ranks: int
    stride: int  # between neighbours on it

    def place_of(self, rank: int) -> int:
        return rank // self.stride % self.ranks


@dataclass
class ParallelConfig:
    """Data parallelism takes the ranks that remain."""

    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1  # ranks that divide the experts. They are some of the dp x cp, and no extra ones
    sp: bool = False  # shard the residual and its norms among the tensor-parallel ranks
    tp_overlap: bool = True  # tensor-parallel collectives run beside matmuls
    tp_chunks: int | None = None  # of a micro-batch's tokens, for that. By default, by their size
    tp_sm_margin: int | None = None  # multiprocessors that those matmuls leave to the collectives
    interleave: int = 1  # virtual pipeline stages on each rank; 1 is the plain 1F1B schedule
    # HSDP: shard the weights within each run of this many ranks (a node), and replicate across.
    shard_within: int | None = None
    # Gather weights and reduce gradients once a step, not once a micro-batch. By default, unless
    # the GPU's memory is better spent otherwise.
    keep_gathered: bool | None = None
    engine: str = "torch"  # what shards the weights and the optimizer: torch or deepspeed
    zero_stage: int | None = None  # DeepSpeed's: 1, 2 or 3, and by default 2
    offload_optimizer: bool = False  # DeepSpeed keeps and updates its state on the CPU

    @property
    def zero(self) -> int:
        """The ZeRO stage in effect, if the engine is DeepSpeed."""
        return self.zero_stage or 2

    def overlaps(self, activation_bytes: int) -> bool:
        """Whether tp's collectives run beside matmuls, given one micro-batch's activations."""
        is_large = activation_bytes >= SMALLEST_OVERLAPPED
        return self.tp > 1 and self.tp_overlap and (is_large or self.tp_chunks is not None)

    def chunks(self, activation_bytes: int) -> int:
        """How many collectives share the sending of one micro-batch's activations (b, T, d)."""
        if not self.overlaps(activation_bytes):
            return 1
        return self.tp_chunks or (CHUNKS if activation_bytes >= CHUNKS * SMALLEST_CHUNK else 1)

    def dp(self, world_size: int) -> int:
        return world_size // (self.tp * self.cp * self.pp)

    def shards(self, world_size: int) -> int:
        """Among how many ranks each tensor-parallel piece of a weight is divided."""
        stage_ranks = world_size // self.pp
        return min(self.shard_within or stage_ranks, stage_ranks) // self.tp

    def for_experts(self, experts: int, world_size: int) -> Self:
        """With `shard_within` chosen, if there are more shards than experts.

        FSDP never cuts an expert. So further shards would save it no memory, and send padding.
        """
        shards = self.shards(world_size)
        if self.shard_within or not 0 < experts < shards:
            return self
        fewest = next(n for n in range(experts, shards + 1) if shards % n == n % self.ep == 0)
        return self if fewest == shards else replace(self, shard_within=fewest * self.tp)

    def axes(self, world_size: int) -> dict[str, Axis]:
        """The order of the ranks, outermost first. Neighbours share tp, the axis that talks most.

        Batches see dp and cp. Weights see the same ranks as replicas of shards. The experts see
        those shards as fewer shards of ep pieces.
        """
        shards = self.shards(world_size)
        return {
            "pp": Axis(self.pp, world_size // self.pp),
            "dp": Axis(self.dp(world_size), self.cp * self.tp),
            "cp": Axis(self.cp, self.tp),
            "replicas": Axis(self.dp(world_size) * self.cp // shards, shards * self.tp),
            "shards": Axis(shards, self.tp),
            "expert_shards": Axis(shards // self.ep, self.ep * self.tp),
            "ep": Axis(self.ep, self.tp),
            "tp": Axis(self.tp, 1),
        }


@dataclass(frozen=True)
class Job:
    """What a layout has to fit. Batches are in sequences."""

    model: ModelConfig
    world_size: int
    seq_len: int
    global_batch: int
    micro_batch: int

    def unsupported_reason(self, layout: ParallelConfig) -> str | None:
        """The first reason why `layout` cannot run this job."""
        return next(self._problems(layout), None)

    def layouts(self, like: ParallelConfig) -> list[ParallelConfig]:
        """Every choice of tp, cp, pp and ep that can run this job, the nearest to `like` first."""
        divisors = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0]
        found = []
        experts = self.model.expert_count or 1
        eps = [n for n in divisors if experts % n == 0]
        for tp, cp, pp, ep in product(divisors, divisors, divisors, eps):
            asked = replace(like, tp=tp, cp=cp, pp=pp, ep=ep)
            plain = replace(asked, sp=False, interleave=1, shard_within=None)
            found += [layout for layout in (asked, plain) if not self.unsupported_reason(layout)][
                :1
            ]

        def distance(layout: ParallelConfig) -> float:
            ratios = (getattr(layout, n) / getattr(like, n) for n in ("tp", "cp", "pp", "ep"))
            return sum(abs(math.log(ratio)) for ratio in ratios)

        return sorted(found, key=distance)

    def _problems(self, layout: ParallelConfig) -> Iterator[str]:
        yield from _engine_problems(layout)
        ranks = layout.tp * layout.cp * layout.pp
        if self.world_size % ranks:
            yield (
                f"parallel.tp x cp x pp is {ranks}, which does not divide the {self.world_size} "
                "rank(s) that were started"
            )
        yield from self._kind_problems(layout)
        yield from self._tensor_problems(layout.tp)
        yield from self._length_problems(layout)
        yield from self._batch_problems(layout)
        stage_ranks = self.world_size // layout.pp
        within = min(layout.shard_within or stage_ranks, stage_ranks)
        if within % layout.tp or stage_ranks % within:
            yield (
                f"parallel.shard_within={layout.shard_within} must be a multiple of "
                f"parallel.tp={layout.tp} and divide the {stage_ranks} ranks of a pipeline stage"
            )
        if layout.ep > 1:
            yield from self._expert_problems(layout)

    def _expert_problems(self, layout: ParallelConfig) -> Iterator[str]:
        experts, shards = self.model.expert_count, layout.shards(self.world_size)
        if not experts:
            yield f"parallel.ep={layout.ep} divides experts, and model.pattern has none"
        if experts % layout.ep:
            yield f"parallel.ep={layout.ep} does not divide the {experts} experts"
        if shards % layout.ep:
            limit = f", within parallel.shard_within={layout.shard_within}"
            yield (
                f"parallel.ep={layout.ep} does not divide the {shards} data- and context-parallel "
                f"rank(s){limit if layout.shard_within else ''}"
            )

    def _kind_problems(self, layout: ParallelConfig) -> Iterator[str]:
        for kind in self.model.kinds.values():
            needs = {
                f"parallel.tp={layout.tp}": layout.tp > 1 and not kind.supports.tensor_parallel,
                f"parallel.cp={layout.cp}": layout.cp > 1 and not kind.supports.context_parallel,
                "parallel.engine=deepspeed": layout.engine != "torch" and not kind.supports.zero,
            }
            for setting in filter(needs.get, needs):
                yield f"A model with {kind.description} cannot run at {setting}"

    def _tensor_problems(self, tp: int) -> Iterator[str]:
        counts = {"tokens of the vocabulary": self.model.vocab_size}
        for kind in self.model.kinds.values():
            counts |= kind.divided_by_tp()
        for things, count in counts.items():
            if count % tp:
                yield f"parallel.tp={tp} does not divide the {count} {things}"

    def _length_problems(self, layout: ParallelConfig) -> Iterator[str]:
        tokens = self.seq_len // layout.cp
        if self.seq_len % layout.cp:
            yield f"parallel.cp={layout.cp} does not divide data.seq_len={self.seq_len}"
        if layout.cp > 1 and tokens < max(kind.halo() for kind in self.model.kinds.values()):
            yield f"parallel.cp={layout.cp} leaves {tokens} token(s) a rank, under a convolution"
        if layout.sp and tokens % layout.tp:
            yield f"parallel.sp needs parallel.tp={layout.tp} to divide a rank's {tokens} tokens"

    def _batch_problems(self, layout: ParallelConfig) -> Iterator[str]:
        dp, pp = layout.dp(self.world_size), layout.pp
        micro_batches, left_over = divmod(self.global_batch, dp * self.micro_batch)
        if left_over:
            yield (
                f"train.global_batch={self.global_batch} is not a multiple of train.micro_batch="
                f"{self.micro_batch} x {dp} data-parallel rank(s): change one of them"
            )
        if layout.interleave > 1 and pp == 1:
            yield "parallel.interleave needs parallel.pp above 1"
        if pp * layout.interleave > len(self.model.pattern):
            yield (
                f"parallel.pp x parallel.interleave makes {pp * layout.interleave} stages, "
                f"but the model has {len(self.model.pattern)} layer(s)"
            )
        if micro_batches < pp or (layout.interleave > 1 and micro_batches % pp):
            needed = f"a multiple of {pp}" if layout.interleave > 1 else f"at least {pp}"
            yield (
                f"parallel.pp={pp} needs {needed} micro-batches a step, and has {micro_batches}: "
                "lower train.micro_batch or raise train.global_batch"
            )


def _engine_problems(layout: ParallelConfig) -> Iterator[str]:
    for engine, names in ENGINES.items():
        given = [name for name in names if getattr(layout, name) != getattr(ParallelConfig, name)]
        if given and engine != layout.engine:
            settings = " ".join(_override(name, getattr(layout, name)) for name in given)
            yield (
                f"parallel.engine={layout.engine} does not support {settings}. Leave that out, or "
                f"set parallel.engine={engine}"
            )


def check_layout(job: Job, parallel: ParallelConfig) -> None:
    """Refuse a layout that cannot work, and name the nearest that can."""
    if parallel.engine not in ENGINES:
        choices = " or ".join(ENGINES)
        raise UserError(f"parallel.engine={parallel.engine} is not supported. Use {choices}.")
    if parallel.zero_stage not in (None, 1, 2, 3):
        raise UserError(f"parallel.zero_stage is {parallel.zero_stage}. It must be 1, 2 or 3.")
    if reason := next(_engine_problems(parallel), None):
        raise UserError(f"{reason}.")
    for name in ("tp", "cp", "pp", "ep", "interleave", "shard_within", "tp_chunks"):
        value = getattr(parallel, name)
        if value is not None and value < 1:
            raise UserError(f"parallel.{name} is {value}. It must be 1 or more.")
    if (parallel.tp_sm_margin or 0) < 0:
        raise UserError(f"parallel.tp_sm_margin is {parallel.tp_sm_margin}. It must be 0 or more.")
    if reason := job.unsupported_reason(parallel):
        nearest = [_as_overrides(layout, parallel) for layout in job.layouts(parallel)[:3]]
        advice = "The nearest layouts that work:" if nearest else "No other layout works either."
        raise UserError("\n  ".join([f"{reason}. {advice}", *nearest]))


def _as_overrides(layout: ParallelConfig, asked: ParallelConfig) -> str:
    return " ".join(
        _override(name, value)
        for name, value in vars(layout).items()
        if name in ("tp", "cp", "pp") or value != getattr(asked, name)
    )


def _override(name: str, value: object) -> str:
    return f"parallel.{name}={'null' if value is None else str(value).lower()}"
