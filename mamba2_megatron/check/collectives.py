"""The collectives that training uses, over the whole job and over each node."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from mamba2_megatron.check.grouping import ranks_by_node
from mamba2_megatron.check.links import SIZES, size_in_words
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.team import Team
from mamba2_megatron.check.timing import best_seconds
from mamba2_megatron.parallel.transfer import all_gather, reduce_scatter

PERIOD = 251  # of the values sent. It keeps their sums exact in fp32, for 33,000 ranks

Found = tuple[str | None, dict[str, float]]  # a fault, and each collective's bus bandwidth in GB/s


def check_collectives_across_nodes(session: Session) -> None:
    """The whole job must be the default process group."""
    name = "collectives across nodes"
    if len(set(session.nodes)) == 1:
        session.skip(name, "needs two nodes")
        return
    session.begin(f"the {name}")
    _conclude(session, name, _run(session.everyone, session.device))


def check_collectives_within_nodes(session: Session) -> None:
    """There must be no process group."""
    name = "collectives within nodes"
    nodes = [ranks for ranks in ranks_by_node(session.nodes).values() if len(ranks) > 1]
    if not nodes:
        session.skip(name, "needs two ranks on a node")
        return
    session.begin(f"the {name}")
    with session.in_teams(nodes) as team:
        found = _run(team, session.device) if team else (None, {})
    session.report.measured.nvlink_gbps = _conclude(session, name, found)["all-gather"]


def _conclude(session: Session, name: str, found: Found) -> dict[str, float]:
    """Returns the lowest rates of any rank."""

    def lowest(by_rank: list[dict[str, float]]) -> dict[str, float]:
        measured = [rates for rates in by_rank if rates]
        return {kind: min(rates[kind] for rates in measured) for kind in measured[0]}

    fault, own_rates = found
    rates = session.decide(own_rates, lowest)
    figures = ", ".join(f"{kind} {gbps:.3g}" for kind, gbps in rates.items())
    size = size_in_words(SIZES[session.device.type][-1])
    session.conclude(name, fault, f"bus GB/s at {size}: {figures}")
    return rates


def _run(team: Team, device: torch.device) -> Found:
    n = team.size
    length = SIZES[device.type][-1] // 4 // n
    # Rank r holds `pattern + offsets[r]`. Both are whole numbers, so any order of adding is exact.
    pattern = (torch.arange(n * length, device=device) % PERIOD).float().view(n, length)
    offsets = (torch.arange(n, device=device) % PERIOD).float()
    own = pattern + offsets[team.rank]  # (n, length)
    total = n * pattern + offsets.sum()

    gathered = torch.zeros_like(own)
    scattered = torch.zeros_like(own[0])
    reduced = own.clone()
    # The call, its output, what that should be, and how often each byte goes round the ring.
    collectives: dict[str, tuple[Callable[[], object], Tensor, Tensor, int]] = {
        "all-gather": (
            partial(all_gather, gathered.view(-1), own[team.rank]),
            gathered,
            pattern + offsets[:, None],
            1,
        ),
        "reduce-scatter": (
            partial(reduce_scatter, scattered, own.view(-1)),
            scattered,
            total[team.rank],
            1,
        ),
        "all-reduce": (partial(dist.all_reduce, reduced), reduced, total, 2),
    }
    wrong = []
    rates = {}
    for kind, (call, output, expected, laps) in collectives.items():
        call()
        if not torch.equal(output, expected):
            wrong.append(kind)
        sent = laps * own.nbytes * (n - 1) / n
        rates[kind] = sent / best_seconds(call, device, team) / 1e9
    return f"wrong values from {' and '.join(wrong)}" if wrong else None, rates
