"""The limits of `ulimit` that a job of many ranks runs into."""

import resource
from contextlib import suppress

from mamba2_megatron.errors import UserError

# Rank 0 serves each rank's two connections to the control store.
FILES_PER_RANK = 2
OTHER_FILES = 32


def raise_soft_limits() -> None:
    """Up to the hard limits, which needs no privilege.

    Slurm copies a login shell's limits to every rank, and those are low: 1,024 open files, and a
    few megabytes of the locked memory that InfiniBand needs.
    """
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard = resource.getrlimit(limit)
        with suppress(ValueError, OSError):  # macOS refuses an unlimited number of files
            resource.setrlimit(limit, (hard, hard))


def require_open_files(ranks: int) -> None:
    """With too few, rank 0 would drop connections, and healthy nodes would be named as absent."""
    needed = FILES_PER_RANK * ranks + OTHER_FILES
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < needed:
        raise UserError(
            f"{ranks} ranks need {needed} open files just to meet. {open_files_advice()}"
        )


def open_files_advice() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"A process here may open {limit} files. Raise the hard limit (ulimit -Hn) to 65536, or "
        "ask the cluster's administrators to."
    )
