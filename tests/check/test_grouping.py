"""Who works with whom, and who is blamed, on jobs too large to start here."""

import random
from collections import Counter
from itertools import combinations

import pytest

from mamba2_megatron.check.blame import Names, below, usual_rate
from mamba2_megatron.check.grouping import rounds_across_nodes, rounds_within_nodes, teams


def cluster(nodes, per_node):
    return [f"n{node}" for node in range(nodes) for _ in range(per_node)]


def flat(rounds):
    return [link for links in rounds for link in links]


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_on_a_node_meets_once_and_no_rank_is_busy_twice(seed):
    draw = random.Random(seed)
    nodes = [f"n{n}" for n in range(draw.randint(1, 9)) for _ in range(draw.randint(1, 16))]
    draw.shuffle(nodes)
    within, across = rounds_within_nodes(nodes), rounds_across_nodes(nodes)
    pairs = combinations(range(len(nodes)), 2)
    assert sorted(flat(within)) == [(a, b) for a, b in pairs if nodes[a] == nodes[b]]
    assert all(nodes[a] != nodes[b] for a, b in flat(across))
    assert all(len(set(flat(links))) == 2 * len(links) for links in within + across)


@pytest.mark.parametrize("count", [3, 4, 5, 256, 2047])
def test_the_rounds_do_not_grow_and_each_rank_has_two_peers_on_other_nodes(count):
    nodes = cluster(count, 8)
    across = rounds_across_nodes(nodes)
    assert (len(rounds_within_nodes(nodes)), len(across)) == (7, 3)
    peers = Counter(flat(set(flat(across))))
    assert min(peers[rank] for rank in range(len(nodes))) >= 2
    assert all(a % 8 == b % 8 for a, b in flat(across))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_rank_is_in_a_team_and_always_at_the_same_place(size):
    assert teams(size - 1, size) == []
    for world_size in range(size, 40):
        rounds = teams(world_size, size)
        assert len(rounds) <= 2
        assert set(flat(flat(rounds))) == set(range(world_size))
        assert all(len(set(flat(members))) == size * len(members) for members in rounds)
        assert all([rank % size for rank in team] == [*range(size)] for team in flat(rounds))


def test_teams_span_nodes():
    for size in 2, 4:
        assert all(team[0] // 8 != team[-1] // 8 for team in flat(teams(64, size)))


def blame(nodes, is_slow):
    """As the check does, on rates with a tenth of noise."""
    noise = random.Random(0)
    links = flat(rounds_across_nodes(nodes))
    rates = {link: noise.uniform(43, 48) / (2 if is_slow(link) else 1) for link in links}
    slow = below(rates, 0.6 * usual_rate(rates.values()))
    return [fault.where for fault in Names(nodes).link_faults(dict.fromkeys(slow, "slow"), links)]


def test_a_slow_rank_node_or_link_is_named_and_its_peers_are_not():
    nodes = cluster(256, 8)
    assert blame(nodes, lambda link: False) == []
    assert blame(nodes, lambda link: 1001 in link) == ["rank 1001 on n125"]
    assert blame(nodes, lambda link: 17 in (link[0] // 8, link[1] // 8)) == [
        "node n17 (all 8 ranks)"
    ]
    assert blame(nodes, lambda link: link == (3, 2043)) == [
        "the link from rank 3 on n0 to rank 2043 on n255"
    ]
    assert blame(cluster(3, 1), lambda link: 1 in link) == ["rank 1 on n1"]
    assert blame(cluster(2, 8), lambda link: 2 in link) == [
        "the link from rank 2 on n0 to rank 10 on n1"
    ]
