"""A process group of one real rank, whose peers all answer with what it sent.

torch's own fake group leaves results unwritten. A GPU draws less power on zeros and NaNs than on
real values, and so runs faster, which would flatter a timing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor


class _Done(dist.Work):
    def wait(self, *_: object) -> bool:
        return True


class EchoGroup(dist.ProcessGroup):
    def __init__(self, _store: dist.Store, rank: int, size: int, _timeout: object) -> None:
        super().__init__(rank, size)

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self) -> str:
        return "echo"

    def allreduce(self, *_: object) -> _Done:
        return _Done()

    send = allreduce

    def recv(self, tensors: list[Tensor], *_: object) -> _Done:
        for tensor in tensors:
            tensor.normal_()
        return _Done()

    def all_gather_single(self, whole: Tensor, share: Tensor, *_: object) -> _Done:
        whole.view(self.size(), -1).copy_(share.flatten().clone())  # FSDP's lies inside `whole`
        return _Done()

    def reduce_scatter_single(self, share: Tensor, whole: Tensor, *_: object) -> _Done:
        share.view(-1).copy_(whole.view(self.size(), -1)[self.rank()])
        return _Done()

    def all_to_all_single(self, received: Tensor, sent: Tensor, *_: object) -> _Done:
        if received.shape == sent.shape:
            received.copy_(sent)
        elif len(sent):  # flat, with uneven splits: as much of what was sent as fits, over again
            times, left = divmod(len(received), len(sent))
            received[: times * len(sent)].view(times, len(sent)).copy_(sent)
            received[times * len(sent) :].copy_(sent[:left])
        else:
            received.normal_()
        return _Done()

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single


dist.Backend.register_backend("echo", EchoGroup, devices=["cpu", "cuda"])


@contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("echo", rank=rank, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
