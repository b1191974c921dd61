"""Prove and measure these machines before a long run.

  m2m check --ranks gpu --dir /scratch/me --output machines.json
  sbatch --nodes=8 --time=20 slurm/train.sbatch check --dir /scratch/me --output machines.json

It checks the kernels, every parallel axis, CUDA graphs, and a save and resume. It measures each
device and each link, and names any that is slow or wrong. The exit status is 0 if all holds, 1 if
not, and 2 for a bad argument.
"""

import argparse
import logging
import signal
from pathlib import Path

from mamba2_megatron.cli.options import positive
from mamba2_megatron.cli.train import add_ranks, plugin_arguments, starts_ranks
from mamba2_megatron.runtime.launch import Exit, Launch
from mamba2_megatron.runtime.signals import restoring_handlers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ranks(parser)
    add = parser.add_argument
    add("--output", type=_path, metavar="FILE", help="write JSON, for `m2m plan --measured FILE`")
    add(
        "--dir",
        type=_path,
        default=Path(),
        metavar="FOLDER",
        help="where to save and resume, leaving nothing behind (default: the current folder)",
    )
    add(
        "--timeout",
        type=positive(float, most=86_400),
        default=150.0,
        metavar="SECONDS",
        help="give up when one part takes this long, and name who is stuck (default: %(default)g)",
    )


def _path(text: str) -> Path:
    if not text:  # most likely a shell variable that is not set
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> int:
    launch = Launch.from_environment()
    if starts_ranks(args, launch):
        from mamba2_megatron.cli.torchrun import run_on_this_node

        arguments = [*plugin_arguments(args), f"--dir={args.dir}", f"--timeout={args.timeout}"]
        if args.output:
            arguments.append(f"--output={args.output}")
        return run_on_this_node("check", args.ranks, arguments)

    logger = logging.getLogger("mamba2_megatron")
    logger.setLevel(max(logger.level, logging.WARNING))  # the table tells of the progress
    with restoring_handlers():
        # Slurm's notice of the time limit, which in a short job comes at once.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if launch.size > 1:  # or else Ctrl-C would be reported as a rank's crash
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        from mamba2_megatron.check.run import check_machines

        folder = args.dir.absolute()
        passed = check_machines(launch, folder, args.output, args.timeout, args.plugins)
    return Exit.DONE if passed else Exit.CRASHED
