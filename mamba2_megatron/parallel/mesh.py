"""Which ranks work together."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.torch_internals import gloo_options


class Mesh:
    """The process groups of `ParallelConfig.axes`.

    An axis of one rank is None. Without a process group, this is the mesh of one process.

    Attributes:
        fsdp: the ranks that shard a weight, and those that replicate it.
        expert_pieces: the ranks that hold different pieces of a stack of experts: ep and tp.
        expert_fsdp: what ep leaves of `fsdp`, though it be one rank. None without ep.
    """

    def __init__(self, config: ParallelConfig, device_type: str = "cpu") -> None:
        self.config = config
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        axes = config.axes(self.world_size)
        self.dp_size = axes["dp"].ranks
        self.dp_rank = axes["dp"].place_of(self.rank)
        self.pp_rank = axes["pp"].place_of(self.rank)

        weights = _grid(
            device_type,
            pp=config.pp,
            replicate=axes["replicas"].ranks,
            shard=axes["shards"].ranks,
            tp=config.tp,
        )
        self.tp = _axes(weights, "tp")
        self.pp = _axes(weights, "pp")
        self.fsdp = _axes(weights, "replicate", "shard")
        self.cp = None
        if config.cp > 1:
            batches = _grid(device_type, rest=config.pp * self.dp_size, cp=config.cp, tp=config.tp)
            self.cp = _axes(batches, "cp")
        experts = None
        if config.ep > 1:
            experts = _grid(
                device_type,
                pp=config.pp,
                replicate=axes["replicas"].ranks,
                shard=axes["expert_shards"].ranks,
                ep=config.ep,
                tp=config.tp,
            )
        self.ep = _axes(experts, "ep")
        self.expert_pieces = _axes(experts, "ep", "tp")
        self.expert_fsdp = _axes(experts, "replicate", "shard")


def axis_size(grid: DeviceMesh | None, name: str) -> int:
    names = () if grid is None else grid.mesh_dim_names or ()
    return grid.size(names.index(name)) if grid is not None and name in names else 1


def _grid(device_type: str, **sizes: int) -> DeviceMesh | None:
    # FSDP reads a mesh by position, so these need a shard axis even if it has one rank.
    kept = {"shard"} if sizes.get("replicate", 1) > 1 or "ep" in sizes else set()
    axes = {name: size for name, size in sizes.items() if size > 1 or name in kept}
    if not axes:
        return None
    # gloo's sends keep the timeout that their group was made with, so it must be the world's now.
    # An axis of all the ranks uses the world's own group.
    overrides: dict[Any, Any] = {}
    if dist.get_backend() == "gloo":
        options = gloo_options()
        overrides = {name: options for name, size in axes.items() if size < dist.get_world_size()}
    return init_device_mesh(
        device_type, tuple(axes.values()), mesh_dim_names=tuple(axes), backend_override=overrides
    )


def _axes(grid: DeviceMesh | None, *names: str) -> DeviceMesh | None:
    if grid is None:
        return None
    present = tuple(name for name in names if name in (grid.mesh_dim_names or ()))
    return grid[present] if present else None
