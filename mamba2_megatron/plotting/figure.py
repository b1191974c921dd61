"""The panels of `m2m plot`."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from mamba2_megatron.plotting.comparison import Comparison, mean_losses

COSTS = {"flops": "training FLOPs", "hours": "hours on the clock"}
COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
DASHES = ["-", "--", ":", "-."]
LEGEND_ROWS = 16


def draw(comparison: Comparison, panels: Sequence[str], title: str = "") -> Figure:
    """A run has one colour throughout."""
    runs = zip(comparison.runs, cycle(COLOURS))
    legend = {_literal(run.name): Line2D([], [], color=colour) for run, colour in runs}
    if set(panels) & set(COSTS):
        curves = zip(comparison.scaling_curves(), cycle(DASHES))
        legend |= {f"{kind} ": Line2D([], [], color="black", ls=dash) for kind, dash in curves}
    columns = math.ceil(len(legend) / LEGEND_ROWS)
    legend_width = columns * (0.6 + 0.07 * max(map(len, legend)))

    figure = Figure(figsize=(4 * len(panels) + legend_width, 4), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        if panel == "loss":
            _draw_losses(axes, comparison)
        else:
            _draw_perplexity(axes, comparison, panel)
        axes.grid(alpha=0.3)
    figure.legend(
        legend.values(), legend, loc="outside right center", ncols=columns, fontsize="small"
    )
    figure.suptitle(_literal(title))
    return figure


def _draw_losses(axes: Axes, comparison: Comparison) -> None:
    """Lines for training, and dots for validation."""
    for run, colour in zip(comparison.runs, cycle(COLOURS)):
        indices, losses = mean_losses(run, points=100)
        marker = "." if len(losses) == 1 else ""
        axes.plot(run.tokens[indices], losses, marker=marker, color=colour, linewidth=1)
        valid = run.valid.get(comparison.source or "", {})
        axes.plot(
            run.tokens[[*valid]], [*valid.values()], "o", c=colour, mec="black", ms=4, zorder=3
        )
    axes.set(xlabel="tokens", ylabel="loss (dots: validation)" if comparison.source else "loss")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_perplexity(axes: Axes, comparison: Comparison, cost: str) -> None:
    """Each run's path ends in a dot, which is hollow until the run has finished."""
    ends = {}
    for run, colour in zip(comparison.runs, cycle(COLOURS)):
        indices, values = comparison.perplexity(run)
        spent = getattr(run, cost)[indices]
        face = colour if run.is_finished else "white"
        axes.plot(spent, values, color=colour, linewidth=1, alpha=0.5)
        axes.plot(spent[-1:], values[-1:], "o", color=colour, markerfacecolor=face, zorder=3)
        ends[run.name] = np.concatenate([spent[-1:], values[-1:]])
    for runs, dash in zip(comparison.scaling_curves().values(), cycle(DASHES)):
        axes.plot(*np.transpose([ends[run.name] for run in runs]), color="black", ls=dash)
    axes.set(xlabel=COSTS[cost], ylabel=_literal(comparison.measure))
    _choose_scale(axes.xaxis, axes.set_xscale)
    _choose_scale(axes.yaxis, axes.set_yscale)


def _choose_scale(axis: Axis, set_scale: Callable[[str], None]) -> None:
    """Logarithmic, unless the range is too narrow to hold two of its labels."""
    low, high = axis.get_data_interval()
    if high > 4 * low:
        set_scale("log")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _literal(text: str) -> str:
    """matplotlib reads what stands between two dollars as TeX."""
    return text.replace("$", r"\$")
