"""The processes of one launch: they start together, agree, and end together with one message."""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from mamba2_megatron.config.training import GuardConfig
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.runtime.control_store import ControlStore
from mamba2_megatron.runtime.device import CUDA_ADVICE, choose_device, cuda_failure
from mamba2_megatron.runtime.launch import Exit, Launch
from mamba2_megatron.runtime.limits import require_open_files
from mamba2_megatron.runtime.preflight import (
    backend,
    collective_timeout,
    name_faults,
    node_name,
    start_process_group,
)
from mamba2_megatron.runtime.watchdog import Watchdog
from mamba2_megatron.torch_internals import process_groups

logger = logging.getLogger(__name__)


class DistributedRuntime:
    """A context manager. With several ranks, an error on any one ends every process, and only the
    first is printed. With one rank, errors are simply raised."""

    def __init__(self, launch: Launch, guard: GuardConfig) -> None:
        self.rank = launch.rank
        self.size = launch.size
        self.device = choose_device(launch.local_rank)
        self._launch = launch
        self._guard = guard
        self._store: ControlStore | None = None
        self._watchdog: Watchdog | None = None
        self._listener = threading.Thread(target=self._listen, name="listener", daemon=True)
        self._done = threading.Event()
        self._aborting = threading.Lock()

    def __enter__(self) -> Self:
        require_open_files(self.size)
        try:
            if self.size > 1:
                self._connect()
            elif failure := cuda_failure(self.device):
                raise UserError(f"{failure}. {CUDA_ADVICE}")
        except Exception as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error and self.size > 1:
            self._abort(*self._describe(error))
        if dist.is_initialized():
            dist.destroy_process_group()
        if self._store:
            self._done.set()
            self._listener.join()
            self._store.leave(self._guard.io_timeout)
        if self._watchdog:
            self._watchdog.close(keep_file=False)

    @property
    def store(self) -> dist.Store:
        """The job's key-value store, whose calls may block. Put your keys under a prefix."""
        return self._store.store if self._store else dist.HashStore()

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's JSON-able value, by rank. Safe to call beside training, from a thread."""
        return list(self._store.gather(topic, value).values()) if self._store else [value]

    def decide(self, topic: str, value: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls its `judge` on what `gather` would return, and all get only the answer."""
        return self._store.decide(topic, value, judge) if self._store else judge([value])

    def largest(self, *values: int) -> list[int]:
        """Of each value, over the ranks. Cheap enough for every step."""
        if self.size == 1:
            return list(values)
        largest = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def node_of(self, rank: int) -> str:
        """Collective."""
        name = [node_name()]
        dist.broadcast_object_list(name, rank, device=self.device)
        return name[0]

    @contextmanager
    def same_on_every_node(self) -> Iterator[None]:
        """For a check that should end alike on all ranks. It must use no collective.

        A UserError on all of them stands. On only some, it shows a faulty GPU or a lost mount, and
        the job may well start on other nodes.
        """
        refusal = None
        try:
            yield
        except UserError as error:
            refusal = error
        outcomes = self.gather("check", [node_name(), refusal and str(refusal)])
        faults = {rank: fault for rank, (_, fault) in enumerate(outcomes) if fault}
        if refusal and len(faults) == self.size:
            raise refusal
        if faults:
            nodes = {rank: node for rank, (node, _) in enumerate(outcomes)}
            raise TransientError(name_faults(faults, nodes))

    def set_group_timeouts(self) -> None:
        """Give every process group the job's timeout. Call it after making any.

        A new group does not inherit one: on NCCL it gets 10 minutes, whatever the guards allow.
        Neither DeviceMesh nor DeepSpeed takes a timeout.
        """
        for group in process_groups():
            group.set_timeout(collective_timeout(self._guard))

    def require_process_group(self) -> None:
        """For a library that wants one even with a single rank."""
        if not dist.is_initialized():
            dist.init_process_group(
                backend(self.device), store=dist.HashStore(), rank=0, world_size=1
            )

    def watch(self, run_dir: Path) -> None:
        """Start the watchdog, once the run folder is this job's to write in."""
        launched = self.gather("launched", time.strftime("%Y-%m-%d_%H-%M-%S"))[0]
        path = run_dir / "stacks" / launched / f"rank_{self.rank:05d}.txt"
        self._watchdog = Watchdog(path, self.rank)
        self.expect_io()

    def expect_step(self) -> None:
        if self._watchdog:
            self._watchdog.allow(self._guard.step_timeout, "guard.step_timeout")

    def expect_io(self) -> None:
        if self._watchdog:
            self._watchdog.allow(self._guard.io_timeout, "guard.io_timeout")

    def _connect(self) -> None:
        try:
            self._store = ControlStore(self._launch, self._guard.join_timeout)
        except dist.DistError as error:
            raise TransientError(
                f"Rank {self.rank} on {node_name()} cannot reach rank 0 at "
                f"{os.environ['MASTER_ADDR']}: {str(error).splitlines()[0]}"
            ) from None
        self._listener.start()
        start_process_group(self._store, self.device, self._guard)

    def _describe(self, error: BaseException) -> tuple[Exit, str]:
        if isinstance(error, UserError | TransientError):
            return Exit.REFUSED if isinstance(error, UserError) else Exit.CRASHED, f"error: {error}"
        trace = "".join(traceback.format_exception(error)).rstrip()
        return Exit.CRASHED, f"Rank {self.rank} on {node_name()} failed.\n{trace}"

    def _listen(self) -> None:
        """The main thread may be inside a collective that will never return."""
        assert self._store
        try:
            while not self._done.wait(0.5):
                if self._store.has_failure():
                    self._abort(Exit.CRASHED, "Another rank failed.")
        except dist.DistError:
            self._abort(Exit.CRASHED, f"Rank {self.rank} on {node_name()} lost touch with rank 0.")

    def _abort(self, status: int, message: str) -> NoReturn:
        """Exit at once: an orderly shutdown would wait for collectives that cannot finish."""
        self._aborting.acquire()  # never released, so that one thread does this
        threading.Timer(30, os._exit, [status]).start()  # in case rank 0 is frozen
        try:
            if self._watchdog:
                self._watchdog.dump(message)
            first = self.rank
            with suppress(dist.DistError):  # with no store, each rank speaks for itself
                if self._store:
                    first, status = self._store.post_failure(status)
            if first == self.rank:
                logger.error(message)
                if self._watchdog and status == Exit.CRASHED:
                    logger.error("Each rank's stack is in %s.", self._watchdog.path.parent)
            if self._watchdog:
                self._watchdog.close(keep_file=status == Exit.CRASHED)
            if self._store:
                self._store.leave(timeout=5)
        finally:
            os._exit(status)
