"""The links between pairs of ranks: whether the data arrives whole, and how fast."""

from dataclasses import dataclass, field
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.check.blame import ATTEMPTS, below, usual_rate
from mamba2_megatron.check.grouping import Link, Round, rounds_across_nodes, rounds_within_nodes
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.team import Team
from mamba2_megatron.check.timing import best_seconds
from mamba2_megatron.parallel.transfer import exchange

KIB = 2**10
MIB = 2**20
# In bytes, by the type of device. Speed is judged at the largest: the small ones time the host too.
SIZES = {"cuda": (4 * KIB, MIB, 16 * MIB, 256 * MIB), "cpu": (4 * KIB, 256 * KIB, 4 * MIB)}
# Of the usual rate. Sound links differ by the switches that they cross, and CPUs' by their load.
SLOW_SHARE = {"cuda": 0.6, "cpu": 0.15}


@dataclass
class Seen:
    """Of one link, over all the attempts."""

    gbps: list[float] = field(default_factory=list)  # one way, by size, while both ends send
    wrong_values: int = 0


def check_links(session: Session) -> None:
    """The whole job must be the default process group."""
    _check(session, "within nodes", rounds_within_nodes(session.nodes), "two ranks on a node")
    across = _check(session, "across nodes", rounds_across_nodes(session.nodes), "two nodes")
    session.report.measured.network_gbps = across


def size_in_words(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def _check(session: Session, kind: str, rounds: list[Round], needs: str) -> float | None:
    """Returns the median rate at the largest size."""
    if not rounds:
        session.skip(f"links {kind}", f"needs {needs}")
        return None
    seen: dict[int, Seen] = {}  # by peer

    def own_end() -> list[tuple[int, list[float], int]]:
        return [(peer, link.gbps, link.wrong_values) for peer, link in seen.items()]

    for _ in range(ATTEMPTS):
        for links in rounds:
            _run_round(session, links, seen)
        slow = session.decide(own_end(), lambda ends: list(_slow(session, _join(ends))))
        suspects = set(map(tuple, slow))
        rounds = [again for links in rounds if (again := sorted(suspects.intersection(links)))]
        if not rounds:
            break
    return session.decide(own_end(), lambda ends: _record(session, kind, _join(ends)))


def _run_round(session: Session, links: Round, seen: dict[int, Seen]) -> None:
    if pair := session.own_team(links):
        peer = pair.members[1 - pair.rank]
        session.begin(f"the link to {session.names.of([peer])}")
        sizes = SIZES[session.device.type]
        link = seen.setdefault(peer, Seen([0.0] * len(sizes)))
        for index, size in enumerate(sizes):
            gbps, wrong_values = _measure(pair, size, session.device)
            link.gbps[index] = max(link.gbps[index], gbps)
            link.wrong_values += wrong_values
    session.begin("their links")
    session.meet()


def _measure(pair: Team, size: int, device: torch.device) -> tuple[float, int]:
    """The rate in GB/s, and how many wrong values arrived."""
    peer = pair.members[1 - pair.rank]
    sent = _payload(pair.members[pair.rank], size, device)
    expected = _payload(peer, size, device)
    received = torch.zeros_like(sent)
    wrong_values = []

    def swap() -> None:
        assert dist.group.WORLD
        exchange(dist.group.WORLD, send=(sent, peer), receive=(received, peer))

    def verify() -> None:
        wrong_values.append(int((received != expected).sum()))
        received.zero_()

    swap()
    verify()
    seconds = best_seconds(swap, device, pair, after_burst=verify)
    return size / seconds / 1e9, sum(wrong_values)


def _payload(sender: int, size: int, device: torch.device) -> Tensor:
    """Every value differs from the others, and every bit is used. Any device computes the same."""
    values = torch.arange(1, size // 4 + 1, dtype=torch.int32, device=device)
    return values.mul_(1_664_525).add_(sender)  # which wraps around


def _join(ends: list[list[tuple[int, list[float], int]]]) -> dict[Link, Seen]:
    """A link is as slow as the slower of its two ends found it."""
    links: dict[Link, Seen] = {}
    for rank, end in enumerate(ends):
        for peer, gbps, wrong_values in end:
            link = links.setdefault((min(rank, peer), max(rank, peer)), Seen(gbps))
            link.gbps = list(map(min, link.gbps, gbps))
            link.wrong_values += wrong_values
    return links


def _slow(session: Session, links: dict[Link, Seen]) -> dict[Link, str]:
    rates = {link: seen.gbps[-1] for link, seen in links.items()}
    usual = usual_rate(rates.values())
    return {
        link: f"slow: {rates[link]:.3g} GB/s, where {usual:.3g} is usual"
        for link in below(rates, SLOW_SHARE[session.device.type] * usual)
    }


def _record(session: Session, kind: str, links: dict[Link, Seen]) -> float:
    sizes = SIZES[session.device.type]
    for link, seen in sorted(links.items()):
        gbps = dict(zip(sizes, seen.gbps, strict=True))
        session.report.links.append(
            {"ranks": link, "kind": kind, "gbps_by_bytes": gbps, "wrong_values": seen.wrong_values}
        )
    wrong = {
        link: f"{seen.wrong_values:,} values arrived wrong"
        for link, seen in links.items()
        if seen.wrong_values
    }
    faults = session.names.link_faults(wrong, links)
    session.record(f"links {kind}: data", f"{len(links):,} measured, both ways", faults)

    medians = [median(seen.gbps[index] for seen in links.values()) for index in range(len(sizes))]
    rates = (f"{gbps:.3g} at {size_in_words(n)}" for gbps, n in zip(medians, sizes, strict=True))
    detail = f"GB/s: {', '.join(rates)}"
    if len(links) == 1:
        session.skip(f"links {kind}: speed", f"{detail}, with nothing to compare it with")
    else:
        faults = session.names.link_faults(_slow(session, links), links)
        session.record(f"links {kind}: speed", f"median {detail}", faults)
    return medians[-1]
