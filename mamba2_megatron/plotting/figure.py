"""The panels of `m2m plot`."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mamba2_megatron.plotting import inside
from mamba2_megatron.plotting.axes import choose_scale, literal, tick_counts
from mamba2_megatron.plotting.comparison import Comparison, mean_losses

INSIDE = "steps", "layers"
COSTS = {"flops": "training FLOPs", "hours": "hours on the clock"}
COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
DASHES = ["-", "--", ":", "-."]
MARKERS = "osv^DPX*<>"
LEGEND_ROWS = 16


def draw(
    comparison: Comparison,
    panels: Sequence[str],
    title: str = "",
    statistics: Sequence[str] | None = None,
) -> Figure:
    """A run has one colour throughout. The panels `INSIDE` one run come below the others."""
    legend = _legend(comparison, panels)
    legend_columns = math.ceil(len(legend) / LEGEND_ROWS)
    legend_width = legend_columns * (0.6 + 0.07 * max(map(len, legend), default=0))

    first = comparison.runs[0]
    compared = [panel for panel in panels if panel not in INSIDE]
    drawn: list[str] = []
    if "layers" in panels:
        columns, drawn = inside.read_statistics(first.folder, statistics)
    # The rows and columns of each block of panels. One grid for all could not be laid out.
    blocks = [(1, len(compared))] * bool(compared) + [(1, 3)] * ("steps" in panels)
    blocks += [(math.ceil(len(drawn) / 3), min(3, len(drawn)))] * bool(drawn)
    rows, widths = zip(*blocks, strict=True)
    figure = Figure((4 * max(widths) + legend_width, 1 + 3 * sum(rows)), layout="constrained")
    parts = figure.subfigures(len(blocks), squeeze=False, height_ratios=rows)[:, 0]
    cells = (
        part.add_subplot(*shape, number)
        for part, shape in zip(parts, blocks, strict=True)
        for number in range(1, math.prod(shape) + 1)
    )

    for panel in compared:
        _draw_compared(next(cells), comparison, panel)
    if "steps" in panels:
        inside.draw_steps(next(cells), next(cells), next(cells), first)
    for statistic in drawn:
        inside.draw_layers(next(cells), first, columns, statistic)
    if legend:
        place: Any = "outside right upper" if sum(rows) > 1 else "outside right center"
        figure.legend(legend.values(), legend, loc=place, ncols=legend_columns, fontsize="small")
    figure.suptitle(literal(title))
    return figure


def _legend(comparison: Comparison, panels: Sequence[str]) -> dict[str, Line2D]:
    legend = {}
    if set(panels) - set(INSIDE):
        runs = zip(comparison.runs, cycle(COLOURS))
        legend = {literal(run.name): Line2D([], [], color=colour) for run, colour in runs}
    if set(panels) & set(COSTS):
        curves = zip(comparison.scaling_curves(), cycle(DASHES))
        legend |= {f"{kind} ": Line2D([], [], color="black", ls=dash) for kind, dash in curves}
    if len(comparison.runs) == 1:
        marks = inside.legend_of_marks(comparison.runs[0])
        legend |= {f"{kind} ": line for kind, line in marks.items()}
    return legend


def _draw_compared(axes: Axes, comparison: Comparison, panel: str) -> None:
    if panel in COSTS:
        _draw_perplexity(axes, comparison, panel)
    else:
        (_draw_losses if panel == "loss" else _draw_scores)(axes, comparison)
        tick_counts(axes.xaxis)
        if len(comparison.runs) == 1:
            inside.draw_marks(axes, comparison.runs[0], in_tokens=True)
    axes.grid(alpha=0.3)


def _draw_scores(axes: Axes, comparison: Comparison) -> None:
    """Each task's score has a marker of its own."""
    markers = dict(zip(comparison.task_scores(), cycle(MARKERS)))
    for run, colour in zip(comparison.runs, cycle(COLOURS)):
        for key in filter(run.scores.__contains__, markers):
            tokens = np.interp([*run.scores[key]], run.steps, run.tokens)
            axes.plot(tokens, [*run.scores[key].values()], marker=markers[key], c=colour, lw=1)
    handles = [Line2D([], [], color="black", marker=marker, lw=0) for marker in markers.values()]
    axes.legend(handles, map(literal, markers), fontsize="x-small")
    axes.set(xlabel="tokens", ylabel="score")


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
    axes.set(xlabel=COSTS[cost], ylabel=literal(comparison.measure))
    choose_scale(axes.xaxis, axes.set_xscale)
    choose_scale(axes.yaxis, axes.set_yscale)
