"""Moving tensors without making the host wait."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# `run_eagerly(function, *tensors)` calls it on them, outside any CUDA graph that is being recorded.
RunEagerly = Callable[..., object]

# torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class AsyncCollective:
    """A collective that runs beside whatever is launched before its `wait`, also between graphs.

    Until then, nothing may read its output or write to any of its tensors. It owns them meanwhile,
    so that a graph being recorded cannot reuse their memory.

    Args:
        collective: is called as `collective(*tensors, async_op=True)`.
    """

    def __init__(
        self, run_eagerly: RunEagerly, collective: Callable[..., Any], *tensors: Tensor
    ) -> None:
        self._run_eagerly = run_eagerly
        self._tensors = tensors
        # A recording keeps its actions for good, so they share this list and never refer to self.
        self._works: list[dist.Work] = []
        run_eagerly(partial(_start, self._works, collective), *tensors)

    def wait(self) -> None:
        """On a GPU the stream waits, and the host goes on. Call it once, in the same pass."""
        self._run_eagerly(partial(_wait, self._works))
        self._tensors = ()


def _start(works: list[dist.Work], collective: Callable[..., Any], *tensors: Tensor) -> None:
    works.append(collective(*tensors, async_op=True))


def _wait(works: list[dist.Work]) -> None:
    works.pop().wait()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def start_reading(values: Tensor) -> Callable[[], list[Any]]:
    """Start a copy to the host. What this returns waits for it, and for no work queued after it."""
    if values.device.type != "cuda":
        return values.clone().tolist
    copy = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def read() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return read


def exchange(
    group: dist.ProcessGroup,
    *,
    send: tuple[Tensor, int] | None = None,
    receive: tuple[Tensor, int] | None = None,
) -> None:
    """`exchange_all`, for at most one of each."""
    exchange_all(group, [send] if send else [], [receive] if receive else [])


def exchange_all(
    group: dist.ProcessGroup, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]
) -> None:
    """Each is a tensor and a rank of `group`. Ranks off its ends are skipped.

    NCCL runs a rank's transfers in order, so two ranks that each sent and then received would
    deadlock. A batch runs them together.
    """
    operations = [
        dist.P2POp(operation, tensor, group=group, group_peer=peer)
        for operation, transfers in ((dist.isend, sends), (dist.irecv, receives))
        for tensor, peer in transfers
        if 0 <= peer < group.size()
    ]
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL needs every rank of a group to join its first operation, which `exchange` may not."""
    dist.all_reduce(torch.zeros(1, device=device), group=group)
