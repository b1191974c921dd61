"""Some ranks that work together for a while, as if they were the whole job."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mamba2_megatron.runtime.preflight import backend


class Team:
    """Its messages pass through the job's store, so they do not rest on the links being checked.

    `store` is for this team alone. `members` are ranks of the job, and `own` is this process's.
    """

    def __init__(self, store: dist.Store, members: Sequence[int], own: int) -> None:
        self.members = members
        self.rank = members.index(own)
        self.size = len(members)
        self._store = store
        self._turns: Counter[str] = Counter()

    def decide(
        self,
        topic: str,
        value: Any,
        judge: Callable[[list[Any]], Any],
        wait: Callable[[dist.Store, list[str]], None] = dist.Store.wait,
    ) -> Any:
        """The first rank calls `judge` on everyone's JSON-able values, and all get its answer."""
        self._turns[topic] += 1
        prefix = f"{topic}/{self._turns[topic]}"
        self._store.set(f"{prefix}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            keys = [f"{prefix}/{rank}" for rank in range(self.size)]
            wait(self._store, keys)
            answer = judge([json.loads(text) for text in self._store.multi_get(keys)])
            self._store.set(f"{prefix}/answer", json.dumps(answer))
        return json.loads(self._store.get(f"{prefix}/answer"))

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every member's value, in order. With this, a team is a checkpoint's `RankGroup`."""
        return self.decide(topic, value, list)

    @contextmanager
    def as_process_group(self, device: torch.device, timeout: timedelta) -> Iterator[None]:
        """Make this team torch's default process group. There must be none already."""
        if self.size == 1:
            yield
            return
        store = dist.PrefixStore("torch", self._store)
        dist.init_process_group(
            backend(device), store=store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        yield
        self.end_process_group(device)  # not after an error, when the others may never come

    def end_process_group(self, device: torch.device) -> None:
        if self.size > 1:
            synchronize(device)
            self.gather("end", None)  # so that nobody closes a connection that is still in use
            dist.destroy_process_group()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
