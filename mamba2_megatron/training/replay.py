"""When a round of passes runs eagerly, is recorded, or is replayed."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from mamba2_megatron.parallel.pipeline import Pipeline
from mamba2_megatron.training.cuda_graph import SegmentedCudaGraph
from mamba2_megatron.training.micro_batch import MicroBatch
from mamba2_megatron.training.stages import Stages


class Replayer:
    """A round is one micro-batch, or all of a pipeline's, whose passes are interleaved.

    The first round of a shape runs, the second is recorded, and the rest replay.

    Args:
        can_replay: whether that is allowed, given whether the documents are packed.
    """

    def __init__(
        self,
        stages: Stages,
        pipeline: Pipeline,
        graph: SegmentedCudaGraph,
        can_replay: Callable[[bool], bool],
    ) -> None:
        self._stages = stages
        self._pipeline = pipeline
        self._graph = graph
        self._can_replay = {packed: can_replay(packed) for packed in (False, True)}
        self._round: list[MicroBatch] = []  # at the addresses that the graphs read

    def forward_backward(self, batches: list[MicroBatch]) -> None:
        interleaved = self._pipeline.n_stages > 1
        for together in [batches] if interleaved else [[batch] for batch in batches]:
            self._run_round(together)

    def _run_round(self, batches: list[MicroBatch]) -> None:
        is_new = [batch.layout() for batch in batches] != [fixed.layout() for fixed in self._round]
        if is_new:
            self._round = [batch.clone() for batch in batches]
        else:
            for fixed, batch in zip(self._round, batches, strict=True):
                fixed.copy_(batch)
        if is_new or not self._can_replay[batches[0].is_packed]:
            self._graph.reset()
        elif not self._graph.is_recorded:
            self._graph.record()
        shape = self._stages.residual_shape(batches[0])
        self._pipeline.forward_backward(self._forward, self._backward, len(batches), shape)
        for fixed, batch in zip(self._round, batches, strict=True):
            batch.losses.copy_(fixed.losses)

    def _forward(self, stage: int, number: int, residual: Tensor | None) -> Tensor | None:
        return self._graph.call(partial(self._stages.forward, self._round[number], stage), residual)

    def _backward(self, stage: int, number: int, gradient: Tensor | None) -> Tensor | None:
        return self._graph.call(
            partial(self._stages.backward, self._round[number], stage), gradient
        )
