"""One layout of one run: the sizes that a rank sees, and what each pipeline rank holds."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from mamba2_megatron.config.schema import Choices, Config
from mamba2_megatron.estimation import EMBEDDING, ENDS, HEAD
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.layers import Bucket, Layers
from mamba2_megatron.model.cost import FP32, LayerCost, LocalShape
from mamba2_megatron.optim.costs import WholeTensorCosts
from mamba2_megatron.optim.dealing import Grid


class Buckets(NamedTuple):
    """A rank's matrices, as `ShardedWeights` divides them. The small weights are one more."""

    outer: list[Bucket]  # gathered as the step opens, and reduced as it ends
    layers: list[Bucket]  # if kept gathered, without the first, which is among the outer ones
    head: list[Bucket]  # if its transfers, one of each a step, can hide behind layers


class Held(NamedTuple):
    """A rank's weights in all: in elements, but for the two counts of stored tensors."""

    blocks: int  # the working copies of its layers' matrices, were they all gathered
    largest_block: int
    one_block_of_each_kind: int
    ends: int
    largest_end: int
    small: int
    block_shard: int  # its share of the masters: of those matrices,
    small_shard: int  # of the small weights,
    shard: int  # and of everything
    small_parts: int
    parts: int


@dataclass(frozen=True)
class Rank:
    """All the ranks at one place of the pipeline, which are alike."""

    index: int
    stages: list[Counter[str]]  # the layers of each, by kind
    layers: Counter[str]  # of all of them together
    last_kinds: set[str]  # of the layers that end its stages
    ends: list[str]  # the ends whose matrices it holds. A tied matrix counts once
    residuals_sent: int  # for each micro-batch, forward and backward. It receives as many
    held: Held
    buckets: Buckets
    whole_tensors: WholeTensorCosts  # of an optimizer that needs them

    @property
    def blocks(self) -> dict[str, int]:
        """Its layers without the two ends."""
        return {kind: count for kind, count in self.layers.items() if kind not in ENDS}


class Workload:
    """`config` has its micro-batch and its recomputation chosen.

    Args:
        document_length: with `data.reset_at_documents`, the length of the document around the
            average token. By default a whole sequence.
    """

    def __init__(
        self,
        config: Config,
        gpus: int,
        cluster: Cluster,
        document_length: float | None = None,
        layers: Layers | None = None,
    ) -> None:
        model, layout, train = config.model, config.parallel, config.train
        assert train.micro_batch
        self.config, self.model, self.layout = config, model, layout
        self.gpus = gpus
        self.cluster = cluster
        self.document_length = document_length
        self.layers = layers or Layers(config)

        self.dp, self.shards = layout.dp(gpus), layout.shards(gpus)
        self.axes = layout.axes(gpus)
        self.replicas = self.axes["replicas"].ranks
        self.uses_fsdp = self.dp * layout.cp > 1
        self.has_keep_gathered = self.uses_fsdp and layout.engine == "torch"  # or it is moot
        self.keep_gathered = not (self.has_keep_gathered and layout.keep_gathered is False)
        self.sp = layout.sp and layout.tp > 1
        self.weights = self.layers.weights(layout.tp, self.sp, self.shards, layout.ep)

        self.recompute = train.recompute
        self.fp8 = train.precision == "fp8"
        self.itemsize = FP32 if train.precision == "fp32" else 2  # of activations and weights
        self.packed = config.data.reset_at_documents
        self.micro_batch = train.micro_batch
        self.micro_batches = train.global_batch // (self.dp * self.micro_batch)
        self.shape = LocalShape(
            micro_batch=self.micro_batch,
            seq_len=config.data.seq_len,
            d_model=model.d_model,
            tp=layout.tp,
            cp=layout.cp,
            sp=self.sp,
            itemsize=self.itemsize,
            fp8=self.fp8,
            recompute=self.recompute,
            document_length=(document_length or config.data.seq_len) if self.packed else None,
            matrices=[],
            ep=layout.ep,
        )
        self.tokens = self.shape.tokens  # in a micro-batch, inside a layer
        self.residual = self.shape.residual  # elements
        self.tp_overlaps = layout.overlaps(self.shape.column * model.d_model)
        self.tp_chunks = layout.chunks(self.shape.column * model.d_model)

        self.without_cost: list[str] = []  # the letters of the kinds whose cost is a guess
        self.costs = {kind: self._layer_cost(kind) for kind in self.layers.letters}
        has_graphs = train.cuda_graphs and (layout.engine == "torch" or layout.zero < 3)
        self.replays = has_graphs and model.can_replay(train.precision, self.packed)

    @cached_property
    def ranks(self) -> list[Rank]:
        return [self._rank(index) for index in range(self.layout.pp)]

    @property
    def is_rough(self) -> bool:
        """If so, its memory is good only for a cautious default, and its time for nothing."""
        return bool(self.without_cost) or self.layout.engine != "torch"

    def with_choices(self, choices: Choices) -> "Workload":
        config = self.config.with_choices(choices)
        work = Workload(config, self.gpus, self.cluster, self.document_length, self.layers)
        if work.keep_gathered == self.keep_gathered:  # the only choice that the ranks depend on
            work.ranks = self.ranks
        return work

    def is_fp8(self, kind: str) -> bool:
        return kind in self.layers.fp8_kinds

    def saves_fp8(self, kind: str) -> bool:
        """Whether a layer's projections save their input as FP8, rather than cast it again."""
        return self.is_fp8(kind) and not self.costs[kind].recasts_inputs

    def takes_chunks(self, kind: str) -> bool:
        """If so, the next layer's norm finishes its output, and no recomputation repeats that."""
        has_chunks = self.sp and self.tp_chunks > 1
        return has_chunks and self.layers.takes_chunks[self.layers.letters[kind]]

    def recomputes_output(self, kind: str) -> bool:
        """Full recomputation stops at the last op that saves a tensor."""
        return self.costs[kind].sums_scalars and not self.takes_chunks(kind)

    def _layer_cost(self, kind: str) -> LayerCost:
        letter = self.layers.letters[kind]
        shape = replace(self.shape, fp8=self.is_fp8(kind), matrices=self.weights[kind].matrices)
        if cost := self.layers.by_letter[letter].cost(shape):
            return cost
        self.without_cost.append(letter)
        # What enters and leaves its linear layers, three times over, as a layer that is written
        # in plain PyTorch saves much more than a fused one.
        widths = sum(sum(matrix[-2:]) for matrix in shape.matrices) or 4 * shape.d_model
        saved = 3 * shape.column * widths
        return LayerCost(saved, scratch=saved, ops=())

    def _rank(self, index: int) -> Rank:
        pp = self.layout.pp
        stages = self.layers.stages(pp * self.layout.interleave)[index::pp]
        layers = stages[0] if len(stages) == 1 else sum(stages, Counter())
        ends = [end for end in ENDS if end in layers][: 1 if self.model.tie_embeddings else 2]
        sent = 2 * len(stages) - (EMBEDDING in layers) - (HEAD in layers)
        grid = Grid(self.replicas, self.shards, self.layout.tp, self.layout.ep)
        whole_tensors = self.layers.whole_tensors(index, pp, self.layout.interleave, grid)
        held, buckets = self._held(layers, ends), self._buckets(index, layers, ends)
        last_kinds = self.layers.last_kinds(index, pp, self.layout.interleave)
        return Rank(index, stages, layers, last_kinds, ends, sent, held, buckets, whole_tensors)

    def _buckets(self, index: int, layers: Counter[str], ends: list[str]) -> Buckets:
        blocks = [self.weights[kind].bucket for kind in layers.elements() if kind not in ENDS]
        outer = [self.weights[end].bucket for end in ends]
        head = [outer.pop()] if blocks and HEAD in ends and not self.model.tie_embeddings else []
        if not (blocks and self.keep_gathered):
            return Buckets(outer, blocks, head)
        layout, stages = self.layout, self.layout.pp * self.layout.interleave
        first, *rest = chain.from_iterable(
            self.layers.buckets(stage, stages, layout.tp, self.sp, self.shards, layout.ep)
            for stage in range(index, stages, layout.pp)
        )
        return Buckets([sum(outer, first)], rest, head)

    def _held(self, layers: Counter[str], ends: list[str]) -> Held:
        every = [(self.weights[kind], n) for kind, n in layers.items()]
        blocks = [(self.weights[kind], n) for kind, n in layers.items() if kind not in ENDS]
        sizes = {self.layers.letters[k]: self.weights[k].size for k in layers if k not in ENDS}
        at_ends = [self.weights[end] for end in ends]
        block_shard = sum(n * weights.matrix_shard for weights, n in blocks)
        small_shard = sum(n * weights.small_shard for weights, n in every)
        small_parts = sum(n * weights.small_parts for weights, n in every)
        return Held(
            blocks=sum(n * weights.size for weights, n in blocks),
            largest_block=max((weights.size for weights, _ in blocks), default=0),
            one_block_of_each_kind=sum(sizes.values()),
            ends=sum(weights.size for weights in at_ends),
            largest_end=max((weights.size for weights in at_ends), default=0),
            small=sum(n * weights.small for weights, n in every),
            block_shard=block_shard,
            small_shard=small_shard,
            shard=block_shard + small_shard + sum(weights.matrix_shard for weights in at_ends),
            small_parts=small_parts,
            parts=small_parts + len(ends) + sum(n * weights.matrix_parts for weights, n in blocks),
        )
