"""`python -m mamba2_megatron.cli.torchrun` is torchrun, with the same arguments.

When the ranks end by choice they have said why, so it adds no traceback, and keeps their status.
`m2m train --ranks` starts its ranks through it.
"""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from mamba2_megatron.runtime.launch import Exit

# What torchrun logs of an ordinary start or stop, and the loggers that it uses.
ROUTINE = "Sending process", "failed (exitcode", "\n*****"
SIGNALLED = "Received %s death signal"
LOGGERS = "run", "elastic.multiprocessing.api", "elastic.agent.server.api"


def train_on_this_node(ranks: str, arguments: Sequence[str]) -> int:
    """Run `m2m train ARGUMENTS` on a number of ranks, or on one for each GPU if it is "gpu"."""
    # Left to itself, torchrun dies on SIGUSR1, and kills a worker that needs over 30 s to save.
    # Only torch 2.13 and later can be told to wait longer; older ones ignore the variable.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")
    signals = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
    place = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return main([*place, signals, "-m", "mamba2_megatron", "train", *arguments])


def main(argv: Sequence[str]) -> int:
    args = run.parse_args(argv)
    if args.nproc_per_node == "gpu" and not torch.cuda.is_available():
        advice = "Give a number of CPU ranks: m2m train --ranks 2, or RANKS=2 launch/torchrun.sh"
        print(f"error: There is no GPU. {advice}", file=sys.stderr)
        return Exit.REFUSED
    for name in LOGGERS:
        logging.getLogger(f"torch.distributed.{name}").addFilter(_is_news)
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


def _is_news(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith(SIGNALLED):
        print("\nWaiting for the ranks to finish this step, save and stop.", file=sys.stderr)
    return not str(record.msg).startswith((*ROUTINE, SIGNALLED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
