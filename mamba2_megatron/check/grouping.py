"""Who works with whom. The number of rounds does not grow with the job."""

from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

Link = tuple[int, int]  # the lower rank first
Round = list[Link]  # no rank is in two of its links, so they can all be measured at once

ROUNDS_WITHIN_NODES = 15  # every pair, on a node of up to 16 ranks
ROUNDS_ACROSS_NODES = 3  # two peers or more for each rank, which shows the end that is at fault


def ranks_by_node(nodes: Sequence[str]) -> dict[str, list[int]]:
    """`nodes` has the name of each rank's node."""
    found: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        found.setdefault(node, []).append(rank)
    return found


def rounds_within_nodes(nodes: Sequence[str]) -> list[Round]:
    return _side_by_side(list(ranks_by_node(nodes).values()), ROUNDS_WITHIN_NODES)


def rounds_across_nodes(nodes: Sequence[str]) -> list[Round]:
    """Between ranks with the same place on their nodes, whose network cards share a rail."""
    places = zip_longest(*ranks_by_node(nodes).values())
    rails = [[rank for rank in rail if rank is not None] for rail in places]
    return _side_by_side(rails, ROUNDS_ACROSS_NODES)


def teams(world_size: int, team_size: int) -> list[list[list[int]]]:
    """One or two rounds of teams, in which every rank takes part. None if there are too few ranks.

    The two halves of a team come from distant parts of the job, and so from different nodes if
    there are several. A rank has the same place in all its teams: torch caches DTensor's meshes
    by their shape, and would go on using the place that it saw first.
    """
    count, left_over = divmod(world_size, team_size)
    if not count:
        return []

    def member(team: int, place: int) -> int:
        distance = count // 2 if 2 * place >= team_size else 0
        return (team + distance) % count * team_size + place

    rounds = [[[member(team, place) for place in range(team_size)] for team in range(count)]]
    if left_over:
        rounds.append([[*range(world_size - left_over, world_size), *range(left_over, team_size)]])
    return rounds


def _side_by_side(groups: list[list[int]], most_rounds: int) -> list[Round]:
    tournaments = (islice(_round_robin(group), most_rounds) for group in groups)
    rounds = (
        [link for links in together if links for link in links]
        for together in zip_longest(*tournaments)
    )
    return [links for links in rounds if links]


def _round_robin(ranks: list[int]) -> Iterator[Round]:
    """The circle method. Of an odd number, each rank sits out one round."""
    seats: list[int | None] = [*ranks, *[None] * (len(ranks) % 2)]
    for _ in range(len(seats) - 1):
        facing = islice(zip(seats, reversed(seats), strict=True), len(seats) // 2)
        yield [(min(a, b), max(a, b)) for a, b in facing if a is not None and b is not None]
        seats.insert(1, seats.pop())
