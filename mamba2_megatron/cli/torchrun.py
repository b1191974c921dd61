"""`python -m mamba2_megatron.cli.torchrun` is torchrun, with the same arguments.

When the ranks end by choice they have said why, so it adds no traceback, and keeps their status.
"""

import logging
import signal
import sys

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from mamba2_megatron.training.launch import Exit

ROUTINE = "Sending process", "failed (exitcode", "Received %s death signal"


def main() -> int:
    args = run.parse_args(sys.argv[1:])
    if args.nproc_per_node == "gpu" and not torch.cuda.is_available():
        advice = "Give a number of CPU ranks, as in: RANKS=2 launch/torchrun.sh"
        print(f"error: There is no GPU. {advice}", file=sys.stderr)
        return Exit.REFUSED
    for name in ("multiprocessing.api", "agent.server.api"):
        logger = logging.getLogger(f"torch.distributed.elastic.{name}")
        logger.addFilter(lambda record: not str(record.msg).startswith(ROUTINE))
    try:
        run.run(args)
    except SignalException as error:
        return 128 + error.sigval  # as a shell would, since torchrun drops the ranks' statuses
    except ChildFailedError as error:
        # Once one rank has ended, torchrun itself terminates the rest.
        statuses = {failure.exitcode for failure in error.failures.values()} - {-signal.SIGTERM}
        if statuses not in ({Exit.REFUSED}, {Exit.INTERRUPTED}):
            raise
        return statuses.pop()
    return Exit.DONE


if __name__ == "__main__":
    sys.exit(main())
