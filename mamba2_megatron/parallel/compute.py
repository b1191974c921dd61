"""How a model computes on this rank. It is fixed when the model is built."""

from dataclasses import dataclass, replace
from typing import Self

from mamba2_megatron.parallel.expert import ExpertParallel
from mamba2_megatron.parallel.tensor import NO_TENSOR_PARALLEL, TensorParallel


@dataclass(frozen=True)
class ComputeConfig:
    """None of these changes the function, beyond rounding. The defaults give a plain module."""

    tp: TensorParallel = NO_TENSOR_PARALLEL
    recompute: str = "none"  # activation checkpointing: none, selective or full
    # Linear layers and the embedding add straight into their weight's fp32 `.grad`, which must
    # exist. Autograd never sees those gradients, so this is for whoever owns them.
    gradient_accumulation_fusion: bool = False
    fp8: bool = False  # for the linear layers of the blocks. It needs the fusion above
    first_last_layers_bf16: int = 0  # this many blocks at each end are left out of FP8
    ep: ExpertParallel | None = None  # it needs the fusion too

    def of_layer(self, index: int, layers: int) -> Self:
        """For block `index` of a model with that many."""
        from_an_end = min(index, layers - 1 - index)
        return replace(self, fp8=self.fp8 and from_an_end >= self.first_last_layers_bf16)


PLAIN = ComputeConfig()
