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
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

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


class _Launcher:
    """It skips Triton's dispatch. That would make the host slower than NCCL's, and so the step."""

    def __init__(self) -> None:
        words = torch.empty(16, dtype=torch.int32, device="cuda")
        self._kernel = emulated_transfer.warmup(
            words, words, 16, 1, 1, 1, -1, 2**40, BLOCK, num_warps=32, grid=(1,)
        )

    def __call__(self, echo: Echo, seconds: float, blocks: int, stream: torch.cuda.Stream) -> None:
        """The kernel writes the answer where it can. Otherwise torch does so first."""
        gathers = echo.collective is Collective.ALL_GATHER
        scatters = echo.collective is Collective.REDUCE_SCATTER
        rows = len(echo.members) if gathers or scatters else 1
        width = echo.size // rows
        tensors = [t for t in (echo.sent, echo.received) if t is not None]
        source, target = tensors[0], tensors[-1]
        is_copy = echo.sent is not None and (rows > 1 or source.nbytes == target.nbytes)
        is_aligned = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in tensors)
        is_aligned &= width % 64 == 0
        if not (is_copy and is_aligned):
            with torch.cuda.stream(stream):
                echo.answer()
            source = target = max(tensors, key=Tensor.numel)
        self._kernel[blocks, 1, 1](
            source.data_ptr(),
            target.data_ptr(),
            width // 4 if is_aligned else 0,
            rows,
            int(not gathers),
            int(not scatters),
            echo.place if scatters else -1,
            round(1e9 * (seconds - LAUNCH_SECONDS)),
            BLOCK,
            stream=stream.cuda_stream,
        )


class _Route(NamedTuple):
    seconds: float
    blocks: int
    lanes: list[tuple[bool, str]]  # whether it is the network, and the direction
    stream: torch.cuda.Stream  # for when it is asynchronous


class EmulatedLinks:
    """For `as_rank`. While `are_free`, which may change between steps, they take no time."""

    def __init__(self, cluster: Cluster) -> None:
        self.are_free = False
        self.transfers = 0
        self._cluster = cluster
        priority = -1 if os.environ.get("TORCH_NCCL_HIGH_PRIORITY") == "1" else 0
        new_stream = partial(torch.cuda.Stream, priority=priority)
        self._streams: dict[object, torch.cuda.Stream] = defaultdict(new_stream)
        self._routes: dict[object, _Route] = {}
        self._last_done: dict[object, torch.cuda.Event] = {}  # on each lane

    def __call__(self, echo: Echo) -> dist.Work:
        tensor = echo.received if echo.sent is None else echo.sent
        assert tensor is not None
        self.transfers += 1
        if len(echo.members) == 1 or not tensor.is_cuda:
            return free_links(echo)
        if self.are_free and echo.collective is not Collective.ALL_GATHER:
            return free_links(echo)
        stream = torch.cuda.current_stream(tensor.device)
        if self.are_free:  # torch is slow to repeat a row, which would flatter the emulated links
            self.launch(echo, 0, self._multiprocessors, stream)
            return Done()

        route = self._route(echo)
        if echo.is_async:
            route.stream.wait_stream(stream)
            stream = route.stream
        for earlier in {self._last_done[lane] for lane in route.lanes if lane in self._last_done}:
            stream.wait_event(earlier)
        self.launch(echo, route.seconds, route.blocks, stream)
        done = stream.record_event()
        self._last_done |= dict.fromkeys(route.lanes, done)
        return _Pending(done, echo)

    @cached_property
    def launch(self) -> _Launcher:
        return _Launcher()

    @cached_property
    def _multiprocessors(self) -> int:
        return torch.cuda.get_device_properties().multi_processor_count

    def _route(self, echo: Echo) -> _Route:
        ways = ("out",) * (echo.sent is not None) + ("in",) * (echo.received is not None)
        key = echo.collective, echo.size, echo.members, ways
        if (route := self._routes.get(key)) is None:
            nodes = [member // self._cluster.gpus_per_node for member in echo.members]
            span = Span(len(nodes), nodes.count(nodes[echo.place]))
            route = self._routes[key] = _Route(
                transfer_seconds(self._cluster, echo.collective, echo.size, span),
                channels(span, echo.size),
                [(span.leaves_the_node, way) for way in ways],
                self._streams[echo.members, ways],
            )
        return route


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
    # A wait, during which the host queues them all.
    emulated.launch(echo._replace(size=0), 2e-3, 1, torch.cuda.current_stream())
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
    measure(emulated, Collective.ALL_GATHER, 2, links.MIB)  # the first also makes the streams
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
