"""Check a run, and estimate its memory and time on each layout. Needs no GPU.

  m2m plan --gpus 8 model=mamba2_1_3b 'data.train=[data/web]'
  m2m plan --gpus 512 --no-data experiment=pile_hybrid_8b

The overrides are those of `m2m train`. The exit status is 0 if the run would start and fit as
given, and 2 if not.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mamba2_megatron.check.planning import measured_cluster
from mamba2_megatron.cli.options import positive
from mamba2_megatron.cli.train import add_settings, load_settings, settings_arguments
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import CARDS, FITTED_CARD, Cluster

MOST_GPUS = 2**17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, amount = positive(int), positive(float)
    add = parser.add_argument
    add("--gpus", type=count, required=True, metavar="N", help="in the whole job")
    add_settings(parser)
    add("--no-data", action="store_true", help="do not open the token files or run.dir")
    add("--top", type=count, default=8, metavar="N", help="layouts to list (default: %(default)s)")
    add("--json", action="store_true", help="print the figures as JSON")

    add = parser.add_argument_group("the cluster").add_argument
    add(
        "--measured",
        type=Path,
        metavar="FILE",
        help="what `m2m check --output FILE` measured, in place of the defaults below",
    )
    add("--card", type=str.lower, choices=CARDS, help="default: h100")
    add("--memory", type=amount, metavar="GIB", help="of one GPU (default: the card's)")
    add("--gpus-per-node", type=count, metavar="N", help=f"default: {Cluster.gpus_per_node}")
    add("--nvlink", type=amount, metavar="GB/S", help="a GPU's, one way (default: the card's)")
    add(
        "--network",
        type=amount,
        metavar="GB/S",
        help=f"between nodes, for each GPU, one way (default: {Cluster.network_gbps}, or 400 Gb/s)",
    )


def run(args: argparse.Namespace) -> None:
    cluster = _cluster(args)
    config = load_settings(args.overrides, args.config_dir, args.plugins)

    from mamba2_megatron.planning import phases_report, report
    from mamba2_megatron.planning.command import command_for, launch_command
    from mamba2_megatron.planning.phases import make_phased_plan
    from mamba2_megatron.planning.plan import make_plan

    arguments = settings_arguments(args)
    if config.train.phases:
        phased = make_phased_plan(config, args.gpus, cluster, not args.no_data, args.top)
        command = partial(command_for, arguments, config, args.gpus, cluster.gpus_per_node)
        _show(phases_report, phased, command, args)
    else:
        plan = make_plan(config, args.gpus, cluster, open_data=not args.no_data)
        _show(report, plan, partial(launch_command, arguments, config), args)


def _show(report: ModuleType, plan: Any, command: Callable, args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps(report.as_json(plan, command, args.top), indent=2), flush=True)
    else:
        print(report.as_text(plan, command, args.top), flush=True)
    if plan.problem:
        raise UserError(plan.problem)


def _cluster(args: argparse.Namespace) -> Cluster:
    """The options come before what was measured, and that before the defaults."""
    if args.gpus > MOST_GPUS:
        raise UserError(f"--gpus is {args.gpus}. The planner takes up to {MOST_GPUS}.")
    if args.measured and args.card:
        raise UserError("--measured names the card that was measured. Leave out --card.")
    if args.measured:
        base = measured_cluster(args.measured)
    else:
        base = Cluster(CARDS[args.card] if args.card else FITTED_CARD)
    per_node = args.gpus_per_node or base.gpus_per_node
    if args.gpus > per_node and args.gpus % per_node:
        raise UserError(
            f"--gpus {args.gpus} is not a whole number of nodes of {per_node}. "
            "Change it, or --gpus-per-node."
        )
    memory = args.memory or base.card.memory_gib
    nvlink = args.nvlink or base.card.nvlink_gbps
    overridden = {"nvlink": args.nvlink, "network": args.network}
    return replace(
        base,
        card=replace(base.card, memory_gib=memory, nvlink_gbps=nvlink),
        gpus_per_node=per_node,
        network_gbps=args.network or base.network_gbps,
        measured=tuple(rate for rate in base.measured if not overridden.get(rate)),
    )
