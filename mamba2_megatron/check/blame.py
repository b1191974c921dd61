"""Deciding what is slow, and naming the ranks, nodes and links that are at fault."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from mamba2_megatron.check.grouping import Link, ranks_by_node
from mamba2_megatron.check.report import Fault

Key = TypeVar("Key")

# Noise only ever slows a measurement. So whatever seems slow is measured again, up to this many
# times in all, and its best rate counts.
ATTEMPTS = 4
MOST_NAMED_RANKS = 8


def usual_rate(rates: Collection[float]) -> float:
    """The median of the others, as the slowest one sees them. Of two rates, it is the faster."""
    return sorted(rates)[min((len(rates) + 1) // 2, len(rates) - 1)]


def below(rates: Mapping[Key, float], least: float) -> list[Key]:
    return [key for key, rate in rates.items() if rate < least]


class Names:
    """`nodes` has the name of each rank's node."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self._ranks = ranks_by_node(nodes)

    def of(self, ranks: Sequence[int]) -> str:
        node = self._nodes[ranks[0]]
        if len(ranks) > 1 and sorted(ranks) == self._ranks[node]:
            return f"node {node} (all {len(ranks)} ranks)"
        named = [f"rank {rank} on {self._nodes[rank]}" for rank in ranks[:MOST_NAMED_RANKS]]
        more = f" and {len(ranks) - len(named)} more" if len(ranks) > len(named) else ""
        return ", ".join(named) + more

    def rank_faults(self, found: Mapping[int, str]) -> list[Fault]:
        """One for each rank, or for a whole node if none of its ranks is sound."""
        faults = []
        for ranks in self._ranks.values():
            faulty = [rank for rank in ranks if rank in found]
            groups = [ranks] if faulty == ranks else [[rank] for rank in faulty]
            faults += [Fault(group, self.of(group), found[group[0]]) for group in groups]
        return faults

    def link_faults(self, found: Mapping[Link, str], measured: Collection[Link]) -> list[Fault]:
        """A rank is at fault if it has several links and all are bad. Or else the link is."""
        degree = Counter(rank for link in measured for rank in link)
        bad = Counter(rank for link in found for rank in link)
        culprits = {
            rank: f"on every link: {what}"
            for link, what in found.items()
            for rank in link
            if bad[rank] == degree[rank] > 1
        }
        return self.rank_faults(culprits) + [
            Fault(list(link), f"the link from {self.of(link[:1])} to {self.of(link[1:])}", what)
            for link, what in found.items()
            if culprits.keys().isdisjoint(link)
        ]
