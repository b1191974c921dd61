"""A rank's memory at the fullest moment of a step."""

from dataclasses import dataclass
from itertools import accumulate

from mamba2_megatron.planning import EMBEDDING, HEAD, hardware
from mamba2_megatron.planning.activations import Activations, activations
from mamba2_megatron.planning.workload import FP32, Rank, Workload


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    state: int  # the master weights and AdamW's two moments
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


def memory_by_rank(work: Workload) -> list[Memory]:
    by_kind = activations(work)
    return [_memory(work, rank, by_kind) for rank in work.ranks]


def _memory(work: Workload, rank: Rank, by_kind: dict[str, Activations]) -> Memory:
    weights, blocks = work.weights, rank.blocks
    small = sum(count * weights[kind].small for kind, count in rank.layers.items())
    ends = sum(weights[end].size for end in rank.ends)
    largest_block = max((weights[kind].size for kind in blocks), default=0)
    gathered = work.working_matrices(rank) - ends if work.keep_gathered else largest_block
    block_shard = sum(count * weights[kind].matrix_shard for kind, count in blocks.items())
    shard = block_shard + sum(weights[end].matrix_shard for end in rank.ends)
    shard += sum(count * weights[kind].small_shard for kind, count in rank.layers.items())

    copies = work.itemsize * (gathered + ends) + FP32 * small + (2 * gathered if work.fp8 else 0)
    gradients = FP32 * (gathered + ends + small)
    # FSDP's shards of the gradients appear as each layer is first reduced, beside the rest.
    of_blocks, reduced = (FP32 * block_shard, FP32 * shard) if work.uses_fsdp else (0, 0)
    early = 0 if work.keep_gathered or work.micro_batches == 1 else of_blocks
    leaving = FP32 * largest_block if work.uses_fsdp else 0  # the last reduction's input
    streaming = 0 if work.keep_gathered else leaving + work.itemsize * largest_block
    # torch's schedules keep a buffer for everything that a step will receive.
    pipeline = FP32 * work.residual * rank.residuals_sent * work.micro_batches

    # Three moments compete, as (activations, buffers, shards of gradients).
    saved = _most_saved(work, rank, by_kind)
    scratch = max((by_kind[kind].scratch for kind in blocks), default=0)
    if HEAD in rank.layers:  # what it saves is gone before a layer's backward pass begins
        scratch = max(by_kind[HEAD].scratch, scratch - by_kind[HEAD].saved)
    turning = saved, scratch + streaming, early
    embedding = by_kind[EMBEDDING].scratch if EMBEDDING in rank.layers else 0
    others_saved = saved - _saved(work, rank.stages[0], by_kind)
    returning = others_saved, embedding + leaving, early if others_saved else of_blocks
    largest_end = max((weights[end].size for end in rank.ends), default=0)
    closing = 0, FP32 * largest_end if work.uses_fsdp else 0, reduced
    saved, buffers, shards = max(turning, returning, closing, key=sum)

    state, buffers = 3 * FP32 * shard, buffers + pipeline + hardware.WORKSPACE_BYTES
    allocated = state + copies + gradients + shards + saved + buffers
    # The allocator does not lend one stream's memory to another, nor a CUDA graph's to anything.
    idle = reduced - shards + int(hardware.ALLOCATOR_SLACK * allocated)
    if work.replays:
        idle += max(closing[1], _validation(work, by_kind))
    axes = work.layout.tp, work.layout.cp, work.layout.pp, work.shards, work.replicas
    runtime = hardware.RUNTIME_BYTES + hardware.COMMUNICATOR_BYTES * sum(n > 1 for n in axes)
    return Memory(state, copies, gradients + shards, saved, buffers, idle, runtime)


def _saved(work: Workload, stage: dict[str, int], by_kind: dict[str, Activations]) -> int:
    """By one micro-batch, with the stage's output. A saved input is in a receive buffer."""
    residuals = (HEAD not in stage) - (EMBEDDING not in stage and work.recompute == "full")
    layers = sum(count * by_kind[kind].saved for kind, count in stage.items())
    return layers + residuals * FP32 * work.residual


def _most_saved(work: Workload, rank: Rank, by_kind: dict[str, Activations]) -> int:
    """Follow the schedule: some forward passes, and then one of each kind in turn."""
    pp, stages = work.layout.pp, len(rank.stages)
    sizes = [_saved(work, stage, by_kind) for stage in rank.stages]
    later_ranks = pp - 1 - rank.index
    if stages == 1:
        return sizes[0] * (later_ranks + 1)
    # Each stage takes pp micro-batches in its turn, so the order repeats after pp x stages passes.
    warm_up = (stages - 1) * pp + 2 * later_ranks
    passes = range(min(warm_up + pp * stages, work.micro_batches * stages))
    freed = [0] * (warm_up + 1) + [sizes[-1 - n // pp % stages] for n in passes]
    return max(accumulate(sizes[n // pp % stages] - freed[n] for n in passes))


def _validation(work: Workload, by_kind: dict[str, Activations]) -> int:
    """It saves nothing, so it needs about one layer's worth."""
    if not work.config.train.valid_every:
        return 0
    return max(layer.saved + layer.scratch for kind, layer in by_kind.items() if kind != EMBEDDING)
