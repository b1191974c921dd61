"""`python -m mamba2_megatron.cli.torchrun` is torchrun, with the same arguments.

When the ranks end themselves they have said why, so it adds no traceback, and keeps their status.
`m2m train --ranks` and `m2m check --ranks` start their ranks through it.
"""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from tempfile import NamedTemporaryFile

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from mamba2_megatron.cli.output import surviving_closed_output, tell
from mamba2_megatron.runtime.device import CUDA_ADVICE, choose_device, cuda_failure
from mamba2_megatron.runtime.launch import STOP_FILE_VARIABLE, Exit
from mamba2_megatron.runtime.signals import hangup_is_ignored, on_stop_signal, restoring_handlers
from mamba2_megatron.torch_internals import TORCHRUN_LOGGERS, TORCHRUN_ROUTINE, TORCHRUN_SIGNALLED

WAITING = "\nWaiting for the ranks to finish this step, save and stop."


def run_on_this_node(
    command: str, ranks: str, arguments: Sequence[str], options: Sequence[str] = ()
) -> int:
    """Run `m2m COMMAND ARGUMENTS` on a number of ranks, or on one for each GPU if it is "gpu"."""
    place = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return main([*place, *options, "-m", "mamba2_megatron", command, *arguments], command)


def train_on_this_node(ranks: str, arguments: Sequence[str]) -> int:
    """The same for `m2m train`, whose ranks save before they stop."""
    # Left to itself, torchrun dies on SIGUSR1, and after other signals kills a rank that needs over
    # 30 s to save. So it is left only SIGQUIT, and the ranks learn of the others through a file.
    options = ["--signals-to-handle=SIGQUIT"]
    received: list[int] = []

    with NamedTemporaryFile(prefix="m2m-stop-") as stop_file:

        def request_stop(number: int) -> None:
            received.append(number)
            stop_file.truncate(1)  # which needs no room on the disk
            tell(f"{WAITING} Ctrl-\\ quits at once.")

        os.environ[STOP_FILE_VARIABLE] = stop_file.name
        try:
            with on_stop_signal(request_stop):
                status = run_on_this_node("train", ranks, arguments, options)
        finally:
            del os.environ[STOP_FILE_VARIABLE]
    return 128 + received[0] if received and status == Exit.INTERRUPTED else status


def main(argv: Sequence[str], command: str = "train") -> int:
    training = command == "train"
    args = run.parse_args(argv)
    if args.nproc_per_node == "gpu" and (device := choose_device(0)).type == "cpu":
        if failure := cuda_failure(device):
            tell(f"error: {failure}. {CUDA_ADVICE}")
        else:
            advice = f"m2m {command} --ranks 2" + ", or RANKS=2 launch/torchrun.sh" * training
            tell(f"error: There is no GPU. Give a number of CPU ranks: {advice}")
        return Exit.REFUSED
    if hangup_is_ignored():  # torchrun's own handler would undo nohup
        names = args.signals_to_handle.split(",")
        args.signals_to_handle = ",".join(name for name in names if name.strip() != "SIGHUP")
    for name in TORCHRUN_LOGGERS:
        logging.getLogger(name).addFilter(partial(_is_news, training))
    try:
        with restoring_handlers():
            run.run(args)
    except SignalException as error:
        return 128 + error.sigval  # as a shell would, since torchrun drops the ranks' statuses
    except ChildFailedError as error:
        # Once one rank has ended, torchrun itself terminates the rest.
        statuses = {failure.exitcode for failure in error.failures.values()} - {-signal.SIGTERM}
        if statuses not in ({Exit.CRASHED}, {Exit.REFUSED}, {Exit.INTERRUPTED}):
            raise
        if Exit.CRASHED in statuses:  # a stalled rank may have been unable to speak
            tell("The ranks ended with status 1." + " The same command resumes." * training)
        return statuses.pop()
    return Exit.DONE


def _is_news(training: bool, record: logging.LogRecord) -> bool:
    if training and str(record.msg).startswith(TORCHRUN_SIGNALLED):
        tell(WAITING)
    return not str(record.msg).startswith((*TORCHRUN_ROUTINE, TORCHRUN_SIGNALLED))


if __name__ == "__main__":
    with surviving_closed_output():
        sys.exit(main(sys.argv[1:]))
