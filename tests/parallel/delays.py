"""Collectives at their most awkward: each starts late, at random, and spoils its output meanwhile.

On a CPU, the result arrives only at the wait, which also checks that the buffers were left alone.
On a GPU the delay is on the device, so the kernels that come next really do run first.
"""

import random
import time
import weakref
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from mamba2_megatron.parallel import transfer
from tests.parallel.jobs import train


class _OnCpu:
    """Like a replayed graph, it knows where the buffers are and does not own them."""

    def __init__(self, collective, tensors, delay, faults):
        self.faults = faults
        self.copies = [t.clone() for t in tensors]
        tensors[0].fill_(torch.nan)
        self.left_as = [t.clone() for t in tensors]
        self.places = [(weakref.ref(t.untyped_storage()), t.storage_offset()) for t in tensors]
        time.sleep(delay / 1000)
        self.work = collective(*self.copies, async_op=True)

    def wait(self):
        self.work.wait()
        if any(storage() is None for storage, _ in self.places):
            self.faults.append("freed early")
            return
        pairs = zip(self.left_as, self.places, strict=True)
        now = [t.new_empty(0).set_(storage(), at, t.shape) for t, (storage, at) in pairs]
        for ours, before in zip(now, self.left_as, strict=True):
            if not torch.equal(ours.view(torch.uint8), before.view(torch.uint8)):
                self.faults.append("written early")
        now[0].copy_(self.copies[0])


def _on_gpu(collective, tensors, delay, stream):
    if len(tensors) > 1:
        tensors[0].fill_(torch.nan)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(delay * 2e6))  # cycles: up to a millisecond
        return collective(*tensors, async_op=True)


@contextmanager
def delayed(device):
    """Yield the list of faults, and that of the delays so far. Each rank draws its own."""
    faults, delays, draw = [], [], random.Random(dist.get_rank()).random
    stream = torch.cuda.Stream() if device == "cuda" else None

    def start(works, collective, *tensors):
        delays.append(delay := draw() ** 3)
        if stream is None:
            works.append(_OnCpu(collective, tensors, delay, faults))
        else:
            works.append(_on_gpu(collective, tensors, delay, stream))

    with mock.patch.object(transfer, "_start", start):
        yield faults, delays


@contextmanager
def planted(bug):
    """What the delays must bring to light."""
    cls = transfer.AsyncCollective
    start, wait, forgotten = cls.__init__, cls.wait, []

    def start_without_owning(self, *arguments):
        start(self, *arguments)
        self._tensors = ()

    if bug == "no wait":
        patch = mock.patch.object(cls, "wait", lambda self: forgotten.append(self))
    elif bug == "no owner":
        patch = mock.patch.object(cls, "__init__", start_without_owning)
    else:
        patch = mock.patch.object(cls, "wait", wait)
    with patch:
        yield
    for collective in forgotten:
        while collective._works:
            collective._works.pop().wait()


def train_with_delays(run, bug=None, **options):
    with delayed(run.device) as (faults, delays), planted(bug):
        report = train(run, **options)
    assert delays
    return report | {"faults": faults}
