"""The fastest micro-batch, recomputation and `keep_gathered` that fit a card, for one layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, takewhile

from mamba2_megatron.config.parallel import Job
from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.estimation.estimate import Estimate, fullest
from mamba2_megatron.estimation.hardware import Card, Cluster
from mamba2_megatron.estimation.memory import Memory
from mamba2_megatron.estimation.weight_costs import WeightCosts, weight_costs
from mamba2_megatron.estimation.workload import Workload

SAME_SPEED = 0.01  # within this, the plainer settings are better, and then the smaller in memory

# Where the estimate is rough, there must be room for this many times the activations.
ROUGH_MARGIN = 1.5  # or else the run recomputes, which is slow
ROUGH_MARGIN_TO_GROW = 3  # for a micro-batch above the smallest, which gains little


def choose(config: Config, gpus: int, card: Card) -> Choices:
    """What `config` gives, and the best for the rest. If nothing fits, what comes nearest.

    `config` has passed `Config.check`, and has its precision from `Config.for_device`.
    """
    given = Choices.of(config)
    work = Workload(config.for_ranks(gpus), gpus, Cluster(card))
    if work.is_rough:
        chosen = _cautious(work, given)
    else:
        options = list(options_that_fit(work, given))
        chosen = best_of(options).work if options else None
    return Choices.of((chosen or _smallest(work, given)).config)


def options_that_fit(work: Workload, given: Choices) -> Iterator[Estimate]:
    """On the layout of `work`, every way to fill in `given` that could be the fastest."""
    sizes = _micro_batches(work, given)
    for keep_gathered in _keep_gathered(work, given):
        # Recomputing only costs time, so it is tried only at sizes that did not fit without.
        left, option = list(sizes), work
        weights: list[WeightCosts] = []
        for recompute in _recompute(given):
            while left:
                option = option.with_choices(Choices(left[0], recompute, keep_gathered))
                if (memory := fullest(option)).total > work.cluster.card.usable_bytes:
                    break
                weights = weights or weight_costs(option)
                yield Estimate.of(option, memory, weights)
                del left[0]


def best_of(options: Sequence[Estimate]) -> Estimate:
    enough = (1 + SAME_SPEED) * min(option.time.total for option in options)
    fast = (option for option in options if option.time.total <= enough)
    return min(fast, key=lambda option: (_extras(option.work), option.memory.total))


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def _extras(work: Workload) -> int:
    layout = work.layout
    in_use = layout.interleave > 1, layout.shard_within, not work.keep_gathered
    return sum(map(bool, in_use)) + (work.recompute != "none")


def _cautious(work: Workload, given: Choices) -> Workload | None:
    """With no time to go by: the plainest settings that leave a wide margin."""

    def fits(option: Workload, margin: float) -> bool:
        return _with_margin(fullest(option), margin) <= work.cluster.card.usable_bytes

    sizes = _micro_batches(work, given)
    if (pp := work.layout.pp) > 1:  # a pipeline idles for pp - 1 micro-batches, so it needs many
        rows = work.micro_batch * work.micro_batches
        sizes = sizes[:1] + [size for size in sizes[1:] if rows // size >= 4 * pp]
    for recompute, keep_gathered in product(_recompute(given), _keep_gathered(work, given)):
        options = (work.with_choices(Choices(size, recompute, keep_gathered)) for size in sizes)
        if fits(smallest := next(options), ROUGH_MARGIN):
            return [smallest, *takewhile(lambda w: fits(w, ROUGH_MARGIN_TO_GROW), options)][-1]
    return None


def _with_margin(memory: Memory, margin: float) -> float:
    return memory.total + (margin - 1) * (memory.activations + memory.buffers)


def _smallest(work: Workload, given: Choices) -> Workload:
    size = _micro_batches(work, given)[0]
    others = product(_recompute(given), _keep_gathered(work, given))
    options = (work.with_choices(Choices(size, *other)) for other in others)
    return min(options, key=lambda option: fullest(option).total)


def _micro_batches(work: Workload, given: Choices) -> list[int]:
    """Smallest first."""
    if given.micro_batch:
        return [given.micro_batch]
    config = work.config
    job = Job(config.model, work.gpus, config.data.seq_len, config.train.global_batch, 1)
    sizes = divisors(job.global_batch // work.dp)
    return [n for n in sizes if not replace(job, micro_batch=n).unsupported_reason(work.layout)]


def _recompute(given: Choices) -> list[str]:
    return ["none", "selective", "full"] if given.recompute == "auto" else [given.recompute]


def _keep_gathered(work: Workload, given: Choices) -> list[bool | None]:
    if work.has_keep_gathered and given.keep_gathered is None:
        return [True, False]
    return [given.keep_gathered]
