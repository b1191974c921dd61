"""Pretrain Mamba-2 and hybrid language models."""

import argparse
import logging
import sys
import time
from collections.abc import Sequence

from mamba2_megatron.cli import eval, export, generate, plan, plot, prepare, sweep, train
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.launch import Exit, Launch

COMMANDS = {
    "prepare": prepare,
    "plan": plan,
    "train": train,
    "sweep": sweep,
    "plot": plot,
    "eval": eval,
    "generate": generate,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    command, args = _parse(sys.argv[1:] if argv is None else argv)
    # In any other command a process works alone, even if a launcher has given it a rank.
    rank = Launch.from_environment().rank if command == "train" else 0
    _start_logging(rank, progress_is_the_output=command == "train")
    try:
        return int(COMMANDS[command].run(args) or Exit.DONE)
    except UserError as error:
        if rank == 0:
            print(f"error: {error}", file=sys.stderr)
        else:
            # Rank 0 has the same mistake. Exiting first could get it killed before it speaks.
            time.sleep(10)
        return Exit.REFUSED
    except KeyboardInterrupt:
        return 130


def _parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="m2m", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
    # Options may stand between overrides or inputs, which only the command's own parser can allow.
    name = parser.parse_known_args(argv)[0].command
    return name, commands.choices[name].parse_intermixed_args(argv[1:])


def _start_logging(rank: int, progress_is_the_output: bool) -> None:
    """Rank 0 speaks for the job. The others report only their own failures."""
    progress = logging.StreamHandler(sys.stdout if progress_is_the_output else sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble = logging.StreamHandler(sys.stderr)
    trouble.setLevel(logging.WARNING)
    logger = logging.getLogger("mamba2_megatron")
    logger.handlers = [progress, trouble]
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    logger.propagate = False
