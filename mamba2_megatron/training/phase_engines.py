"""An engine for each phase. A model is configured only as it is built, so a change builds anew."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.phases import Phase, Position, timeline
from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.training.choices import RecordedRun, settle, smallest_card, with_bf16_layers
from mamba2_megatron.training.engine import Engine
from mamba2_megatron.training.failures import explained
from mamba2_megatron.training.phase_data import PhaseData

logger = logging.getLogger(__name__)

TRIAL_STEPS = 2  # the second records the CUDA graphs


class PhaseEngines:
    """Every method is collective. `saved` is the checkpoint that the launch starts from."""

    def __init__(
        self,
        config: Config,
        runtime: DistributedRuntime,
        saved: Manifest | None,
        build: Callable[[Config], Engine],
    ) -> None:
        self._config = with_bf16_layers(config, saved.config if saved else None)
        self._runtime = runtime
        self._saved = saved
        self._build = build
        self._has_built = False
        self._card = smallest_card(runtime)

    def phase_at(self, position: Position) -> Phase:
        """That of the next step, with no setting left open."""
        return self._settled(timeline(self._config, position)[0].phase)

    def build(self, phase: Phase) -> Engine:
        """Any earlier engine must have been closed, and be no longer referred to."""
        self._runtime.expect_io()
        if self._has_built:
            # Under FSDP and DeepSpeed, one pass frees the engine, and only a second its weights.
            gc.collect()
            gc.collect()
            torch.cuda.empty_cache()
        self._has_built = True
        engine = self._build(phase.config)
        self._runtime.set_group_timeouts()  # DeepSpeed makes groups of its own
        return engine

    def try_later_phases(self, start: Position, data: PhaseData) -> None:
        """Take real steps at each new size, so that memory runs out now and not in a week."""
        first, *later = timeline(self._config, start, self._config.last_step)
        phases = [self._settled(stretch.phase) for stretch in later if stretch.steps]
        tried = {_what_memory_depends_on(self._settled(first.phase).config)} if phases else set()
        for phase in phases:
            if (size := _what_memory_depends_on(phase.config)) not in tried:
                tried.add(size)
                logger.info("Trying %s, at %s.", phase, Choices.of(phase.config))
                with phase.named_in_errors(), explained(phase.config, self._runtime):
                    self._try(phase, data)

    def _try(self, phase: Phase, data: PhaseData) -> None:
        config = phase.config
        engine = self.build(phase)
        engine.draw(config.train.seed)
        rows = config.train.global_batch // config.parallel.dp(self._runtime.size)
        batch = data.of(phase).read(range(rows))
        for _ in range(TRIAL_STEPS):
            self._runtime.expect_io()
            engine.step(batch, 0.0)
        engine.close()

    def _settled(self, phase: Phase) -> Phase:
        recorded = RecordedRun.of_phase(self._saved, phase)
        with phase.named_in_errors():
            phase.config.check(self._runtime.size)
            config = settle(phase.config, self._runtime.size, self._card, recorded)
        return replace(phase, config=config)


def needs_new_engine(before: Config, after: Config) -> bool:
    """All but a change of the mix does."""
    return replace(before, data=replace(before.data, train=after.data.train)) != after


def _what_memory_depends_on(config: Config) -> tuple[object, ...]:
    """Micro-batches follow one another, except in a pipeline."""
    in_flight = config.train.global_batch if config.parallel.pp > 1 else None
    return config.data.seq_len, Choices.of(config), in_flight
