"""What a process knows before torch loads: its place in the job, and whether to stop."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

# `m2m train --ranks` names an empty file here, and lengthens it to ask its ranks to stop.
STOP_FILE_VARIABLE = "M2M_STOP_FILE"


class Exit(IntEnum):
    """Exit statuses. slurm/train.sbatch decides from them whether to requeue."""

    DONE = 0
    CRASHED = 1  # trying again may help
    REFUSED = 2  # a UserError: trying again would not
    INTERRUPTED = 75  # saved and stopped on a signal


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        """As torchrun says, or else srun with one task per GPU."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
        if "SLURM_STEP_NUM_TASKS" in env and "MASTER_ADDR" in env:
            names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
            return cls(*(int(env[name]) for name in names))
        return cls()


class StopRequest:
    """True once this process has been asked to save and stop. Repeats do no harm."""

    def __init__(self) -> None:
        self._signalled = False
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def __bool__(self) -> bool:
        if stop_file := os.environ.get(STOP_FILE_VARIABLE):
            with suppress(OSError):
                if Path(stop_file).stat().st_size:
                    return True
        # By default torchrun dies on SIGUSR1 and leaves its workers running, with the run's lock.
        return self._signalled or self._torchrun not in (None, os.getppid())

    def note(self, number: int) -> None:
        """For `on_stop_signal`."""
        self._signalled = True
        if number == signal.SIGINT and self._torchrun is None:
            with suppress(OSError):  # the same Ctrl-C has ended `| tee`
                os.write(2, b"\nSaving and stopping after this step. Ctrl-C again quits at once.\n")
            signal.signal(signal.SIGINT, signal.SIG_DFL)
