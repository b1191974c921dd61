"""Pretrain Mamba-2 and hybrid language models."""

import argparse
import logging
import sys
import time
from collections.abc import Sequence

from mamba2_megatron.cli import eval, export, generate, prepare, train
from mamba2_megatron.errors import UserError
from mamba2_megatron.training.launch import Exit, Launch

COMMANDS = {
    "prepare": prepare,
    "train": train,
    "eval": eval,
    "generate": generate,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    rank = Launch.from_environment().rank
    _start_logging(rank, progress_is_the_output=args.command == "train")
    try:
        return int(COMMANDS[args.command].run(args) or Exit.DONE)
    except UserError as error:
        if rank == 0:
            print(f"error: {error}", file=sys.stderr)
        else:
            # Rank 0 has the same mistake. Exiting first could get it killed before it speaks.
            time.sleep(10)
        return Exit.REFUSED
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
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
    return parser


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
