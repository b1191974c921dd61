"""Average the weights of checkpoints, into a source for eval, export and training.

  m2m merge runs/first/checkpoints/step_* --output merged/first
  m2m merge runs/web runs/code --weights 3 1 --output merged/both

It runs on the CPU, and needs little memory however many and large the checkpoints are.
"""

import argparse
from pathlib import Path

from mamba2_megatron.cli.options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="or a run folder, for its newest")
    add("--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    add(
        "--weights",
        type=positive(float),
        nargs="+",
        metavar="W",
        help="one for each checkpoint, in proportion to its share (default: all equal)",
    )


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.interop.merge import merge

    merge(args.checkpoints, args.output, args.weights)
