"""A run's plan: its checks, its size, the estimate for its own layout, and the alternatives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.phases import check_phases, phases_of, timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.estimate import Estimate, unsupported_on_gpu
from mamba2_megatron.estimation.hardware import GIB, Cluster, card_named
from mamba2_megatron.planning.search import Search
from mamba2_megatron.training.choices import RecordedRun, settle, with_bf16_layers
from mamba2_megatron.training.data_order import new_history, resumed_history
from mamba2_megatron.training.phase_data import PhaseData
from mamba2_megatron.training.starting_point import check_start, peek_at_start, position_of

SAMPLED_TOKENS = 2**18  # from which the length of documents is judged


@dataclass(frozen=True)
class Plan:
    config: Config
    gpus: int
    cluster: Cluster
    epochs: dict[str, float] | None  # by source, if the data was opened
    steps_done: int  # by the run that is in run.dir already
    given: Estimate | None  # of the settings as they are, if they allow one
    problem: str | None  # why they would not run
    layouts: list[Estimate]  # best first
    without_cost: str | None  # the layers for which there is no estimate, if any

    def hours(self, estimate: Estimate) -> float:
        """For the steps that are left."""
        return max(self.config.last_step - self.steps_done, 0) * estimate.time.total / 3600


def make_plan(config: Config, gpus: int, cluster: Cluster, open_data: bool = True) -> Plan:
    """A mistake that no layout could mend raises a `UserError`. Nothing is written."""
    check_phases(config)  # all but the layout
    config = config.for_device("cuda")
    epochs, steps_done, document_length = None, 0, None
    recorded = None
    if open_data:
        data, saved, [epochs] = open_run(config)
        config = with_bf16_layers(config, saved.config if saved else None)
        [phase] = phases_of(config)
        steps_done = position_of(saved).step
        recorded = RecordedRun.of_phase(saved, phase)
        document_length = document_length_of(data.of(phase), config)

    search = Search(config, gpus, cluster, document_length)
    given, problem = as_given(config, gpus, cluster, recorded, search)
    without_cost = search.without_cost()
    layouts = [] if without_cost else search.best_layouts()
    return Plan(config, gpus, cluster, epochs, steps_done, given, problem, layouts, without_cost)


def typical_length(documents: torch.Tensor | None) -> float | None:
    """Of the document around the average token, which is what attention's work follows."""
    if documents is None:
        return None
    return sum(int(row.bincount().square().sum()) for row in documents) / documents.numel()


def document_length_of(data: TrainingData, config: Config) -> float | None:
    if not config.data.reset_at_documents:
        return None
    return typical_length(data.read(range(max(SAMPLED_TOKENS // config.data.seq_len, 1))).documents)


class OpenedRun(NamedTuple):
    data: PhaseData
    saved: Manifest | None  # the checkpoint that it would go on from
    epochs: list[dict[str, float]]  # by the end of each phase that is left


def open_run(config: Config) -> OpenedRun:
    """Refuses a folder that holds a different run, as the trainer would."""
    saved, is_parent = peek_at_start(config)
    start = position_of(saved)
    try:  # the report itself points out a long run on the built-in corpus
        data = PhaseData(replace(config, data=replace(config.data, max_builtin_epochs=None)), start)
    except UserError as error:
        raise UserError(f"{error}\nTo plan without the data, add --no-data.") from None
    phase = timeline(config, start)[0].phase
    if saved:
        check_start(config, data, saved, is_parent)
        history = resumed_history(phase.config, data.of(phase), saved)
    else:
        history = new_history(config, data.of(phase))
    return OpenedRun(data, saved, data.epochs(history, start))


def as_given(
    config: Config, gpus: int, cluster: Cluster, recorded: RecordedRun | None, search: Search
) -> tuple[Estimate | None, str | None]:
    # The trainer knows the card's name and its memory, and nothing of the links.
    card = card_named(cluster.card.device_name, cluster.card.memory_gib)
    try:
        config.check(gpus)
        work = search.workload(settle(config, gpus, card, recorded))
    except UserError as error:
        return None, str(error)
    if reason := unsupported_on_gpu(work):
        return None, reason
    if work.is_rough:
        return None, None
    estimate = Estimate.of(work)
    if estimate.memory_share <= 1:
        return estimate, None
    return estimate, (
        f"These settings do not fit: they need {estimate.memory.total / GIB:.1f} GiB on a GPU "
        f"that has {work.cluster.card.memory_gib:g}."
    )
