"""Record what a rank sends, and replay all ranks' records under NCCL's ordering rules."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Transfer(NamedTuple):
    kind: str  # allreduce, allgather, reduce_scatter, [uneven] alltoall, send or recv
    group: tuple[int, ...]
    peer: int | None
    nbytes: int  # of its largest tensor


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.batching = [], False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            kind = op._opname.removesuffix("_").removesuffix("_base").removeprefix("_")
            handle = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            group = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(handle)))
            peer = group[args[2]] if kind in ("send", "recv") else None
            nbytes = max(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
            if kind == "alltoall" and args[3]:  # uneven, so each rank has a size of its own
                kind, nbytes = "uneven alltoall", 0
            if not self.batching:
                self.launches.append([])
            self.launches[-1].append(Transfer(kind, group, peer, nbytes))
        else:
            assert op.namespace != "_c10d_functional", f"DTensor communicated by itself: {op}"
        return op(*args, **(kwargs or {}))


@contextmanager
def record():
    """Yield a list of launches. Each is a list of the transfers that were started together."""
    recorder, batch = _Recorder(), dist.batch_isend_irecv

    def as_one_launch(operations):
        recorder.launches.append([])
        with mock.patch.object(recorder, "batching", True):
            return batch(operations)

    with recorder, mock.patch.object(dist, "batch_isend_irecv", as_one_launch):
        yield recorder.launches


def transfers(launches, kind=None):
    return [t for launch in launches for t in launch if kind in (None, t.kind)]


def stuck_ranks(launches_by_rank):
    """The ranks that would wait for ever if no launch could start before the last had ended.

    Gloo buffers a send and moves on. NCCL does not, and this is the strictest it can be.
    """
    queues = [[list(launch) for launch in launches] for launches in launches_by_rank]

    def advance(rank):
        for ours in queues[rank][0]:
            if ours.peer is None:
                parties = dict.fromkeys(ours.group, ours)
            else:
                kind = "recv" if ours.kind == "send" else "send"
                parties = {rank: ours, ours.peer: ours._replace(kind=kind, peer=rank)}
            if all(queues[r] and theirs in queues[r][0] for r, theirs in parties.items()):
                for r, theirs in parties.items():
                    queues[r][0].remove(theirs)
                    if not queues[r][0]:
                        del queues[r][0]
                return True
        return False

    while any(queue and advance(rank) for rank, queue in enumerate(queues)):
        pass
    return [rank for rank, queue in enumerate(queues) if queue]
