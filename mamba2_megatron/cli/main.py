"""Pretrain Mamba-2 and hybrid language models. `m2m COMMAND --help` explains each command."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version

from mamba2_megatron.cli import eval, export, generate, plan, plot, prepare, sweep, train
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.runtime.launch import Exit, Launch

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
    command, args, unknown = _parse(sys.argv[1:] if argv is None else argv)
    # In any other command a process works alone, even if a launcher has given it a rank.
    rank = Launch.from_environment().rank if command == "train" else 0
    _start_logging(rank, training=command == "train")
    try:
        if unknown:  # argparse would print its usage on every rank
            hint = " A setting is written KEY=VALUE, as in optim.lr=1e-3." * ("overrides" in args)
            raise UserError(f"Unknown argument {unknown[0]}.{hint} See m2m {command} --help.")
        args.plugins = _import_plugins(args.plugin)
        return int(COMMANDS[command].run(args) or Exit.DONE)
    except UserError as error:
        if rank == 0:
            print(f"error: {error}", file=sys.stderr)
        else:
            # Rank 0 has the same mistake. Exiting first could get it killed before it speaks.
            time.sleep(10)
        return Exit.REFUSED
    except TransientError as error:
        print(f"error: {error}", file=sys.stderr)
        return Exit.CRASHED
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        if command == "train":  # there it would be a socket's
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting would flush
        return 141


def _parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace, list[str]]:
    """The command, its arguments, and any that it does not know."""
    parser = argparse.ArgumentParser(prog="m2m", description=__doc__)
    parser.add_argument("--version", action="store_true", help="print the version, and stop")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file with your own layer kinds or optimizers; may be repeated",
        )
    first = parser.parse_known_args(argv)[0]
    if first.version:
        print(version("mamba2-megatron"))
        parser.exit()
    if (name := first.command) is None:
        parser.exit(Exit.REFUSED, parser.format_help())
    # Options may stand between overrides or inputs, which only the command's own parser can allow.
    return name, *commands.choices[name].parse_known_intermixed_args(argv[1:])


def _import_plugins(given: Sequence[str]) -> list[str]:
    """The names of their modules."""
    if not given:
        return []
    from mamba2_megatron.plugins import import_plugin

    return list(dict.fromkeys(map(import_plugin, given)))


def _start_logging(rank: int, training: bool) -> None:
    """Rank 0 speaks for the job. The others report only their own failures."""
    progress = logging.StreamHandler(sys.stdout if training else sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble = logging.StreamHandler(sys.stderr)
    trouble.setLevel(logging.WARNING)
    logger = logging.getLogger("mamba2_megatron")
    logger.handlers = [progress, trouble]
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    logger.propagate = False
    # The kernels name their backend, which is worth a line only in a run's log.
    logger.getChild("kernels").setLevel(logging.NOTSET if training else logging.WARNING)
