"""Draw the loss curves of runs, and their perplexity against FLOPs and against hours.

  m2m plot runs/first
  m2m plot runs/scaling/* --panels flops hours --output scaling.svg

It also prints a table of where each run stands. The runs need not have finished.
"""

import argparse
import logging
from importlib.util import find_spec
from pathlib import Path

from mamba2_megatron.disk import is_url
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)

PANELS = ["loss", "flops", "hours"]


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
    add("--panels", nargs="+", choices=PANELS, default=PANELS, help="to draw (default: all three)")
    add("--valid", metavar="NAME", help="the validation source (default: the one most runs have)")
    add("--title", default="", metavar="TEXT", help="shown above the panels")


def run(args: argparse.Namespace) -> None:
    if is_url(args.output):
        raise UserError(f"--output {args.output} is a URL. Write to a local file, and upload that.")
    output = args.output.expanduser()
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {output} must end in .png, .svg or .pdf.")
    if find_spec("matplotlib") is None:
        raise UserError(
            "Plots need matplotlib: pip install 'mamba2-megatron[plot]', or in a checkout "
            "launch/install.sh plot."
        )

    from mamba2_megatron.plotting.comparison import compare
    from mamba2_megatron.plotting.figure import draw
    from mamba2_megatron.plotting.history import read_histories

    comparison = compare(read_histories(args.runs), args.valid)
    print(comparison.table())
    figure = draw(comparison, args.panels, args.title)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=110)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
    logger.info("Wrote %s.", output)
