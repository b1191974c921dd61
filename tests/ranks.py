"""Real ranks inside ordinary pytest: processes that start once, and then run any number of jobs."""

import faulthandler
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests import forked

# torch's caches keep each job's gloo groups alive, and every group has a thread that polls.
MOST_THREADS = 50


class Ranks:
    """`run(n, job, *args)` calls `job(*args)` on n ranks of a fresh process group.

    With NCCL, all the ranks share GPU 0. A job that fails or outlasts `timeout` kills the
    processes, after they have printed their stacks, and the next job starts new ones.
    """

    def __init__(self, backend="gloo", timeout=240, env=()):
        self.backend, self.timeout, self.env = backend, timeout, env
        self.workers = []

    def start(self, n):
        while len(self.workers) < n:
            ours, theirs = Pipe()
            process = forked.start(_serve, theirs, len(self.workers), self.backend, self.env)
            theirs.close()
            self.workers.append((process, ours))

    def run(self, n, job, *args, **kwargs):
        self.start(n)
        pipes = [pipe for _, pipe in self.workers[:n]]
        results, deadline = {}, time.monotonic() + self.timeout
        with tempfile.TemporaryDirectory() as folder:
            try:
                order = n, Path(folder, "store").as_uri(), self.timeout, job, args, kwargs
                for pipe in pipes:
                    pipe.send_bytes(pickle.dumps(order))
                while waiting := [pipe for pipe in pipes if pipe not in results]:
                    ready = wait(waiting, deadline - time.monotonic())
                    assert ready, f"ranks {[pipes.index(p) for p in waiting]} did not finish"
                    for pipe in ready:
                        error, results[pipe] = pickle.loads(pipe.recv_bytes())
                        assert not error, f"rank {pipes.index(pipe)} failed:\n{error}"
            except BaseException:
                self.close()
                raise
        if self.backend == "gloo" and _threads(self.workers[0][0]) > MOST_THREADS:
            self.close()
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _threads(process):
    return len(list(Path(f"/proc/{process.pid}/task").iterdir()))


def _serve(pipe, rank, backend, env):
    torch.set_num_threads(1)
    os.environ.update(env)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(0)
        torch.zeros(1, device="cuda")
    while True:
        try:
            n, store, timeout, job, args, kwargs = pickle.loads(pipe.recv_bytes())
            faulthandler.dump_traceback_later(timeout - 2, file=sys.__stderr__)
            dist.init_process_group(backend, init_method=store, rank=rank, world_size=n)
            reply = None, job(*args, **kwargs)
            dist.all_reduce(torch.zeros(1, device="cuda" if backend == "nccl" else "cpu"))
            if backend == "nccl":
                torch.cuda.synchronize()
            dist.destroy_process_group()
            faulthandler.cancel_dump_traceback_later()
        except EOFError:
            return
        except Exception:
            reply = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(reply))
