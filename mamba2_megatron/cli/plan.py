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
from types import ModuleType
from typing import Any

from mamba2_megatron.cli.options import positive
from mamba2_megatron.cli.train import add_settings, load_settings, settings_arguments
from mamba2_megatron.errors import UserError
from mamba2_megatron.estimation.hardware import CARDS, Cluster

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
    add("--card", type=str.lower, choices=CARDS, default="h100", help="default: %(default)s")
    add("--memory", type=amount, metavar="GIB", help="of one GPU (default: the card's)")
    add(
        "--gpus-per-node",
        type=count,
        default=Cluster.gpus_per_node,
        metavar="N",
        help="default: %(default)s",
    )
    add("--nvlink", type=amount, metavar="GB/S", help="a GPU's, one way (default: the card's)")
    add(
        "--network",
        type=amount,
        default=Cluster.network_gbps,
        metavar="GB/S",
        help="between nodes, for each GPU, one way (default: %(default)s, which is 400 Gb/s)",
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
        phased = make_phased_plan(config, args.gpus, cluster, open_data=not args.no_data)
        command = partial(command_for, arguments, config, args.gpus, args.gpus_per_node)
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
    if args.gpus > MOST_GPUS:
        raise UserError(f"--gpus is {args.gpus}. The planner takes up to {MOST_GPUS}.")
    if args.gpus > args.gpus_per_node and args.gpus % args.gpus_per_node:
        raise UserError(
            f"--gpus {args.gpus} is not a whole number of nodes of {args.gpus_per_node}. "
            "Change it, or --gpus-per-node."
        )
    card = CARDS[args.card]
    memory, nvlink = args.memory or card.memory_gib, args.nvlink or card.nvlink_gbps
    card = replace(card, memory_gib=memory, nvlink_gbps=nvlink)
    return Cluster(card, args.gpus_per_node, args.network)
