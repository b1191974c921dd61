"""What an update costs, for the planner."""

import math
from typing import NamedTuple

from mamba2_megatron.config.training import OptimConfig
from mamba2_megatron.model.cost import FP32, Collective, Transfer
from mamba2_megatron.optim.dealing import Grid, Job, Shape
from mamba2_megatron.optim.groups import by_group
from mamba2_megatron.optim.kind import MatrixKind, OptimizerKind
from mamba2_megatron.parallel.param_spec import ParamSpec


class OptimizerCosts(NamedTuple):
    """Each is the mean over a model's parameters."""

    state_bytes: float  # beside the master weight
    bytes_moved: float  # by an update


class WholeTensorCosts(NamedTuple):
    """Of a step's work on whole tensors, taking the longest job of each round."""

    flops: float
    scratch_bytes: int
    transfers: list[Transfer]


def optimizer_costs(specs: list[ParamSpec], config: OptimConfig) -> OptimizerCosts:
    state_bytes = bytes_moved = 0.0
    for (kind, _), some in by_group(specs, config).items():
        state_bytes += sum(_state_bytes(kind, spec.shape) for spec in some)
        bytes_moved += sum(kind.update_cost(spec.shape).bytes_moved for spec in some)
    count = sum(math.prod(spec.shape) for spec in specs)
    return OptimizerCosts(state_bytes / count, bytes_moved / count)


def whole_tensor_costs(specs: list[ParamSpec], config: OptimConfig, grid: Grid) -> WholeTensorCosts:
    """`specs` are those of one pipeline rank. An elementwise kind has none of these costs."""
    flops, scratch, uneven_state = 0.0, 0.0, 0.0
    transfers: list[Transfer] = []
    for (kind, _), some in by_group(specs, config).items():
        for jobs in [] if kind.elementwise else kind.plan_rounds(some, grid):
            flops += max(len(j.items) * kind.update_cost(j.placement.shape).flops for j in jobs)
            scratch = max(scratch, _scratch_bytes(kind, jobs, grid))
            transfers += _transfers(kind, jobs, grid)
            if not isinstance(kind, MatrixKind):  # an owner may have more than its even share
                states = [len(job.items) * _state_bytes(kind, job.placement.shape) for job in jobs]
                uneven_state += max(states) - sum(states) / grid.holders
    return WholeTensorCosts(flops, round(scratch + max(uneven_state, 0)), transfers)


def _state_bytes(kind: OptimizerKind, shape: Shape) -> int:
    return FP32 * sum(map(math.prod, kind.state_shapes(shape).values()))


def _sizes(kind: OptimizerKind, jobs: list[Job], grid: Grid) -> tuple[int, int]:
    """The bytes of the largest job, and of a holder's pieces of all, with the replicas' padding."""
    itemsize = kind.matrix_dtype.itemsize if isinstance(kind, MatrixKind) else FP32
    sizes = [itemsize * math.prod(job.shape) for job in jobs]
    longest_row = max(sum(sizes[replica :: grid.replicas]) for replica in range(grid.replicas))
    return max(sizes), grid.replicas * longest_row // grid.holders


def _scratch_bytes(kind: OptimizerKind, jobs: list[Job], grid: Grid) -> float:
    own = max(len(job.items) * kind.update_cost(job.placement.shape).scratch_bytes for job in jobs)
    if not kind.is_dealt(grid):
        return own
    batch, pieces = _sizes(kind, jobs, grid)
    in_transit = (grid.holders > 1) * batch + (grid.ranks > 1) * pieces
    return (1 if isinstance(kind, MatrixKind) else 2) * batch + max(own, in_transit)


def _transfers(kind: OptimizerKind, jobs: list[Job], grid: Grid) -> list[Transfer]:
    batch, pieces = _sizes(kind, jobs, grid)
    exchange = Transfer("shards" if grid.shards > 1 else "tp", Collective.ALL_TO_ALL, batch)
    exchanges = (grid.holders > 1) * (2 if isinstance(kind, MatrixKind) else 3)
    spread = Transfer("replicas", Collective.ALL_GATHER, pieces)
    return [exchange] * exchanges + [spread] * (grid.replicas > 1)
