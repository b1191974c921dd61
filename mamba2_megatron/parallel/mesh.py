"""Which ranks work together."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from mamba2_megatron.config.parallel import ParallelConfig


class Mesh:
    """The ranks as a grid (pp, dp, cp, tp). Neighbours share tp, the axis that talks most.

    An axis of one rank is None. Without a process group, this is the mesh of one process.
    """

    def __init__(self, config: ParallelConfig, device_type: str = "cpu") -> None:
        self.config = config
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        tp, cp, pp = config.tp, config.cp, config.pp
        self.dp_size = config.dp(self.world_size)
        self.dp_rank = self.rank // (cp * tp) % self.dp_size
        self.pp_rank = self.rank // (self.dp_size * cp * tp)

        # Weights see dp and cp as one axis, which is cut again into replicas of sharded weights.
        shards = config.shards(self.world_size)
        replicas = self.dp_size * cp // shards
        weights = _grid(device_type, pp=pp, replicate=replicas, shard=shards, tp=tp)
        self.tp = _axes(weights, "tp")
        self.pp = _axes(weights, "pp")
        self.fsdp = _axes(weights, "replicate", "shard")
        self.cp = None
        if cp > 1:
            self.cp = _axes(_grid(device_type, rest=pp * self.dp_size, cp=cp, tp=tp), "cp")


def _grid(device_type: str, **sizes: int) -> DeviceMesh | None:
    # FSDP reads a mesh by position, so replicas need a shard axis even if it has one rank.
    kept = {"shard"} if sizes.get("replicate", 1) > 1 else set()
    axes = {name: size for name, size in sizes.items() if size > 1 or name in kept}
    if not axes:
        return None
    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def _axes(grid: DeviceMesh | None, *names: str) -> DeviceMesh | None:
    if grid is None:
        return None
    present = tuple(name for name in names if name in (grid.mesh_dim_names or ()))
    return grid[present] if present else None
