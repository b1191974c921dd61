"""Small messages between the ranks of a job, which need no working collective."""

import json
import math
import os
import time
from collections import Counter
from datetime import timedelta
from typing import Any

from torch.distributed import Store, TCPStore

from mamba2_megatron.errors import UserError
from mamba2_megatron.runtime.launch import Launch


class ControlStore:
    """A key-value store served by rank 0, which therefore leaves last.

    Each rank has two connections. `store` is for torch, whose calls may block. The other serves all
    the methods here, from any thread: they poll, so none keeps it busy.
    """

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.rank = launch.rank
        self.size = launch.size
        self.store = _connect(launch.rank, timedelta(seconds=timeout))
        # Opened now: connecting to a rank 0 that has died would go on trying until the timeout.
        self._client: Store = self.store.clone()  # type: ignore[attr-defined]
        self._rounds: Counter[str] = Counter()

    def gather(self, topic: str, value: Any, timeout: float = math.inf) -> dict[int, Any]:
        """The JSON-able values of the ranks that answer in time. One thread uses each topic."""
        store = self._client
        self._rounds[topic] += 1
        turn = self._rounds[topic]
        store.set(f"{topic}/{turn}/{self.rank}", json.dumps(value))
        store.add(f"{topic}/{turn}", 1)
        ranks = list(range(self.size))
        if self._wait_for_all(f"{topic}/{turn}", timeout):
            store.delete_key(f"{topic}/{turn - 1}/{self.rank}")  # all have read it by now
        else:
            ranks = [rank for rank in ranks if store.check([f"{topic}/{turn}/{rank}"])]
        values = store.multi_get([f"{topic}/{turn}/{rank}" for rank in ranks])
        return dict(zip(ranks, map(json.loads, values), strict=True))

    def post_failure(self, status: int) -> tuple[int, int]:
        """The rank and exit status of the job's first failure, which may be this one."""
        first = self._client.compare_set("failure", "", json.dumps([self.rank, status]))
        rank, status = json.loads(first)
        return rank, status

    def has_failure(self) -> bool:
        return self._client.check(["failure"])

    def leave(self, timeout: float) -> None:
        self._client.add("left", 1)
        if self.rank == 0:
            self._wait_for_all("left", timeout)

    def _wait_for_all(self, counter: str, timeout: float) -> bool:
        start = time.monotonic()
        while self._client.add(counter, 0) < self.size:
            waited = time.monotonic() - start
            if waited > timeout:
                return False
            time.sleep(min(0.5, 0.002 + waited / 10))
        return True


def _connect(rank: int, timeout: timedelta) -> Store:
    try:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError):
        raise UserError(
            "A job of several ranks needs MASTER_ADDR and MASTER_PORT. Start it with torchrun or "
            "slurm/train.sbatch."
        ) from None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return TCPStore(host, port, is_master=rank == 0, timeout=timeout, wait_for_workers=False)
    # torchrun's store dies with torchrun, when its workers may still have a checkpoint to finish.
    agent = TCPStore(host, port, timeout=timeout)
    key = f"m2m/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/port"
    if rank > 0:
        return TCPStore(host, int(agent.get(key)), timeout=timeout)
    store = TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
    agent.set(key, str(store.port))
    return store
