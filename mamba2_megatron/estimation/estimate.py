"""All the figures of one layout, and the reasons why a GPU could not run it."""

from dataclasses import dataclass
from typing import Self

from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import GIB
from mamba2_megatron.estimation.memory import Memory, memory_by_rank
from mamba2_megatron.estimation.timeline import StepTime, time_by_rank
from mamba2_megatron.estimation.traffic import bytes_sent
from mamba2_megatron.estimation.weight_costs import WeightCosts
from mamba2_megatron.estimation.workload import Workload
from mamba2_megatron.parallel.fp8_linear import unsupported_fp8_shape


@dataclass(frozen=True)
class Estimate:
    work: Workload
    memory: Memory  # of the fullest rank
    time: StepTime  # of the busiest

    @classmethod
    def of(
        cls, work: Workload, memory: Memory | None = None, weights: list[WeightCosts] | None = None
    ) -> Self:
        """A search passes what it has found already."""
        busiest = min(time_by_rank(work, weights), key=lambda time: time.bubble)
        return cls(work, memory or fullest(work), busiest)

    @property
    def memory_share(self) -> float:
        return self.memory.total / (self.work.cluster.card.memory_gib * GIB)

    def bytes_sent(self) -> dict[str, float]:
        """In a step, by the rank that sends most on each axis."""
        by_rank = [bytes_sent(self.work, rank) for rank in self.work.ranks]
        return {axis: max(sent[axis] for sent in by_rank) for axis in by_rank[0]}


def fullest(work: Workload) -> Memory:
    return max(memory_by_rank(work), key=lambda memory: memory.total)


def unsupported_on_gpu(work: Workload) -> str | None:
    """What the trainer would refuse only once it had a GPU."""
    card = work.cluster.card
    if work.fp8 and not card.has_fp8:
        return f"train.precision=fp8 needs an H100 or later, and this is an {card.name}. Use bf16."
    try:
        for kind in work.layers.by_letter.values():
            kind.check_for_gpu()
    except UserError as error:
        return str(error)
    kinds = sorted(work.layers.fp8_kinds)
    shapes = (shape for kind in kinds for shape in work.weights[kind].matrices)
    return next(filter(None, (unsupported_fp8_shape(*shape[-2:]) for shape in shapes)), None)
