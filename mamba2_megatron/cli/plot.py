"""Draw the loss curves and scores of runs, and what happens in the layers of one.

  m2m plot runs/first
  m2m plot runs/scaling/* --panels flops hours --output scaling.svg
  m2m plot runs/first --panels layers --stats update_ratio q_max

It also prints a table of where each run stands. The runs need not have finished.
"""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from mamba2_megatron.config.extras import require_extra
from mamba2_megatron.disk import is_url
from mamba2_megatron.errors import UserError

if TYPE_CHECKING:
    from mamba2_megatron.plotting.comparison import Comparison

logger = logging.getLogger(__name__)

PANELS = ["loss", "flops", "hours", "scores", "steps", "layers"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    add(
        "--output",
        "-o",
        type=Path,
        default=Path("plot.png"),
        metavar="FILE",
        help="a .png, .svg or .pdf, which is replaced if it exists (default: plot.png)",
    )
    add(
        "--panels",
        nargs="+",
        action="extend",
        choices=PANELS,
        help="steps and layers are for one run (default: all that have something to show)",
    )
    add(
        "--stats",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="of stats.jsonl, to draw by layer",
    )
    add("--valid", metavar="NAME", help="the validation source (default: the one most runs have)")
    add("--title", default="", metavar="TEXT", help="shown above the panels")


def run(args: argparse.Namespace) -> None:
    if is_url(args.output):
        raise UserError(f"--output {args.output} is a URL. Write to a local file, and upload that.")
    output = args.output.expanduser()
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {output} must end in .png, .svg or .pdf.")
    require_extra("plot", "m2m plot")

    from mamba2_megatron.plotting.comparison import compare
    from mamba2_megatron.plotting.figure import draw
    from mamba2_megatron.plotting.history import read_histories

    comparison = compare(read_histories(args.runs), args.valid)
    print(comparison.table())
    figure = draw(comparison, _panels(args, comparison), args.title, args.stats)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=110)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
    logger.info("Wrote %s.", output)


def _panels(args: argparse.Namespace, comparison: "Comparison") -> list[str]:
    from mamba2_megatron.training.metrics import STATS_FILE, read_rows

    first, *others = comparison.runs
    has_scores = bool(comparison.task_scores())
    has_layers = bool(args.stats) or (not others and any(read_rows(first.folder, STATS_FILE)))
    shown = {"scores": has_scores, "steps": not others, "layers": has_layers}
    panels = args.panels or [panel for panel in PANELS if shown.get(panel, True)]
    if others and {"steps", "layers"} & set(panels):
        raise UserError("The panels steps and layers, and --stats, look inside one run. Name one.")
    if args.stats and "layers" not in panels:
        raise UserError("--stats is for the layers' panels. Add layers to --panels.")
    if "scores" in panels and not has_scores:
        raise UserError("These runs have no scores on tasks. `m2m eval --watch` adds them.")
    return panels
