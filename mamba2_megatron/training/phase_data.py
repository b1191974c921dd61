"""The token files of every phase that a run has ahead of it."""

from typing import Any

from mamba2_megatron.config.phases import Phase, Position, phases_of, timeline
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.history import DataHistory
from mamba2_megatron.data.model_tokenizer import disagreement
from mamba2_megatron.data.training_data import TrainingData
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.data_order import changed_history, open_training_data


class PhaseData:
    """The files of a phase that is over are left closed, so they may be gone."""

    def __init__(self, config: Config, start: Position) -> None:
        self._config = config
        self._by_phase: dict[int, TrainingData] = {}
        self.open_from(start)

    def open_from(self, start: Position) -> None:
        """A rollback may return to an earlier phase than the launch began in."""
        before = None
        for phase, _, tokens in timeline(self._config, start, self._config.last_step):
            if phase.number not in self._by_phase:
                with phase.named_in_errors():
                    self._by_phase[phase.number] = self._open(phase, before, tokens)
            before = phase

    def of(self, phase: Phase) -> TrainingData:
        return self._by_phase[phase.number]

    def identities(self) -> list[dict[str, Any]]:
        return [data.identity() for data in self._by_phase.values()]

    def records(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps of the phases, so that a resume can tell if they have changed."""
        return [
            {
                "at_tokens": phase.at_tokens,
                "settings": phase.settings(),
                "data": self.of(phase).identity() if phase.number in self._by_phase else None,
            }
            for phase in (phases_of(self._config) if self._config.train.phases else [])
        ]

    def epochs(self, history: DataHistory, start: Position) -> list[dict[str, float]]:
        """For each phase of the timeline, how often each source has been read by its end.

        `history` has entered the first of them.
        """
        epochs: list[dict[str, float]] = []
        for phase, steps, _ in timeline(self._config, start):
            if epochs and not steps:
                epochs.append(epochs[-1])
                continue
            if epochs:
                with phase.named_in_errors():
                    history = changed_history(history, steps[0] - 1, phase.config, self.of(phase))
            mixture = history.current.mixture_after(steps.stop - 1)
            epochs.append(mixture.epochs(with_dropped=bool(self._config.train.phases)))
        return epochs

    def _open(self, phase: Phase, before: Phase | None, tokens: int) -> TrainingData:
        if before and before.config.data == phase.config.data and phase.config.data.train:
            return self.of(before)
        data = open_training_data(phase.config, tokens)
        for other in self._by_phase.values():
            theirs, ours = other.tokenizer, data.tokenizer
            if theirs and ours and (how := disagreement(theirs, ours)):
                raise UserError(f"The model will have {how}. Prepare all with one tokenizer.")
        return data
