"""The plan of a run with phases: each on the given layout, and the layouts that suit them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.phases import Stretch, check_phases, phases_of, timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation.estimate import Estimate
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.planning.plan import as_given, document_length_of, open_run
from mamba2_megatron.planning.search import Search
from mamba2_megatron.training.choices import RecordedRun, with_bf16_layers
from mamba2_megatron.training.starting_point import position_of


class PhasePlan(NamedTuple):
    stretch: Stretch
    steps: int  # that this launch takes of it
    epochs: dict[str, float] | None  # by its end, if the data was opened
    given: Estimate | None
    problem: str | None


class CommonLayout(NamedTuple):
    """One that every phase of this launch fits, each with its own micro-batch."""

    config: Config
    memory_bytes: float  # of the fullest phase
    hours: float


@dataclass(frozen=True)
class PhasedPlan:
    config: Config
    gpus: int
    cluster: Cluster
    steps_done: int
    phases: list[PhasePlan]
    layouts: list[CommonLayout]  # best first

    @property
    def problem(self) -> str | None:
        """Why this launch would not run. A later one may have another layout."""
        found = (p for p in self.phases if p.problem and p.steps)
        return next((f"train.phases, in {p.stretch.phase}: {p.problem}" for p in found), None)


def make_phased_plan(
    config: Config, gpus: int, cluster: Cluster, open_data: bool, top: int
) -> PhasedPlan:
    """With up to `top` layouts. A mistake that no layout could mend raises a `UserError`."""
    check_phases(config)
    config = config.for_device("cuda")
    run = open_run(config) if open_data else None
    saved = run.saved if run else None
    start = position_of(saved)
    config = with_bf16_layers(config, saved.config if saved else None)
    phases, searches = [], []
    for index, stretch in enumerate(timeline(config, start)):
        phase = stretch.phase
        length = document_length_of(run.data.of(phase), phase.config) if run else None
        searches.append(Search(phase.config, gpus, cluster, length))
        recorded = RecordedRun.of_phase(saved, phase)
        given, problem = as_given(phase.config, gpus, cluster, recorded, searches[-1])
        steps = len(range(stretch.steps.start, min(stretch.steps.stop, config.last_step + 1)))
        phases.append(PhasePlan(stretch, steps, run.epochs[index] if run else None, given, problem))

    ahead = [(plan, search) for plan, search in zip(phases, searches, strict=True) if plan.steps]
    tried = (_on_layout(config, layout, gpus, cluster, ahead) for layout in _candidates(ahead))
    layouts = sorted(islice(filter(None, tried), top), key=lambda layout: layout.hours)
    return PhasedPlan(config, gpus, cluster, start.step, phases, layouts)


def _candidates(ahead: Sequence[tuple[PhasePlan, Search]]) -> list[ParallelConfig]:
    """The layouts of the phase that has the most tokens left, best first."""
    if not ahead or ahead[0][1].without_cost():
        return []
    tokens = [plan.steps * plan.stretch.phase.config.tokens_per_step for plan, _ in ahead]
    _, search = ahead[tokens.index(max(tokens))]
    return [replace(found.work.layout, keep_gathered=None) for found in search.best_layouts()]


def _on_layout(
    config: Config,
    layout: ParallelConfig,
    gpus: int,
    cluster: Cluster,
    ahead: Sequence[tuple[PhasePlan, Search]],
) -> CommonLayout | None:
    """With the run's own micro-batch and recomputation left open. Those of its phases stand."""
    train = replace(config.train, micro_batch=None, recompute="auto")
    config = replace(config, parallel=layout, train=train)
    phases = phases_of(config)
    memory, seconds = 0.0, 0.0
    for plan, search in ahead:
        phase = phases[plan.stretch.phase.number - 1]
        estimate, problem = as_given(phase.config, gpus, cluster, None, search)
        if problem or not estimate:
            return None
        memory = max(memory, estimate.memory.total)
        seconds += plan.steps * estimate.time.total
    return CommonLayout(config, memory, seconds / 3600)
