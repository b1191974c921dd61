"""When a round of passes runs eagerly, is recorded, or is replayed."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from mamba2_megatron.parallel.pipeline import Pipeline
from mamba2_megatron.training.cuda_graph import SegmentedCudaGraph
from mamba2_megatron.training.micro_batch import MicroBatch
from mamba2_megatron.training.stages import Stages


class Rounds:
    """The first round of a shape runs, the second is recorded, and the rest replay.

    Args:
        can_replay: whether that is allowed, given whether the documents are packed.

    Attributes:
        batches: those of this round, at the addresses that the graphs read.
    """

    def __init__(self, graph: SegmentedCudaGraph, can_replay: Callable[[bool], bool]) -> None:
        self.graph = graph
        self.batches: list[MicroBatch] = []
        self._can_replay = {packed: can_replay(packed) for packed in (False, True)}

    def begin(self, batches: list[MicroBatch]) -> None:
        """The round's passes must then go through `graph.call`."""
        is_new = [new.layout() for new in batches] != [fixed.layout() for fixed in self.batches]
        if is_new:
            self.batches = [batch.clone() for batch in batches]
        else:
            for fixed, batch in zip(self.batches, batches, strict=True):
                fixed.copy_(batch)
        if is_new or not self._can_replay[batches[0].is_packed]:
            self.graph.reset()
        elif not self.graph.is_recorded:
            self.graph.record()


class Replayer:
    """A round is one micro-batch, or all of a pipeline's, whose passes are interleaved."""

    def __init__(self, stages: Stages, pipeline: Pipeline, rounds: Rounds) -> None:
        self._stages = stages
        self._pipeline = pipeline
        self._rounds = rounds

    def forward_backward(self, batches: list[MicroBatch]) -> None:
        interleaved = self._pipeline.n_stages > 1
        for together in [batches] if interleaved else [[batch] for batch in batches]:
            self._run_round(together)

    def _run_round(self, batches: list[MicroBatch]) -> None:
        self._rounds.begin(batches)
        shape = self._stages.residual_shape(batches[0])
        self._pipeline.forward_backward(self._forward, self._backward, len(batches), shape)
        for fixed, batch in zip(self._rounds.batches, batches, strict=True):
            batch.losses.copy_(fixed.losses)

    def _forward(self, stage: int, number: int, residual: Tensor | None) -> Tensor | None:
        forward = partial(self._stages.forward, self._rounds.batches[number], stage)
        return self._rounds.graph.call(forward, residual)

    def _backward(self, stage: int, number: int, gradient: Tensor | None) -> Tensor | None:
        backward = partial(self._stages.backward, self._rounds.batches[number], stage)
        return self._rounds.graph.call(backward, gradient)
