"""`train.phases` as a list of plain configurations, and the steps that each of them takes."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import MEMORY_SETTINGS, PHASE_SETTINGS
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)


class Position(NamedTuple):
    """How far a run has trained."""

    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Phase:
    """It takes each step that begins with at least `at_tokens` trained, and under `end_tokens`."""

    number: int  # from 1, which is the run's own settings
    at_tokens: int
    end_tokens: float
    config: Config

    def __contains__(self, tokens: int) -> bool:
        return self.at_tokens <= tokens < self.end_tokens

    def __str__(self) -> str:
        return f"phase {self.number} (from {self.at_tokens:,} tokens)"

    def settings(self) -> dict[str, Any]:
        """The values of all that a phase may set and that decides what is learnt, by name."""
        names = (name for key, name in PHASE_SETTINGS.items() if key not in MEMORY_SETTINGS)
        return {name: attrgetter(name)(self.config) for name in names}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self.number == 1:
                raise
            raise UserError(f"train.phases, in {self}: {error}") from None


class Stretch(NamedTuple):
    """The steps that a phase has left, which may be none."""

    phase: Phase
    steps: range
    tokens: int  # trained by the end of them

    def __str__(self) -> str:
        config, steps = self.phase.config, self.steps
        span = f"steps {steps[0]:,} to {steps[-1]:,}" if steps else "no steps"
        text = f"{span} of {config.train.global_batch} x {config.data.seq_len} tokens"
        if config.model.has_rotary:
            text += f", rotary base {config.model.rotary_base:,.10g}"
        mix = f"[{','.join(map(str, config.data.train))}]" if config.data.train else None
        return f"{text}, from {mix or 'the built-in corpus'}"


def phases_of(config: Config) -> list[Phase]:
    """Each keeps what it does not set from the one before. `config` has passed `check_phases`."""
    given = config.train.phases
    starts = [0, *(int(phase.at_tokens) for phase in given)]
    configs = [config]
    for phase in given:
        configs.append(_with_settings(configs[-1], phase.settings()))
    spans = zip(starts, [*starts[1:], math.inf], configs, strict=True)
    return [Phase(number, *span) for number, span in enumerate(spans, 1)]


def timeline(config: Config, start: Position, last_step: int | None = None) -> list[Stretch]:
    """The phase of the next step and all later ones, by default up to `train.steps`."""
    step, tokens = start
    stretches = []
    for phase in phases_of(config):
        if phase.end_tokens <= start.tokens:
            continue
        count = max((last_step or config.train.steps) - step, 0)
        size = phase.config.tokens_per_step
        if phase.end_tokens < math.inf:
            count = min(count, max(-((tokens - int(phase.end_tokens)) // size), 0))
        tokens += count * size
        stretches.append(Stretch(phase, range(step + 1, step + count + 1), tokens))
        step += count
    return stretches


def check_phases(config: Config) -> None:
    """All that does not depend on the layout, for every phase."""
    plain = replace(config, parallel=ParallelConfig())
    _with_settings(plain, {"train.micro_batch": None}).check(1)
    for phase in phases_of(plain)[1:]:
        with phase.named_in_errors():
            phase.config.train.check()
            _with_settings(phase.config, {"train.micro_batch": None}).check(1)
    sets_base = any(phase.rotary_base is not None for phase in config.train.phases)
    if sets_base and not config.model.has_rotary:
        raise UserError(
            "rotary_base in train.phases has no effect, because no layer of this model has a "
            "rotary embedding. Leave it out."
        )


def check_launch(config: Config, world_size: int, start: Position) -> None:
    """Every phase, and this layout for those that are left. Earlier ones may have had another."""
    if not config.train.phases:
        config.check(world_size)
        return
    check_phases(config)
    for index, (phase, steps, _) in enumerate(timeline(config, start)):
        if index and not steps:
            logger.warning(
                "train.phases: %s takes no step, because the run ends or the next phase begins "
                "before it can.",
                phase,
            )
            continue
        try:
            with phase.named_in_errors():
                phase.config.check(world_size)
        except UserError as error:
            if index == 0 or steps.start <= config.last_step:
                raise
            logger.warning("After train.stop_at, the run will need another layout. %s", error)


def _with_settings(config: Config, settings: dict[str, Any]) -> Config:
    for name, value in settings.items():
        group, key = name.split(".")
        config = replace(config, **{group: replace(getattr(config, group), **{key: value})})
    return config
