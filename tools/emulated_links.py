"""The links of a cluster, emulated on one GPU. Run this to compare them with their table.

A transfer is a kernel that moves its bytes through the GPU's memory, and holds some multiprocessors
for the time that estimation/links.py gives it. It meets the streams as torch's NCCL group does.
Transfers queue on the link that limits them: NVLink, or the network if they leave the node.

The peers are never late, and a transfer across nodes takes nothing from NVLink.
"""

import os
import statistics
import sys
from collections import defaultdict
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from echo_group import Done, Echo, free_links
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from mamba2_megatron.estimation import links
from mamba2_megatron.estimation.hardware import Cluster
from mamba2_megatron.estimation.links import Span, channels, transfer_seconds
from mamba2_megatron.model.cost import Collective

BLOCK = 2**15  # 4-byte words that a channel moves at a time. They fill its registers
LAUNCH_SECONDS = 2e-6  # of a measured time, which pass before and after the kernel


@triton.jit(do_not_specialize=["rows", "source_step", "target_step", "only_row", "nanoseconds"])
def emulated_transfer(
    source: tl.tensor,
    target: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    source_step: tl.tensor,
    target_step: tl.tensor,
    only_row: tl.tensor,
    nanoseconds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy `rows` rows at an even pace. A step is 1, or 0 to use one row for all.

    With `only_row` not negative, the others are read and not written.
    """
    start = globaltimer()
    blocks_in_row = tl.cdiv(width, BLOCK)
    blocks = rows * blocks_in_row
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        due = nanoseconds.to(tl.int64) * (block - tl.program_id(0)) // blocks
        while globaltimer() - start < due:
            pass
        row = (block // blocks_in_row).to(tl.int64)
        columns = block % blocks_in_row * BLOCK + tl.arange(0, BLOCK)
        inside = columns < width
        words = tl.load(source + row * source_step * width + columns, inside)
        is_written = (only_row < 0) | (row == only_row)
        tl.store(target + row * target_step * width + columns, words, inside & is_written)
    while globaltimer() - start < nanoseconds:
        pass


class _Pending(dist.Work):
    def __init__(self, done: torch.cuda.Event, echo: Echo) -> None:
        super().__init__()
        self._done = done
        self._echo: Echo | None = echo  # so that the allocator does not lend its tensors yet

    def wait(self, *_: object, **__: object) -> bool:
        self._done.wait()
        self._echo = None
        return True


class EmulatedLinks:
    """For `as_rank`. While `are_free`, which may change between steps, they take no time."""

    def __init__(self, cluster: Cluster) -> None:
        self.are_free = False
        self._cluster = cluster
        priority = -1 if os.environ.get("TORCH_NCCL_HIGH_PRIORITY") == "1" else 0
        new_stream = partial(torch.cuda.Stream, priority=priority)
        self._streams: dict[object, torch.cuda.Stream] = defaultdict(new_stream)
        self._last_done: dict[object, torch.cuda.Event] = {}  # on each link, in each direction
        self._spans: dict[tuple[int, ...], Span] = {}

    def __call__(self, echo: Echo) -> dist.Work:
        tensor = echo.received if echo.sent is None else echo.sent
        assert tensor is not None
        if len(echo.members) == 1 or not tensor.is_cuda:
            return free_links(echo)
        if self.are_free:
            if echo.collective is not Collective.ALL_GATHER:
                return free_links(echo)
            # torch is slow to repeat a row, which would flatter the emulated links.
            _launch(echo, 0, torch.cuda.get_device_properties().multi_processor_count)
            return Done()
        span = self.span(echo)
        ways = ("out",) * (echo.sent is not None) + ("in",) * (echo.received is not None)
        lanes = [(span.leaves_the_node, way) for way in ways]
        stream = torch.cuda.current_stream()
        if echo.is_async:
            ready, stream = stream.record_event(), self._streams[echo.members, ways]
            stream.wait_event(ready)
        for earlier in {self._last_done[lane] for lane in lanes if lane in self._last_done}:
            stream.wait_event(earlier)
        with torch.cuda.stream(stream):
            seconds = transfer_seconds(self._cluster, echo.collective, echo.size, span)
            _launch(echo, seconds, channels(span, echo.size))
        done = stream.record_event()
        self._last_done |= dict.fromkeys(lanes, done)
        return _Pending(done, echo)

    def span(self, echo: Echo) -> Span:
        if echo.members not in self._spans:
            nodes = [member // self._cluster.gpus_per_node for member in echo.members]
            self._spans[echo.members] = Span(len(nodes), nodes.count(nodes[echo.place]))
        return self._spans[echo.members]


def _launch(echo: Echo, seconds: float, blocks: int) -> None:
    """The kernel writes the answer where it can. Otherwise torch does so first."""
    gathers = echo.collective is Collective.ALL_GATHER
    scatters = echo.collective is Collective.REDUCE_SCATTER
    rows = len(echo.members) if gathers or scatters else 1
    width = echo.size // rows
    tensors = [t for t in (echo.sent, echo.received) if t is not None]
    source, target = tensors[0], tensors[-1]
    if echo.sent is None or (rows == 1 and source.nbytes != target.nbytes):
        echo.answer()
        source = target = max(tensors, key=Tensor.numel)
    if width % 64 or not all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in tensors):
        echo.answer()
        width = 0
    emulated_transfer[(blocks,)](
        *(triton.reinterpret(t, tl.int32) for t in (source, target)),
        width // 4,
        rows,
        int(not gathers),
        int(not scatters),
        echo.place if scatters else -1,
        round(1e9 * (seconds - LAUNCH_SECONDS)),
        BLOCK,
        num_warps=32,
    )


def measure(emulated: EmulatedLinks, collective: Collective, ranks: int, size: int) -> float:
    """The seconds of one transfer, from a few in a row. Its answer must be the free links'."""
    whole = torch.randn(size // 4, device="cuda")
    share = whole[: len(whole) // ranks].clone()
    sent, received = {
        Collective.ALL_GATHER: (share, whole),
        Collective.REDUCE_SCATTER: (whole, share),
        Collective.ALL_REDUCE: (whole, whole),
        Collective.ALL_TO_ALL: (whole, torch.empty_like(whole)),
    }[collective]
    echo = Echo(collective, size, tuple(range(ranks)), ranks - 1, sent, received, is_async=False)
    expected = echo._replace(received=received.clone())
    expected.answer()

    repeats = 5
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _launch(echo._replace(size=0), 2e-3, 1)  # so that the host has queued them all
    start.record()
    for _ in range(repeats):
        emulated(echo).wait()
    end.record()
    if not torch.equal(received, expected.received):
        raise AssertionError(f"wrong values from {collective.name} of {size} bytes on {ranks}")
    return start.elapsed_time(end) / 1e3 / repeats


def main() -> int:
    """The exit status is 1 if any time is more than 5% and 5 microseconds from the table's."""
    if not torch.cuda.is_available():
        sys.exit("This check needs a GPU.")
    emulated = EmulatedLinks(Cluster())
    errors, passed = [], True
    for (collective, by_ranks), ranks in product(links.MICROSECONDS.items(), (2, 4, 8)):
        times = [1e6 * measure(emulated, collective, ranks, size) for size in links.SIZES]
        pairs = list(zip(times, by_ranks[ranks], strict=True))
        print(f"{collective.name:15}{ranks}", *(f"{t:7.1f}/{listed:<5}" for t, listed in pairs))
        errors += [abs(t / listed - 1) for t, listed in pairs]
        passed &= all(abs(t - listed) <= max(5, 0.05 * listed) for t, listed in pairs)
    print(f"Microseconds, emulated/listed. The median error is {statistics.median(errors):.1%}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
