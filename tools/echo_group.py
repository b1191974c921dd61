"""A process group of one real rank, whose peers all answer with what it sent.

torch's own fake group leaves results unwritten. A GPU draws less power on zeros and NaNs than on
real values, and so runs faster, which would flatter a timing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.model.cost import Collective


class Echo(NamedTuple):
    """One transfer, as this rank sees it."""

    collective: Collective
    size: int  # of the whole tensor, in bytes
    members: tuple[int, ...]  # the ranks of the job that take part
    place: int  # this rank's, among them
    sent: Tensor | None
    received: Tensor | None
    is_async: bool

    def answer(self) -> None:
        """Write what arrives."""
        sent, received, ranks = self.sent, self.received, len(self.members)
        if received is None or received is sent:
            return
        if sent is None or not sent.numel():
            received.normal_() if received.is_floating_point() else received.zero_()
        elif self.collective is Collective.ALL_GATHER:
            received.view(ranks, -1).copy_(sent.flatten().clone())  # FSDP's lies in `received`
        elif self.collective is Collective.REDUCE_SCATTER:
            received.view(-1).copy_(sent.view(ranks, -1)[self.place])
        elif received.shape == sent.shape:
            received.copy_(sent)
        else:  # uneven splits: as many of the rows that were sent as fit, over again
            times, left = divmod(len(received), len(sent))
            received[: times * len(sent)].view(times, *sent.shape).copy_(sent)
            received[times * len(sent) :].copy_(sent[:left])


Links = Callable[[Echo], dist.Work]  # starts a transfer


class Done(dist.Work):
    def wait(self, *_: object, **__: object) -> bool:
        return True


def free_links(echo: Echo) -> dist.Work:
    """The answer is there at once, for the cost of writing it."""
    echo.answer()
    return Done()


class EchoGroup(dist.ProcessGroup):
    def __init__(
        self, links: Links, _store: dist.Store, rank: int, size: int, _timeout: object
    ) -> None:
        super().__init__(rank, size)
        self._links = links

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]

    def getBackendName(self) -> str:
        return "echo"

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        [tensor] = tensors
        return self._start(Collective.ALL_REDUCE, tensor, tensor, options)

    def send(self, tensors: list[Tensor], peer: int, _tag: int) -> dist.Work:
        [tensor] = tensors
        return self._with_peer(peer, tensor.nbytes, sent=tensor)

    def recv(self, tensors: list[Tensor], peer: int, _tag: int) -> dist.Work:
        [tensor] = tensors
        return self._with_peer(peer, tensor.nbytes, received=tensor)

    def all_gather_single(self, whole: Tensor, share: Tensor, options: Any = None) -> dist.Work:
        return self._start(Collective.ALL_GATHER, share, whole, options)

    def reduce_scatter_single(self, share: Tensor, whole: Tensor, options: Any = None) -> dist.Work:
        return self._start(Collective.REDUCE_SCATTER, whole, share, options)

    def all_to_all_single(
        self, received: Tensor, sent: Tensor, _from: object, _to: object, options: Any = None
    ) -> dist.Work:
        return self._start(Collective.ALL_TO_ALL, sent, received, options)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    @cached_property
    def _members(self) -> tuple[int, ...]:
        return tuple(dist.get_process_group_ranks(self))

    def _start(self, kind: Collective, sent: Tensor, received: Tensor, options: Any) -> dist.Work:
        size = max(sent.nbytes, received.nbytes)
        is_async = options is None or options.asyncOp
        return self._links(Echo(kind, size, self._members, self.rank(), sent, received, is_async))

    def _with_peer(
        self, peer: int, size: int, sent: Tensor | None = None, received: Tensor | None = None
    ) -> dist.Work:
        pair = self._members[self.rank()], self._members[peer]
        return self._links(Echo(Collective.SEND, size, pair, 0, sent, received, is_async=True))


@contextmanager
def as_rank(rank: int, ranks: int, links: Links = free_links) -> Iterator[None]:
    dist.Backend.register_backend("echo", partial(EchoGroup, links), devices=["cpu", "cuda"])
    dist.init_process_group("echo", rank=rank, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
