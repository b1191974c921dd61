"""Train a model, or resume the run in run.dir.

  m2m train                     a tiny model on a built-in corpus, in about a minute
  m2m train model=mamba2_130m 'data.train=[data/web]' run.dir=runs/first
  m2m train --ranks gpu experiment=pile_1_3b parallel.tp=2

It is one process, unless --ranks, torchrun or slurm/train.sbatch starts several.
SIGTERM, SIGUSR1, SIGHUP or Ctrl-C saves and stops the run, and the same command resumes it.
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from mamba2_megatron.checkpoint.folder import CheckpointFolder
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.phases import Position, check_launch
from mamba2_megatron.config.schema import Config
from mamba2_megatron.errors import TransientError, UserError
from mamba2_megatron.hub import HubUnreachable
from mamba2_megatron.runtime.launch import Exit, Launch, StopRequest
from mamba2_megatron.runtime.signals import on_stop_signal

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_ranks(parser)
    parser.add_argument("--show", action="store_true", help="print every setting, and stop")


def add_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=_rank_count,
        metavar="N",
        help="start N ranks on this node, under torchrun; gpu starts one for each GPU",
    )


def starts_ranks(args: argparse.Namespace, launch: Launch) -> bool:
    """Whether this process is to start the ranks, and not to be one."""
    if args.ranks and launch.size > 1:
        raise UserError("A launcher has started the ranks already. Leave out --ranks.")
    return bool(args.ranks)


def _rank_count(text: str) -> str:
    if text != "gpu" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is neither gpu nor a number above 0")
    return text


def add_settings(parser: argparse.ArgumentParser) -> None:
    """The arguments of `load_settings`."""
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides, such as optim.lr=1e-3; `m2m train --show` lists every setting",
    )
    parser.add_argument(
        "--config-dir",
        type=Path,
        metavar="DIR",
        help="a folder of your own groups, such as DIR/experiment/mine.yaml",
    )


def settings_arguments(args: argparse.Namespace) -> list[str]:
    """What `add_settings` read, to hand on to `m2m train`."""
    config_dir = [f"--config-dir={args.config_dir}"] if args.config_dir else []
    return [*plugin_arguments(args), *config_dir, *args.overrides]


def plugin_arguments(args: argparse.Namespace) -> list[str]:
    return [f"--plugin={given}" for given in args.plugin]


@contextmanager
def _hub_outage_is_transient() -> Iterator[None]:
    """So that a queued job is requeued, where a person at a terminal would simply be told."""
    try:
        yield
    except HubUnreachable as error:
        raise TransientError(str(error)) from error


def run(args: argparse.Namespace) -> int:
    with _hub_outage_is_transient():
        config = load_settings(args.overrides, args.config_dir, args.plugins)
    if args.show:
        print(config.to_yaml(), end="")
        return Exit.DONE
    launch = Launch.from_environment()
    if starts_ranks(args, launch):
        from mamba2_megatron.cli.torchrun import train_on_this_node

        return train_on_this_node(args.ranks, settings_arguments(args))
    stop = StopRequest()
    with on_stop_signal(stop.note):  # before the slow imports, which a signal would otherwise kill
        check_launch(config, launch.size, _expected_start(config))
        config = _with_promised_keep(config, args.overrides)

        from mamba2_megatron.interop.load import open_source
        from mamba2_megatron.training.start import train

        source = config.train.init_from
        open_initial = _hub_outage_is_transient()(partial(open_source, source)) if source else None
        return train(config, launch, stop, open_initial)


def _expected_start(config: Config) -> Position:
    """Only phases make a check depend on it."""
    if not config.train.phases:
        return Position()
    from mamba2_megatron.training.starting_point import peek_at_start, position_of

    return position_of(peek_at_start(config)[0])


def _with_promised_keep(config: Config, overrides: Sequence[str]) -> Config:
    """A resume that forgets checkpoint.keep=20 must not delete 17 checkpoints."""
    keep = config.checkpoint.keep
    if keep is None or any(text.lstrip("+").startswith("checkpoint.keep=") for text in overrides):
        return config
    promised = CheckpointFolder(Path(config.run.dir)).promised_keep()
    if promised is None or promised <= keep:
        return config
    logger.info(
        "Keeping the newest %d checkpoints, as this run has so far. To keep fewer, put "
        "checkpoint.keep=%d on the command line.",
        promised,
        keep,
    )
    return replace(config, checkpoint=replace(config.checkpoint, keep=promised))


def load_settings(
    overrides: Sequence[str], config_dir: Path | None = None, plugins: Sequence[str] = ()
) -> Config:
    """The settings, with the architecture of `train.init_from`, or those of a branch's parent."""
    from mamba2_megatron.config.load import load_config

    config = load_config(overrides, config_dir, plugins=plugins)
    if config.train.branch_from:
        from mamba2_megatron.config.branch import settings_to_inherit
        from mamba2_megatron.training.starting_point import peek_at_start

        # Once a branch has a checkpoint it no longer needs its parent, which may have gone.
        saved, is_parent = peek_at_start(config)
        assert saved
        tokens = saved.state["tokens"] if is_parent else 0
        inherited = settings_to_inherit(saved.config_of_phase(0), tokens)
        return load_config(overrides, config_dir, plugins=plugins, inherited=inherited)
    if config.train.init_from is None:
        return config

    from mamba2_megatron.checkpoint.reader import saved_manifest
    from mamba2_megatron.interop.load import architecture_of

    # Once a run has a checkpoint it no longer needs its source, which may have gone.
    if CheckpointFolder(Path(config.run.dir)).steps():
        architecture = ModelConfig(**saved_manifest(config.run.dir).config_of_phase(0)["model"])
    else:
        architecture = architecture_of(config.train.init_from)
    return load_config(overrides, config_dir, architecture, plugins=plugins)
