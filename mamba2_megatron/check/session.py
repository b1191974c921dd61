"""What every part of a check shares: the ranks, the watch for a hang, and the report."""

import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mamba2_megatron.check.blame import Names
from mamba2_megatron.check.report import Fault, Report, Result, Status
from mamba2_megatron.check.team import Team
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.preflight import node_name
from mamba2_megatron.runtime.watchdog import GRACE_SECONDS, Watchdog


class Session:
    """Every rank calls the same methods in the same order. Only rank 0's `report` is filled in.

    `timeout` is in seconds, for each piece of work between two meetings of all the ranks.
    """

    def __init__(self, runtime: DistributedRuntime, timeout: float) -> None:
        self.rank = runtime.rank
        self.size = runtime.size
        self.device = runtime.device
        self.on_gpu = self.device.type == "cuda"
        versions = {"mamba2-megatron": version("mamba2-megatron"), "torch": str(torch.__version__)}
        if self.on_gpu:
            versions["triton"] = version("triton")
        self.report = Report(time.strftime("%Y-%m-%d %H:%M:%S %z"), self.device.type, versions)

        self._store = runtime.store
        self._timeout = timeout
        self._groupings = 0
        self._work = "start-up"
        self.everyone = Team(dist.PrefixStore("check", self._store), range(self.size), self.rank)
        self.nodes: list[str] = self.everyone.gather("nodes", node_name())
        self.names = Names(self.nodes)
        # On each node's own disk, because the shared one is among the things that may hang.
        token = self.everyone.decide("token", None, lambda _: secrets.token_hex(4))
        stacks = Path(tempfile.gettempdir(), f"m2m-check-{token}", "stacks")
        self._watchdog = Watchdog(stacks / f"rank_{self.rank:05d}.txt", self.rank)

    def close(self) -> None:
        self._watchdog.close(keep_file=False)

    def begin(self, work: str) -> None:
        """Say what the ranks do until the next `decide`, in case that never ends."""
        self._work = work
        self._watchdog.allow(self._timeout, f"--timeout, on {node_name()}, in {work}")

    def decide(self, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls `judge` on every rank's JSON-able value, and all get its answer.

        If it raises a `UserError`, so does every rank, and each can clear up.
        """

        def answer_or_refusal(values: list[Any]) -> tuple[Any, str | None]:
            try:
                return judge(values), None
            except UserError as error:
                return None, str(error)

        # Long enough that the ranks which are stuck speak first, and not those that wait for them.
        self._watchdog.allow(2 * self._timeout + 30, "--timeout, waiting for the other ranks")
        answer, refusal = self.everyone.decide(
            "decide", value, answer_or_refusal, self._wait_for_everyone
        )
        if refusal:
            raise UserError(refusal)
        return answer

    def meet(self) -> None:
        self.decide(None, lambda _: None)

    def own_team(self, teams: Sequence[Sequence[int]]) -> Team | None:
        """The one of these that this rank is in, if any."""
        self._groupings += 1
        members = next((team for team in teams if self.rank in team), None)
        if members is None:
            return None
        store = dist.PrefixStore(f"check/{self._groupings}/{members[0]}", self._store)
        return Team(store, members, self.rank)

    @contextmanager
    def in_teams(self, teams: Sequence[Sequence[int]]) -> Iterator[Team | None]:
        """This rank's team, if it has one, is the default process group meanwhile."""
        team = self.own_team(teams)
        timeout = timedelta(seconds=self._timeout + 60)
        with team.as_process_group(self.device, timeout) if team else nullcontext():
            yield team

    def record(self, name: str, detail: str, faults: list[Fault]) -> None:
        self._add(Result(name, Status.FAILED if faults else Status.PASSED, detail, faults))

    def skip(self, name: str, reason: str) -> None:
        self._add(Result(name, Status.NOT_RUN, reason))

    def conclude(self, name: str, fault: str | None, detail: str) -> None:
        """Record a check in which each rank has found its own `fault`, or none."""

        def judge(faults: list[str | None]) -> None:
            found = {rank: text for rank, text in enumerate(faults) if text}
            self.record(name, "" if found else detail, self.names.rank_faults(found))

        self.decide(fault, judge)

    def say(self, *lines: str) -> None:
        if self.rank == 0:
            print(*lines, sep="\n", flush=True)

    def _add(self, result: Result) -> None:
        """Printed at once, so that a later crash or hang does not lose it."""
        self.report.checks.append(result)
        self.say(*result.lines())

    def _wait_for_everyone(self, store: dist.Store, keys: list[str]) -> None:
        """A rank that is frozen, or whose node has died, cannot name itself."""
        try:
            store.wait(keys, timedelta(seconds=self._timeout + GRACE_SECONDS))
        except dist.DistStoreError:
            if absent := [rank for rank, key in enumerate(keys) if not store.check([key])]:
                raise TransientError(
                    f"These did not finish {self._work} within {self._timeout:g} s (--timeout): "
                    f"{self.names.of(absent)}."
                ) from None
