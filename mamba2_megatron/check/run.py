"""The parts of a check, in order."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mamba2_megatron.check.collectives import (
    check_collectives_across_nodes,
    check_collectives_within_nodes,
)
from mamba2_megatron.check.kernels import check_kernels
from mamba2_megatron.check.layouts import check_layouts
from mamba2_megatron.check.links import check_links
from mamba2_megatron.check.matmul import check_matmul
from mamba2_megatron.check.report import table_row
from mamba2_megatron.check.resume import check_resume, require_writable
from mamba2_megatron.check.session import Session
from mamba2_megatron.check.trial import trial_config
from mamba2_megatron.config.training import GuardConfig
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.launch import Launch
from mamba2_megatron.training.determinism import deterministic_algorithms


def check_machines(
    launch: Launch, folder: Path, output: Path | None, timeout: float, plugins: Sequence[str]
) -> bool:
    """Whether all holds, on every rank."""
    # The store's own limit follows from these, and must outlast any wait in the session.
    guard = GuardConfig(step_timeout=timeout, io_timeout=2 * timeout, join_timeout=max(timeout, 60))
    with (
        DistributedRuntime(launch, guard) as runtime,
        closing(Session(runtime, timeout)) as session,
    ):
        session.decide(_own_facts(session), partial(_start, session, folder, output))
        check_matmul(session)
        check_links(session)
        check_collectives_across_nodes(session)
        session.everyone.end_process_group(session.device)
        check_collectives_within_nodes(session)

        config = trial_config(session.device)
        check_kernels(session, config.model, plugins)
        with deterministic_algorithms():
            check_layouts(session, config)
            check_resume(session, config, folder)
        # Launchers kill the ranks that outlive the first to fail, so all wait for the report.
        return session.decide(None, lambda _: _finish(session, output))


def _own_facts(session: Session) -> dict[str, Any]:
    if session.on_gpu:
        card = torch.cuda.get_device_properties(session.device)
        name = card.name
        memory = card.total_memory
    else:
        name = f"{platform.machine()} CPU"
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "rank": session.rank,
        "node": session.nodes[session.rank],
        "device": name,
        "memory_gib": round(memory / 2**30, 1),
    }


def _start(
    session: Session, folder: Path, output: Path | None, facts: list[dict[str, Any]]
) -> None:
    report = session.report
    require_writable(folder)
    if output:  # marked as unfinished, so that a crash does not leave an older verdict in place
        report.write(output)

    report.ranks = facts
    smallest = min(facts, key=lambda rank: rank["memory_gib"])
    report.measured.card = smallest["device"]
    report.measured.memory_gib = smallest["memory_gib"]
    nodes = Counter(session.nodes)
    # On one node, the job may use only some of the GPUs, and under Slurm it sees only its own.
    if len(nodes) > 1:
        report.measured.gpus_per_node = max(nodes.values())
    elif session.on_gpu and (count := max(session.size, torch.cuda.device_count())) > 1:
        report.measured.gpus_per_node = count

    devices = ", ".join(sorted({rank["device"] for rank in facts}))
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    session.say(f"Checking {session.size} rank(s) on {len(nodes)} node(s): {devices}; {versions}.")
    if session.on_gpu and session.size < torch.cuda.device_count():
        session.say("This node has more GPUs than that. To check them all, use --ranks gpu.")
    session.say("", table_row("Check", "Result", "Detail"))


def _finish(session: Session, output: Path | None) -> bool:
    report = session.report
    report.finished = True
    session.say("", report.verdict())
    if output:
        report.write(output)
        session.say(f"Wrote {output}.")
    return report.passed
