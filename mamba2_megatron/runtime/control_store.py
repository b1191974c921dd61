"""Small messages between the ranks of a job, which need no working collective."""

import json
import math
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from operator import itemgetter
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
        key = self._post(topic, value)
        try:
            return dict(enumerate(self._answer(key, list, timeout)))
        except TimeoutError:
            return self._posted(key)

    def decide(self, topic: str, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls its `judge` on every rank's value, and all get only the JSON-able answer."""
        return self._answer(self._post(topic, value), judge, math.inf)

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
            with suppress(TimeoutError):
                self._wait_for_all("left", timeout)

    def _post(self, topic: str, value: Any) -> tuple[str, int]:
        """Add this rank's value to the topic's next round. Return the topic and its round."""
        self._rounds[topic] += 1
        turn = self._rounds[topic]
        line = json.dumps([self.rank, value]) + "\n"
        self._client.append(f"{topic}/{turn}/values", line)  # type: ignore[attr-defined]
        self._client.add(f"{topic}/{turn}/count", 1)
        return topic, turn

    def _posted(self, key: tuple[str, int]) -> dict[int, Any]:
        topic, turn = key
        lines = self._client.get(f"{topic}/{turn}/values").splitlines()
        return dict(sorted(map(json.loads, lines), key=itemgetter(0)))

    def _answer(
        self, key: tuple[str, int], judge: Callable[[list[Any]], Any], timeout: float
    ) -> Any:
        """Only rank 0 reads the values. What it sends is compressed, as most ranks say the same."""
        topic, turn = key
        answer = f"{topic}/{turn}/answer"
        if self.rank == 0:
            self._wait_for_all(f"{topic}/{turn}/count", timeout)
            for part in ("values", "count", "answer"):  # all have finished the last round by now
                self._client.delete_key(f"{topic}/{turn - 1}/{part}")
            text = json.dumps(judge(list(self._posted(key).values())))
            self._client.set(answer, zlib.compress(text.encode()))  # type: ignore[arg-type]
        _wait_until(lambda: self._client.check([answer]), timeout)
        return json.loads(zlib.decompress(self._client.get(answer)))

    def _wait_for_all(self, counter: str, timeout: float) -> None:
        _wait_until(lambda: self._client.add(counter, 0) >= self.size, timeout)


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            raise TimeoutError
        time.sleep(min(0.5, 0.002 + waited / 10))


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
