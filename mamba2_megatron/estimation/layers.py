"""A model as the planner sees it: the weights in each kind of layer, and the layers of each stage.

The shapes come from the model itself, built on the meta device with one layer of each kind.
"""

import math
import operator
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress

import torch

from mamba2_megatron.config.schema import Config
from mamba2_megatron.estimation import EMBEDDING, HEAD
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import param_specs, stage_layers
from mamba2_megatron.optim.costs import WholeTensorCosts, optimizer_costs, whole_tensor_costs
from mamba2_megatron.optim.dealing import Grid
from mamba2_megatron.parallel.bucket_sizes import cut_into_buckets
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.param_spec import ParamSpec, by_parameter, padded_shape
from mamba2_megatron.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class Bucket:
    """Weights that FSDP gathers and reduces together."""

    size: int = 0  # of the working copies, in elements
    shard: int = 0
    parts: int = 0  # stored tensors
    expert_shard: int = 0  # how much of `shard` is of experts that ep divides

    def __add__(self, other: "Bucket") -> "Bucket":
        return Bucket(*map(operator.add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class LayerWeights:
    """One rank's share of a layer, in elements. Shards include FSDP's padding."""

    matrices: list[tuple[int, ...]]  # the shapes of the working copies, input projection first
    matrix_shard: int
    small: int  # everything else, which stays in fp32
    small_shard: int
    partial_shard: int  # of the weights whose gradients the tensor-parallel ranks add up
    matrix_parts: int  # how many stored tensors there are of each sort
    small_parts: int
    experts: int  # the working copies of its stacks of experts, which `matrices` leaves out
    expert_shard: int  # how much of `matrix_shard` is of experts that ep divides

    @cached_property
    def linears(self) -> int:
        return sum(map(math.prod, self.matrices))

    @cached_property
    def size(self) -> int:
        return self.linears + self.experts

    @cached_property
    def bucket(self) -> Bucket:
        """Of its matrices alone."""
        return Bucket(self.size, self.matrix_shard, self.matrix_parts, self.expert_shard)


@dataclass(frozen=True)
class _WithoutProcesses(TensorParallel):
    ranks: int = 1

    @cached_property
    def size(self) -> int:
        return self.ranks


class Layers:
    """Remembers its answers, since a search asks for the same few thousands of times."""

    def __init__(self, config: Config) -> None:
        self._model = config.model
        self._runs = cache(partial(stage_layers, config.model, config.data.seq_len))
        self.by_letter = config.model.kinds
        # Layers that an FP8 run leaves in bf16 cost otherwise, so they count as another kind.
        fp8, pattern = config.train.precision == "fp8", config.model.pattern
        compute = ComputeConfig(fp8=fp8, first_last_layers_bf16=config.first_last_layers_bf16)
        in_fp8 = [compute.of_layer(index, len(pattern)).fp8 for index in range(len(pattern))]
        self.pattern = [
            letter if is_fp8 == fp8 else f"{letter} in bf16"
            for letter, is_fp8 in zip(pattern, in_fp8, strict=True)
        ]
        self.letters = dict(zip(self.pattern, pattern, strict=True))  # by kind
        self.fp8_kinds = set(compress(self.pattern, in_fp8))
        self.kinds = [EMBEDDING, *self.letters, HEAD]
        self._specs = param_specs(config.model)
        blocks = zip(self.by_letter, self._one_of_each().blocks, strict=True)
        self.takes_chunks = {letter: block.mixer.takes_chunks for letter, block in blocks}
        self._optim = config.optim
        self._is_elementwise = config.optim.kind().elementwise
        self.optimizer = optimizer_costs(self._specs, config.optim)
        self.whole_tensors = cache(self._whole_tensors)
        self.stages, self.weights = cache(self._stages), cache(self._weights)
        self.buckets = cache(self._buckets)
        self._parts = cache(self._parts_by_kind)

    def _stages(self, count: int) -> list[Counter[str]]:
        """How many layers of each kind each pipeline stage has."""
        runs = self._runs(count)
        stages = [Counter(self.pattern[run.start : run.stop]) for run in runs]
        stages[0][EMBEDDING] = stages[-1][HEAD] = 1
        return stages

    def last_kinds(self, rank: int, pp: int, interleave: int) -> set[str]:
        """Of the layers that end a rank's stages."""
        return {self.pattern[run[-1]] for run in self._runs(pp * interleave)[rank::pp] if run}

    def _buckets(
        self, stage: int, stages: int, tp: int, sp: bool, shards: int, ep: int
    ) -> list[Bucket]:
        """Those of one pipeline stage, when the weights are kept gathered."""
        weights = self.weights(tp, sp, shards, ep)
        own = {i: weights[self.pattern[i]] for i in self._runs(stages)[stage]}
        runs = cut_into_buckets({index: layer.size for index, layer in own.items()}, shards)
        return [sum((own[index].bucket for index in run), Bucket()) for run in runs]

    def _whole_tensors(self, rank: int, pp: int, interleave: int, grid: Grid) -> WholeTensorCosts:
        """The optimizer's work on one pipeline rank, if it needs whole tensors."""
        if self._is_elementwise:
            return WholeTensorCosts(0.0, 0, [])
        stages = self._runs(pp * interleave)[rank::pp]
        prefixes = tuple(f"layers.{index}." for stage in stages for index in stage)
        if rank == 0 or (rank == pp - 1 and self._model.tie_embeddings):
            prefixes += ("embedding.",)
        if rank == pp - 1:
            prefixes += ("norm_f.", "lm_head.")
        own = [spec for spec in self._specs if spec.name.startswith(prefixes)]
        return whole_tensor_costs(own, self._optim, grid)

    def _weights(self, tp: int, sp: bool, shards: int, ep: int) -> dict[str, LayerWeights]:
        return {kind: _share(parts, tp, shards, ep) for kind, parts in self._parts(tp, sp).items()}

    def _one_of_each(self, tp: int = 1, sp: bool = False) -> LanguageModel:
        pattern = "".join(self.by_letter)
        compute = ComputeConfig(_WithoutProcesses(sequence=sp, ranks=tp))
        with torch.device("meta"):
            return LanguageModel(replace(self._model, pattern=pattern), compute=compute)

    def _parts_by_kind(self, tp: int, sp: bool) -> dict[str, list[ParamSpec]]:
        model = self._one_of_each(tp, sp)
        named = {part.name: part for part in model.param_specs}
        blocks = dict(zip(self.by_letter, model.blocks, strict=True))
        return {
            EMBEDDING: [named["embedding.weight"]],
            **{kind: blocks[letter].param_specs for kind, letter in self.letters.items()},
            HEAD: [named["norm_f.weight"], named[model.head_name]],
        }


def _share(parts: list[ParamSpec], tp: int, shards: int, ep: int) -> LayerWeights:
    def shard(some: list[ParamSpec], shards: int) -> int:
        shapes = (part.local_shape(tp, ep) for part in some)
        return sum(math.ceil(rows / shards) * math.prod(rest) for rows, *rest in shapes)

    matrices = [part for part in parts if part.dtype == "compute" and not part.per_expert]
    experts = [part for part in parts if part.dtype == "compute" and part.per_expert]
    small = [part for part in parts if part.dtype == "fp32"]
    return LayerWeights(
        matrices=[padded_shape(stacked, tp) for stacked in by_parameter(matrices).values()],
        matrix_shard=shard(matrices, shards) + shard(experts, shards // ep),
        small=shard(small, 1),
        small_shard=shard(small, shards),
        partial_shard=shard([part for part in parts if part.partial_gradient], shards),
        matrix_parts=len(matrices) + len(experts),
        small_parts=len(small),
        experts=shard(experts, 1),
        expert_shard=shard(experts, shards // ep) if ep > 1 else 0,
    )
