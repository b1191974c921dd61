"""A rank's memory at the fullest moment of a step."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from mamba2_megatron.estimation import EMBEDDING, HEAD, hardware
from mamba2_megatron.estimation.activations import Activations, activations
from mamba2_megatron.estimation.in_flight import in_flight
from mamba2_megatron.estimation.workload import Rank, Workload
from mamba2_megatron.model.cost import FP32

# Fitted on an H100: under tp, the allocator holds this many idle tensors of the shape (b, T, d).
TP_IDLE_ACTIVATIONS = 14


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    state: int  # the master weights and the optimizer's state
    working_copies: int
    gradients: int
    activations: int
    buffers: int  # the kernels' scratch, the logits, and whatever is being sent or received
    idle: int  # torch's allocator holds this for other moments
    runtime: int  # outside torch's allocator

    @property
    def allocated(self) -> int:
        """As `torch.cuda.max_memory_allocated` counts."""
        return self.state + self.working_copies + self.gradients + self.activations + self.buffers

    @property
    def reserved(self) -> int:
        """As `torch.cuda.max_memory_reserved` counts."""
        return self.allocated + self.idle

    @property
    def total(self) -> int:
        return self.reserved + self.runtime


class _Moment(NamedTuple):
    """The bytes that come and go during a step."""

    activations: int
    buffers: int
    reduced: int  # FSDP's shards of the gradients, which appear as each is first reduced


def memory_by_rank(work: Workload) -> list[Memory]:
    by_kind = activations(work)
    by_rank = [_memory(work, rank, by_kind) for rank in work.ranks]
    return by_rank if work.layout.engine == "torch" else [_under_zero(work, *by_rank)]


def _under_zero(work: Workload, ours: Memory) -> Memory:
    """Roughly: the same activations, and the weights as DeepSpeed's stages divide them."""
    held, stage = work.ranks[0].held, work.layout.zero
    whole = held.blocks + held.ends + held.small
    # The update reads a copy of the shard's gradients.
    state = 0 if work.layout.offload_optimizer else ours.state + FP32 * held.shard
    in_passing = (work.itemsize + 2 * FP32) * max(held.largest_end, held.largest_block)
    return replace(
        ours,
        state=state,
        working_copies=work.itemsize * (held.shard if stage == 3 else whole),
        gradients=(work.itemsize + FP32) * (whole if stage == 1 else held.shard) + in_passing,
        idle=ours.idle + (hardware.ZERO_3_LIVE_BYTES if stage == 3 else 0),
    )


def _memory(work: Workload, rank: Rank, by_kind: dict[str, Activations]) -> Memory:
    held = rank.held
    blocks = held.blocks if work.keep_gathered else held.one_block_of_each_kind
    copies = work.itemsize * (blocks + held.ends) + FP32 * held.small
    for kind in work.layers.fp8_kinds & rank.blocks.keys():  # by rows and by columns
        copies += 2 * work.weights[kind].linears * (rank.blocks[kind] if work.keep_gathered else 1)
    moments = _moments(work, rank, by_kind)
    peak, closing = max(moments, key=sum), moments[-1]
    gradients = FP32 * (blocks + held.ends + held.small) + peak.reduced
    # One buffer for each residual in flight, one for gradients, and what is being sent.
    received = in_flight(work, rank).receive_buffers
    pipeline = FP32 * work.residual * (received + 2 * (rank.residuals_sent > 0))
    buffers = peak.buffers + pipeline + hardware.WORKSPACE_BYTES
    state = round((FP32 + work.layers.optimizer.state_bytes) * held.shard)
    tensors = state, copies, gradients, peak.activations, buffers

    # The allocator lends no stream's memory to another, nor a CUDA graph's to anything, and it
    # cannot join freed blocks into one as large as an end's gradient.
    fragmented = work.uses_fsdp and work.replays
    slack = hardware.FRAGMENTED_SLACK if fragmented else hardware.ALLOCATOR_SLACK
    idle = int(slack * sum(tensors))
    idle += max(closing.buffers, _validation(work, by_kind) if work.replays else 0)
    idle = max(idle, _left_by_transfers(work, rank)) + closing.reduced - peak.reduced
    axes = work.layout.tp, work.layout.cp, work.layout.pp, work.shards, work.replicas
    # An optimizer that needs whole tensors has one more, across tp and the shards.
    across_both = bool(rank.whole_tensors.transfers) and min(work.layout.tp, work.shards) > 1
    communicators = sum(n > 1 for n in axes) + across_both
    communicators += (work.layout.ep > 1) + (1 < work.layout.ep < work.shards)
    runtime = hardware.RUNTIME_BYTES + hardware.COMMUNICATOR_BYTES * communicators
    if work.replays:
        recorded = work.micro_batches if work.layout.pp > 1 else 1
        runtime += hardware.GRAPH_BYTES * recorded * rank.layers.total()
    return Memory(*tensors, idle, runtime)


def _left_by_transfers(work: Workload, rank: Rank) -> int:
    """Idle blocks, which do not shrink with the model's depth as the allocator's slack does."""
    if not work.replays:
        return 0
    idle = 0
    if work.uses_fsdp:  # a bucket as it arrived and as FSDP unpacks it, the next, and a reduction
        idle += (3 * work.itemsize + FP32) * max(bucket.size for bucket in chain(*rank.buckets))
    if work.layout.tp > 1:
        idle += TP_IDLE_ACTIVATIONS * work.shape.column * work.model.d_model
    return idle


def _moments(work: Workload, rank: Rank, by_kind: dict[str, Activations]) -> list[_Moment]:
    """As a backward pass begins, as it ends, and as the step closes. Any can be the fullest."""
    held, per_reduced = rank.held, FP32 if work.uses_fsdp else 0
    outer, layers, head = (max((b.size for b in some), default=0) for some in rank.buckets)
    leaving = per_reduced * layers  # FSDP keeps the last reduction's input
    of_blocks = per_reduced * held.block_shard
    of_earlier_passes = 0 if work.keep_gathered or work.micro_batches == 1 else of_blocks

    saved = _most_saved(work, rank, by_kind)
    # A stage's last layer has freed what it saved by the time that any other needs its scratch.
    freed = min((by_kind[kind].saved for kind in rank.last_kinds), default=0)
    needs = (by_kind[kind].scratch - freed * (kind not in rank.last_kinds) for kind in rank.blocks)
    scratch = max(needs, default=0)
    scratch += max(leaving, per_reduced * head)
    if not work.keep_gathered:  # the next layer is arriving
        scratch += work.itemsize * layers
    if HEAD in rank.layers:  # what it saves is gone before a layer's backward pass begins
        beside_the_loss = 0 if work.keep_gathered or work.micro_batches == 1 else leaving
        scratch = max(by_kind[HEAD].scratch + beside_the_loss, scratch - by_kind[HEAD].saved)

    others_saved = saved - _saved(work, rank.stages[0], by_kind)
    embedding = by_kind[EMBEDDING].scratch if EMBEDDING in rank.layers else 0
    closing = max(per_reduced * outer, rank.whole_tensors.scratch_bytes)
    return [
        _Moment(saved, scratch, of_earlier_passes),
        _Moment(
            others_saved, embedding + leaving, of_earlier_passes if others_saved else of_blocks
        ),
        _Moment(0, closing, per_reduced * held.shard),
    ]


def _saved(work: Workload, stage: dict[str, int], by_kind: dict[str, Activations]) -> int:
    """By one micro-batch. An input that is saved lies in a receive buffer."""
    received = EMBEDDING not in stage and work.recompute == "full"
    layers = sum(count * by_kind[kind].saved for kind, count in stage.items())
    return layers - received * FP32 * work.residual


def _most_saved(work: Workload, rank: Rank, by_kind: dict[str, Activations]) -> int:
    sizes = [_saved(work, stage, by_kind) for stage in rank.stages]
    return int((in_flight(work, rank).counts @ sizes).max())


def _validation(work: Workload, by_kind: dict[str, Activations]) -> int:
    """It saves nothing, so it needs about one layer's worth."""
    if not work.config.has_forward_only_passes:
        return 0
    return max(layer.saved + layer.scratch for kind, layer in by_kind.items() if kind != EMBEDDING)
