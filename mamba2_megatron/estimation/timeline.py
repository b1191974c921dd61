"""The time of a step, from its layers' passes and the work that it does on the weights."""

from dataclasses import dataclass
from typing import NamedTuple

from mamba2_megatron.estimation import traffic
from mamba2_megatron.estimation.passes import (
    Cost,
    Passes,
    blocking,
    layer_passes,
)
from mamba2_megatron.estimation.weight_costs import WeightCosts, weight_costs
from mamba2_megatron.estimation.workload import Rank, Workload


@dataclass(frozen=True)
class StepTime:
    """In seconds, on one rank."""

    kernels: float
    launching: float  # the GPU waits for Python
    communication: float  # what no kernel hides
    bubble: float  # the pipeline fills and drains, or waits for a slower stage

    @property
    def compute(self) -> float:
        return self.kernels + self.launching

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


class _Phases(NamedTuple):
    """A step on one rank. Background transfers can hide only within their own phase."""

    opening: Cost
    first_forward: Cost
    middle: Cost
    last_backward: Cost
    closing: Cost


def time_by_rank(work: Workload, weights: list[WeightCosts] | None = None) -> list[StepTime]:
    """All have the same total. `weights` are the `weight_costs`, if those are known."""
    passes = {kind: layer_passes(work, kind) for kind in work.layers.kinds}
    ranks = zip(work.ranks, weights or weight_costs(work), strict=True)
    phases, micro_batch = zip(*(_phases(work, r, passes, own) for r, own in ranks), strict=True)
    busy = [_elapsed(steps) for steps in phases]
    # The slowest rank works without a break, once the first micro-batch has passed the others.
    total = max(busy) + (sum(micro_batch) - max(micro_batch)) / work.layout.interleave

    times = []
    for steps, seconds in zip(phases, busy, strict=True):
        kernels = sum(phase.gpu for phase in steps)
        compute = _elapsed(_Phases(*(Cost(phase.gpu, phase.host) for phase in steps)))
        times.append(StepTime(kernels, compute - kernels, seconds - compute, total - seconds))
    return times


def _on_device(cost: Cost) -> float:
    return max(cost.gpu + cost.waiting, cost.background)


def _elapsed(phases: _Phases) -> float:
    """The host starts level with the GPU, and only later may it have work in hand."""
    device, host = [_on_device(phase) for phase in phases], [phase.host for phase in phases]
    # The update is launched last, so the host can hide none of it.
    return max(sum(device[:2]), sum(host[:2])) + max(sum(device[2:]), sum(host[2:]) + device[-1])


def _phases(
    work: Workload, rank: Rank, passes: dict[str, Passes], weights: WeightCosts
) -> tuple[_Phases, float]:
    """With the time of one micro-batch."""
    forward = backward = Cost()
    for kind, count in rank.layers.items():
        forward += passes[kind].forward * count
        backward += passes[kind].backward * count
    if rank.residuals_sent:
        backward += blocking(work, [traffic.residual_transfer(work)]) * rank.residuals_sent

    first, last = forward + weights.first_forward, backward + weights.last_backward
    both = forward + backward + weights.every_other_micro_batch
    phases = _Phases(weights.opening, first, both * (work.micro_batches - 1), last, weights.closing)
    return phases, max(_on_device(both), both.host)
