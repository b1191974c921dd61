"""Train every experiment of a family, one after another or as SLURM jobs.

  m2m sweep miniature                            in about twenty minutes on a CPU
  m2m sweep scaling --launcher 'm2m train --ranks gpu'
  m2m sweep scaling --launcher 'sbatch --nodes=4 slurm/train.sbatch' run.dir=/scratch/me/scaling
  m2m sweep 'scaling/*_125m' train.seed=1 run.dir=runs/seed1

The families are scaling, miniature, and the ablations: attention, block, heads and maps.
Overrides reach every run. Each run gets a folder in run.dir, which is runs/FAMILY by default.
The same command resumes the runs that have not finished.
"""

import argparse
import logging
import shlex
import shutil
import signal
import subprocess
import sys

from mamba2_megatron.cli.train import plugin_arguments
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import UserError
from mamba2_megatron.runtime.launch import Exit, Launch
from mamba2_megatron.runtime.signals import on_stop_signal

logger = logging.getLogger(__name__)

ONE_PROCESS = [sys.executable, "-m", "mamba2_megatron", "train"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("family", metavar="FAMILY", help="a family, or FAMILY/PATTERN for some of it")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, for every run")
    add(
        "--launcher",
        metavar="COMMAND",
        help="what takes one run's overrides and trains or queues it (default: m2m train)",
    )
    add("--show", action="store_true", help="check the settings, print the commands, and stop")


def run(args: argparse.Namespace) -> Exit:
    if Launch.from_environment().size > 1:
        raise UserError("Start one m2m sweep, and give it torchrun or sbatch as its --launcher.")

    from mamba2_megatron.config.family import load_family

    launcher = [*_launcher(args.launcher), *plugin_arguments(args)]
    members = load_family(args.family, args.overrides, plugins=args.plugins)
    commands = {member.name: [*launcher, *member.overrides] for member in members}
    if args.show:
        print("\n".join(map(shlex.join, commands.values())))
        return Exit.DONE
    _check_data([member.config for member in members])
    return _launch_in_turn(commands)


def _launcher(text: str | None) -> list[str]:
    try:
        words = ONE_PROCESS if text is None else shlex.split(text)
    except ValueError as error:
        raise UserError(f"Cannot read --launcher {text!r}: {error}.") from None
    if not (words and shutil.which(words[0])):
        raise UserError(f"--launcher {text!r} does not start with a program that can be run here.")
    return words


def _check_data(configs: list[Config]) -> None:
    """Or every job would wait in the queue only to fail."""
    from mamba2_megatron.config.phases import Position, check_phases
    from mamba2_megatron.training.phase_data import PhaseData

    for config in configs:
        check_phases(config)
        PhaseData(config, Position())


def _launch_in_turn(commands: dict[str, list[str]]) -> Exit:
    """A run that fails does not stop the others: some ablations are meant to diverge."""
    child: subprocess.Popen | None = None
    stopping = False
    failed = []

    def stop(number: int) -> None:
        nonlocal stopping
        stopping = True
        if child and number != signal.SIGINT:  # the terminal sends Ctrl-C to the child too
            child.send_signal(number)

    with on_stop_signal(stop):
        for position, (name, command) in enumerate(commands.items(), 1):
            logger.info("[%d/%d] %s", position, len(commands), shlex.join(command))
            child = subprocess.Popen(command)
            if stopping:  # the signal came between two runs
                child.terminate()
            if child.wait() == Exit.INTERRUPTED or stopping:
                logger.info("Stopped at %s. The same command goes on from there.", name)
                return Exit.INTERRUPTED
            if child.returncode:
                failed.append(name)
    if failed:
        raise UserError(f"{len(failed)} of {len(commands)} failed: {', '.join(failed)}. See above.")
    return Exit.DONE
