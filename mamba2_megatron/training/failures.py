"""Failures of memory and disks during a run, as one message with the right exit status."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import NO_SPACE, NOT_ALLOWED, TransientError, UserError, is_transient
from mamba2_megatron.runtime.distributed import DistributedRuntime
from mamba2_megatron.runtime.limits import open_files_advice
from mamba2_megatron.runtime.preflight import node_name

# CUDA's context and NCCL's buffers, which torch does not count, stay well below this share.
MOST_UNCOUNTED_MEMORY = 0.25


@contextmanager
def explained(config: Config, runtime: DistributedRuntime) -> Iterator[None]:
    """A traceback would not help with these."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _out_of_memory(error, config, runtime.device) from None
    except OSError as error:
        place = error.filename or f"in {config.run.dir}"
        resume = "Checkpoints are intact, and the same command resumes."
        # Rank 0 would have met a refusal that holds on every node.
        if is_transient(error) or (error.errno in NOT_ALLOWED and runtime.rank > 0):
            raise TransientError(
                f"Rank {runtime.rank} on {node_name()}: {error}. {resume}"
            ) from None
        if error.errno in NO_SPACE:
            raise UserError(
                f"Cannot write {place}: {error.strerror}. Free some space. {resume}"
            ) from None
        if error.errno in NOT_ALLOWED:
            raise UserError(
                f"Cannot use {place}: {error.strerror}. Mend its permissions. {resume}"
            ) from None
        if error.errno == errno.EMFILE:
            raise UserError(f"{error}. {open_files_advice()}") from None
        raise


def _out_of_memory(error: Exception, config: Config, device: torch.device) -> Exception:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        uncounted = total - free - torch.cuda.memory_reserved(device)
        if uncounted > MOST_UNCOUNTED_MEMORY * total:
            return TransientError(
                f"{device} on {node_name()} ran out of memory, and other processes seem to hold "
                f"{uncounted / 2**30:.0f} GiB of it. End them, or use another GPU.\n{error}"
            )
    given = config.train.micro_batch
    size = f"train.micro_batch={given}" if given else "the automatic train.micro_batch"
    return UserError(
        f"The GPU ran out of memory at {size}. Lower it, "
        f"set train.recompute=selective or full, or use more GPUs.\n{error}"
    )
