"""The order of passes, played out for all ranks with no tensors."""

from itertools import accumulate, product

import pytest

from mamba2_megatron.parallel.pipeline_schedule import Pass, receive_slots, schedule

CASES = [
    (ranks, interleave, laps * ranks + extra)
    for ranks, interleave, laps, extra in product([2, 3, 4, 8], [1, 2, 3], [1, 2, 5], [0, 1])
    if interleave == 1 or not extra
]


def test_every_pass_runs_once_and_just_after_the_one_that_feeds_it():
    for ranks, interleave, micro_batches in CASES:
        times = {}, {}
        for rank in range(ranks):
            for time, tick in enumerate(schedule(rank, ranks, interleave, micro_batches)):
                for found, each in zip(times, tick, strict=True):
                    if each:
                        assert each not in found and each.stage % ranks == rank
                        found[each] = time
        forward, backward = times
        stages = ranks * interleave
        assert set(forward) == set(backward) == set(product(range(stages), range(micro_batches)))
        for stage, number in forward:
            assert backward[stage, number] >= forward[stage, number]
            if stage:
                assert forward[stage, number] == forward[stage - 1, number] + 1
                assert backward[stage - 1, number] == backward[stage, number] + 1


def test_as_many_are_in_flight_as_in_megatron_and_each_has_a_buffer_to_itself():
    for ranks, interleave, micro_batches in CASES:
        for rank in range(ranks):
            ticks = schedule(rank, ranks, interleave, micro_batches)
            changes = (
                sign for tick in ticks for each, sign in zip(tick, (1, -1), strict=True) if each
            )
            later = ranks - 1 - rank
            warm_up = later if interleave == 1 else 2 * later + (interleave - 1) * ranks
            most = min(warm_up + 1, micro_batches * interleave)
            assert max(accumulate(changes)) == most

            slots, in_use = receive_slots(ticks), set()
            assert len(set(slots.values())) <= most
            for forward, backward in ticks:
                if forward and forward.stage:
                    assert slots[forward] not in in_use
                    in_use.add(slots[forward])
                in_use.discard(slots.get(backward))


@pytest.mark.parametrize(("ranks", "interleave"), [(2, 1), (4, 1), (4, 2), (8, 3)])
def test_waiting_for_each_ticks_transfers_adds_nothing_to_the_bubble(ranks, interleave):
    """A forward pass takes 1 and a backward pass 2. A transfer holds both sides until they meet."""
    micro_batches, last = 4 * ranks, ranks * interleave - 1
    plans = [schedule(rank, ranks, interleave, micro_batches) for rank in range(ranks)]
    clocks = [0] * ranks
    for time in range(max(map(len, plans))):
        pairs = []
        for rank, plan in enumerate(plans):
            forward, backward = plan[time] if time < len(plan) else (None, None)
            clocks[rank] += bool(forward) + 2 * bool(backward)
            pairs += [(rank, (rank + 1) % ranks)] * (
                isinstance(forward, Pass) and forward.stage < last
            )
            pairs += [(rank, (rank - 1) % ranks)] * (
                isinstance(backward, Pass) and backward.stage > 0
            )
        ready = [*clocks]
        for pair in pairs:
            for rank in pair:
                clocks[rank] = max(clocks[rank], *(ready[r] for r in pair))
    assert max(clocks) == 3 * (micro_batches * interleave + ranks - 1)
