"""Preflight: starting the process group, and naming the nodes that cannot take part."""

import errno
import os
import socket
import threading
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist

from mamba2_megatron.config.training import GuardConfig
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.runtime.control_store import ControlStore
from mamba2_megatron.runtime.device import CUDA_ADVICE, cuda_failure
from mamba2_megatron.runtime.limits import open_files_advice

NO_ANSWER = "the first collective did not finish"


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def collective_timeout(guard: GuardConfig) -> timedelta:
    """So long that the watchdog fires first: it leaves stacks."""
    return timedelta(seconds=60 + max(guard.step_timeout, guard.io_timeout))


def start_process_group(control: ControlStore, device: torch.device, guard: GuardConfig) -> None:
    introduction = [node_name(), device.type, cuda_failure(device)]
    joined = control.gather("join", introduction, guard.join_timeout)
    nodes = {rank: node for rank, (node, _, _) in joined.items()}
    if len(joined) < control.size:
        raise TransientError(_name_absent(nodes, control.size, guard.join_timeout))
    without_cuda = {rank: failure for rank, (_, _, failure) in joined.items() if failure}
    if len(without_cuda) == control.size:  # so other nodes would do no better
        raise UserError(f"{without_cuda[0]}. {CUDA_ADVICE}")
    without_gpu = {rank: "it sees no GPU" for rank, (_, kind, _) in joined.items() if kind == "cpu"}
    if without_cuda or 0 < len(without_gpu) < control.size:
        raise TransientError(name_faults(without_cuda or without_gpu, nodes))

    # In a thread, because a collective on a broken network may never return.
    outcome: list[str | None] = [NO_ANSWER]
    thread = threading.Thread(
        target=_try_collective, args=(control, device, guard, outcome), daemon=True
    )
    thread.start()
    thread.join(guard.join_timeout)
    outcomes = control.gather("collective", outcome[0], 2 * guard.join_timeout)
    faults = {rank: outcomes.get(rank, "it stopped answering") for rank in nodes}
    faults = {rank: fault for rank, fault in faults.items() if fault}
    if faults:
        # Ranks that only waited are the victims of those that have an error of their own.
        causes = {rank: fault for rank, fault in faults.items() if fault != NO_ANSWER}
        message = name_faults(causes or faults, nodes)
        if os.strerror(errno.EMFILE) in message:
            raise UserError(f"{message}\n{open_files_advice()}")
        raise TransientError(message)


def _try_collective(
    control: ControlStore, device: torch.device, guard: GuardConfig, outcome: list[str | None]
) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        ones = torch.ones(2**16, device=device)
        timeout = collective_timeout(guard)
        control.store.set_timeout(timeout)
        dist.init_process_group(
            backend(device),
            store=dist.PrefixStore("torch", control.store),
            rank=control.rank,
            world_size=control.size,
            timeout=timeout,
        )
        dist.all_reduce(ones)
        outcome[0] = None if (ones == control.size).all() else "an all-reduce gave a wrong sum"
    except Exception as error:
        outcome[0] = " ".join(str(error).split())[:300]


def _name_absent(nodes: dict[int, str], size: int, timeout: float) -> str:
    ranks = [rank for rank in range(size) if rank not in nodes]
    present = Counter(nodes.values())
    # slurm/train.sbatch lists the job's nodes here, as an absent one cannot give its own name.
    expected = os.environ.get("M2M_NODES", "").split()
    absent = [node for node in expected if present[node] < size // len(expected)]
    where = (
        f"They are on {', '.join(absent)}" if absent else f"The rest are on {', '.join(present)}"
    )
    return f"Ranks {ranks} did not join within {timeout:g} s (guard.join_timeout). {where}."


def name_faults(faults: dict[int, str], nodes: dict[int, str]) -> str:
    first_on_node = {nodes[rank]: rank for rank in sorted(faults, reverse=True)}
    lines = [f"  {node} (rank {rank}): {faults[rank]}" for node, rank in first_on_node.items()]
    return "\n".join(["These nodes cannot take part:", *sorted(lines)])
