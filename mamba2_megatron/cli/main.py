"""Pretrain Mamba-2 and hybrid language models. `m2m COMMAND --help` explains each command."""

import argparse
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version

from mamba2_megatron.cli import (
    check,
    eval,
    export,
    generate,
    inspect,
    merge,
    plan,
    plot,
    prepare,
    sweep,
    train,
)
from mamba2_megatron.cli.output import start_logging, surviving_closed_output, tell
from mamba2_megatron.errors import (
    BAD_PATH,
    NO_SPACE,
    NOT_ALLOWED,
    TransientError,
    UserError,
    is_transient,
)
from mamba2_megatron.runtime.launch import Exit, Launch
from mamba2_megatron.runtime.limits import raise_soft_limits

COMMANDS = {
    "prepare": prepare,
    "check": check,
    "plan": plan,
    "train": train,
    "sweep": sweep,
    "plot": plot,
    "inspect": inspect,
    "merge": merge,
    "eval": eval,
    "generate": generate,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    with surviving_closed_output():
        return _run(*_parse(sys.argv[1:] if argv is None else argv))


def _run(command: str, args: argparse.Namespace, unknown: list[str]) -> int:
    # In any other command a process works alone, even if a launcher has given it a rank.
    rank = Launch.from_environment().rank if command in ("train", "check") else 0
    start_logging(rank, training=command == "train")
    raise_soft_limits()
    try:
        if unknown:  # argparse would print its usage on every rank
            hint = " A setting is written KEY=VALUE, as in optim.lr=1e-3." * ("overrides" in args)
            raise UserError(f"Unknown argument {unknown[0]}.{hint} See m2m {command} --help.")
        args.plugins = _import_plugins(args.plugin)
        status = COMMANDS[command].run(args)
        if command not in ("train", "sweep") and sys.stdout:
            sys.stdout.flush()  # the output is this command's result, so losing it is a failure
        return int(status or Exit.DONE)
    except UserError as error:
        return _refuse(error, rank)
    except KeyboardInterrupt:
        return 130
    except (TransientError, OSError) as error:
        if isinstance(error, BrokenPipeError) and (command != "train" or args.show):
            return 141  # as after `| head`. In training it would be a socket's
        if isinstance(error, OSError) and error.errno in NO_SPACE | NOT_ALLOWED | BAD_PATH:
            return _refuse(error, rank)
        if not is_transient(error):
            raise
        tell(f"error: {error}")
        return Exit.CRASHED


def _refuse(error: Exception, rank: int) -> Exit:
    if rank == 0:
        tell(f"error: {error}")
    else:
        # Rank 0 has the same mistake. Exiting first could get it killed before it speaks.
        time.sleep(10)
    return Exit.REFUSED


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
