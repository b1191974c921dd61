"""The order of a run's data from its first step on, as a list of segments.

A segment begins wherever the mix, the batch, the length or the seed changes, and at a rollback.
Each step's batch follows from this history alone, on any layout.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from mamba2_megatron.data.cursor import Cursor
from mamba2_megatron.data.mixture import Mixture
from mamba2_megatron.data.source import SourceRecord


@dataclass(frozen=True)
class Segment:
    """Steps that take one batch after another from one mixture."""

    first_step: int
    global_batch: int
    mixture: Mixture
    rollbacks: int = 0  # the run's count, while it takes these steps
    spike_step: int | None = None  # if a rollback began this segment, the step that caused it
    assumed: bool = False  # worked out from a format-1 run folder that cannot prove it

    def samples_of(self, step: int) -> range:
        """The run's numbers for the samples of a step."""
        start = self.mixture.first_sample + (step - self.first_step) * self.global_batch
        return range(start, start + self.global_batch)

    def mixture_after(self, step: int) -> Mixture:
        return self.mixture.advanced_to(self.samples_of(step).stop)


@dataclass(frozen=True)
class DataHistory:
    """Segments stand in the order in which they began, so after a rollback steps go back."""

    segments: tuple[Segment, ...]

    @property
    def current(self) -> Segment:
        return self.segments[-1]

    def segment_of(self, step: int) -> Segment | None:
        """The one in which `step` was last taken. None if the history begins later."""
        return next((s for s in reversed(self.segments) if s.first_step <= step), None)

    def changed_after(self, step: int, wanted: Mixture, global_batch: int) -> Self:
        """Go on from `step` with the sources, weights, length and seed of `wanted`."""
        current = self.current
        before = current.mixture_after(step)
        after = before.changed_to(wanted)
        # The files may have moved, or gained a digest, without any change to the order.
        if global_batch == current.global_batch and _same_order(before, after):
            mixture = current.mixture.with_sources(after.sources)
            return type(self)((*self.segments[:-1], replace(current, mixture=mixture)))
        segment = Segment(step + 1, global_batch, after, current.rollbacks)
        return type(self)((*self.segments, segment))

    def rolled_back(self, from_step: int, to_step: int) -> Self:
        """The steps go back, and the data goes on from after `from_step`."""
        current = self.current
        mixture = current.mixture_after(from_step)
        rollbacks = current.rollbacks + 1
        segment = Segment(to_step + 1, current.global_batch, mixture, rollbacks, from_step)
        return type(self)((*self.segments, segment))

    def undone_segment_of(self, step: int, rollbacks: int) -> Segment | None:
        """The one in which `step` was taken after so many rollbacks, if the next one undid it."""
        for i, following in enumerate(self.segments):
            spike = following.spike_step
            if spike and following.rollbacks == rollbacks + 1 and step <= spike:
                segment = type(self)(self.segments[:i]).segment_of(step)
                return segment if segment and segment.rollbacks == rollbacks else None
        return None

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(segment) for segment in self.segments]

    @classmethod
    def from_json(cls, segments: list[dict[str, Any]]) -> Self:
        mixtures = (mixture_from_json(segment["mixture"]) for segment in segments)
        pairs = zip(segments, mixtures, strict=True)
        return cls(tuple(replace(Segment(**fields), mixture=mixture) for fields, mixture in pairs))


def _same_order(before: Mixture, after: Mixture) -> bool:
    return (
        before.weights == after.weights
        and all(map(SourceRecord.has_same_content, before.sources, after.sources))
        and before.with_sources(after.sources) == after
    )


def mixture_from_json(fields: dict[str, Any]) -> Mixture:
    return Mixture(
        fields["first_sample"],
        tuple(fields["weights"]),
        tuple(map(_cursor, fields["cursors"])),
        tuple(map(_cursor, fields["dropped"])),
    )


def _cursor(fields: dict[str, Any]) -> Cursor:
    source = SourceRecord(**fields["source"])
    seeds = tuple((since, seed) for since, seed in fields["seeds"])
    return replace(Cursor(**fields), source=source, seeds=seeds)
