"""The order of a pipeline rank's passes: Megatron-LM's 1F1B, plain or interleaved.

Time is counted in ticks. In each, a rank runs at most one forward and then one backward pass, and
makes one batch of transfers. Whatever is sent in a tick is received in it, and used in the next.
So every send meets its receive, in the same order on both sides, and nothing can deadlock.
"""

from typing import NamedTuple


class Pass(NamedTuple):
    stage: int
    micro_batch: int


class Tick(NamedTuple):
    forward: Pass | None
    backward: Pass | None


def schedule(rank: int, ranks: int, interleave: int, micro_batches: int) -> list[Tick]:
    """Stage s is on rank s mod `ranks`. Interleaving needs a multiple of `ranks` micro-batches."""

    def nth(n: int, backward: bool) -> Pass:
        """A rank's stages take turns of `ranks` micro-batches."""
        turn, place = divmod(n, ranks)
        lap, chunk = divmod(turn, interleave)
        chunk = interleave - 1 - chunk if backward else chunk
        return Pass(chunk * ranks + rank, lap * ranks + place)

    # Plain 1F1B gives each pass a tick to itself, which halves the micro-batches in flight.
    pace = 2 if interleave == 1 else 1
    turning_point = ranks if interleave == 1 else interleave * ranks - 1
    first_backward = turning_point + ranks - 1 - rank
    passes = range(micro_batches * interleave)
    forwards = {rank + pace * n: nth(n, backward=False) for n in passes}
    backwards = {first_backward + pace * n: nth(n, backward=True) for n in passes}
    return [Tick(forwards.get(tick), backwards.get(tick)) for tick in range(max(backwards) + 1)]


def receive_slots(ticks: list[Tick]) -> dict[Pass, int]:
    """Which buffer each forward pass receives into. A buffer is free after the backward pass."""
    slots: dict[Pass, int] = {}
    free: list[int] = []
    count = 0
    for forward, backward in ticks:
        if forward is not None and forward.stage > 0:
            slots[forward] = free.pop() if free else count
            count = max(count, slots[forward] + 1)
        if backward in slots:
            free.append(slots[backward])
    return slots
