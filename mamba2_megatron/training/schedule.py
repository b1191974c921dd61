"""The learning rate as a function of the step, and how it goes on when a run is planned anew."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.config.schema import Config
from mamba2_megatron.config.training import OptimConfig

# A run that began with no warm-up takes this share of its remaining steps to warm up again.
REWARMUP_SHARE = 0.1


class Rewarmup(NamedTuple):
    """A linear blend from the rate that a run had reached into its new, higher curve."""

    after_step: int
    rate: float
    length: int


@dataclass(frozen=True)
class Schedule:
    """A linear rise to the peak, a stable stretch under wsd, and a decay that ends at the floor.

    Steps count from 1. Checkpoints store `warmup` and `rewarmup`, which depend on the run's past.
    """

    optim: OptimConfig
    steps: int
    warmup: int
    rewarmup: Rewarmup | None = None

    @classmethod
    def planned(cls, optim: OptimConfig, steps: int) -> Self:
        """Of a run that has had these settings from its first step."""
        return cls(optim, steps, optim.warmup_length(steps))

    @classmethod
    def saved_in(cls, manifest: Manifest) -> Self:
        optim = OptimConfig(**manifest.config["optim"])
        planned = cls.planned(optim, manifest.config["train"]["steps"])
        if not manifest.schedule:
            return planned
        rewarmup = manifest.schedule["rewarmup"]
        warmup = manifest.schedule["warmup"]
        return replace(planned, warmup=warmup, rewarmup=rewarmup and Rewarmup(*rewarmup))

    @classmethod
    def resumed(cls, saved: Manifest, config: Config) -> Self:
        """For the steps after a checkpoint, whose settings `config` may have changed."""
        step = saved.step
        before = cls.saved_in(saved)
        after = cls.planned(config.optim, config.train.steps)
        if step == 0:
            return after
        if after._keeps_warmup_of(before, step):
            after = replace(after, warmup=before.warmup)
        if before.rewarmup and step < before.rewarmup.after_step + before.rewarmup.length:
            after = replace(after, rewarmup=before.rewarmup)

        reached = before.rate(step)
        rises = after.rate(step + 1) > max(reached, before.rate(step + 1))
        if not rises or after._shape == before._shape:  # another optim.lr is meant to show at once
            return after
        length = before.warmup
        if length < 2:
            length = max(2, round(REWARMUP_SHARE * (after.steps - step)))
        return replace(after, rewarmup=Rewarmup(step, reached, length))

    @property
    def stable_until(self) -> int:
        """The last step before the decay."""
        if self.optim.schedule != "wsd":
            return self.warmup
        return max(self.warmup, self.steps - round(self.optim.decay_share * self.steps))

    def can_extend(self, step: int, config: Config) -> bool:
        """Whether `config` makes this run longer at `step` with no sign of its old length."""
        both_wsd = self.optim.schedule == config.optim.schedule == "wsd"
        return both_wsd and config.train.steps > self.steps and step <= self.stable_until

    def rate(self, step: int) -> float:
        rate = self._curve(step)
        if self.rewarmup:
            after_step, start, length = self.rewarmup
            if after_step <= step < after_step + length:
                return min(rate, start + (rate - start) * (step - after_step) / length)
        return rate

    def to_json(self) -> dict[str, Any]:
        return {"warmup": self.warmup, "rewarmup": self.rewarmup}

    @property
    def _shape(self) -> tuple[int, str, float]:
        return self.steps, self.optim.schedule, self.optim.decay_share

    def _keeps_warmup_of(self, before: Self, step: int) -> bool:
        """A warm-up that is a share of the steps must not begin again because they have grown."""
        if self.optim.warmup_length(before.steps) != before.optim.warmup_length(before.steps):
            return False  # its own settings have changed
        if self.steps <= before.steps:
            return self.steps == before.steps
        return self.optim.schedule == "wsd" or self.warmup > step

    def _curve(self, step: int) -> float:
        peak = self.optim.lr
        if step <= self.warmup:
            return peak * step / self.warmup
        stable = self.stable_until
        if min(step, self.steps) <= stable:
            return peak
        floor = min(self.optim.min_lr, peak)
        done = min(1.0, (step - stable) / (self.steps - stable))
        if self.optim.schedule == "cosine":
            return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2
        return floor + (peak - floor) * (1 - done)


def learning_rate(step: int, steps: int, optim: OptimConfig) -> float:
    """Of a run that has had these settings from its first step."""
    return Schedule.planned(optim, steps).rate(step)
