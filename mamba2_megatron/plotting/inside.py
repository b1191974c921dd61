"""The panels that look inside one run: its rows by step, and its layers by step."""

import math
import re
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.lines import Line2D

from mamba2_megatron.errors import UserError
from mamba2_megatron.plotting.axes import choose_scale, literal, tick_counts, tick_powers
from mamba2_megatron.plotting.history import VALID, History
from mamba2_megatron.training.metrics import STATS_FILE, Row, read_rows
from mamba2_megatron.training.scores import EVAL_LOSS

USUAL_STATISTICS = [
    *("grad_norm", "update_ratio", "weight_norm", "output_rms", "output_max", "residual_rms"),
    *("dt_max", "state_rms", "q_rms", "k_rms", "load_max", "fp8_saturation"),
]
MARK_STYLES: dict[str, dict[str, Any]] = {
    "phase": {"color": "black", "ls": "-", "lw": 1},
    "resume": {"color": "deepskyblue", "ls": ":", "lw": 1.5},
    "rollback": {"color": "magenta", "ls": "--", "lw": 1.5},
}
MOST_LAYER_LABELS = 14
MOST_NAMED_SOURCES = 6
MOST_FULL_MARKS = 10  # of a kind. More would hide the curves, so they become ticks
MOST_COLUMNS = 120  # of a panel of layers. Each needs a pixel or two, or it might not be drawn

TRAIN = "train_loss/"
WAITS = "data_wait_s", "slowest_rank_lag_s"
STEP_KEYS = "loss", "grad_norm", "skipped", "tokens", *WAITS, TRAIN, VALID


class Columns:
    """The steps and values of each key with one of the `prefixes`. NaN if it was not finite."""

    def __init__(self, rows: Iterable[Row], prefixes: str | tuple[str, ...] = "") -> None:
        self._points: dict[str, array[float]] = {}
        for row in rows:
            for key, value in row.items():
                if key.startswith(prefixes):
                    points = self._points.setdefault(key, array("d"))
                    points.extend((row["step"], math.nan if value is None else value))

    def __getitem__(self, key: str) -> np.ndarray:
        """(2, n)."""
        return np.array(self._points.get(key, []), dtype=float).reshape(-1, 2).T

    def keys(self, prefix: str = "") -> list[str]:
        return [key for key in self._points if key.startswith(prefix)]


def read_statistics(folder: Path, wanted: Sequence[str] | None) -> tuple[Columns, list[str]]:
    """The rows of stats.jsonl, and the statistics to draw."""
    columns = Columns(read_rows(folder, STATS_FILE))
    known = sorted({key.partition("/")[0] for key in columns.keys("") if "/" in key})
    if not known:
        raise UserError(f"{folder} has no per-layer statistics yet: see run.stats_every.")
    if unknown := [name for name in wanted or () if name not in known]:
        raise UserError(f"--stats names {unknown[0]}. This run has: {', '.join(known)}.")
    return columns, list(wanted or filter(known.__contains__, USUAL_STATISTICS))


def draw_marks(axes: Axes, run: History, in_tokens: bool = False) -> None:
    for kind, steps in run.marks.items():
        height = 1 if len(steps) <= MOST_FULL_MARKS else 0.03
        for place in np.interp(steps, run.steps, run.tokens) if in_tokens else np.add(steps, 0.5):
            axes.axvline(place, ymax=height, **MARK_STYLES[kind])


def legend_of_marks(run: History) -> dict[str, Line2D]:
    kinds = (kind for kind, steps in run.marks.items() if steps)
    return {kind: Line2D([], [], **MARK_STYLES[kind]) for kind in kinds}


def draw_steps(loss: Axes, gradient: Axes, time: Axes, run: History) -> None:
    """Every step, with no smoothing, so that a spike shows."""
    rows = Columns(read_rows(run.folder), STEP_KEYS)
    undone = Columns(read_rows(run.folder, "metrics.abandoned.jsonl"), STEP_KEYS)
    _draw_sources(loss, rows)
    for key in rows.keys(VALID):
        loss.plot(*rows[key], "o", mec="black", ms=4, zorder=3, label=literal(key))
    for key, scores in run.scores.items():
        if key.startswith(EVAL_LOSS):
            loss.plot([*scores], [*scores.values()], "s", mec="k", ms=4, label=literal(key))
    for axes, key in (loss, "loss"), (gradient, "grad_norm"):
        axes.plot(*rows[key], color="black", lw=0.7, label=key)
        if undone[key].size:  # a spike is drawn at the edge, or it would flatten the rest
            steps, values = undone[key]
            edge = 2 * np.nanmax(rows[key][1], initial=0) or np.inf
            axes.plot(steps, values.clip(max=edge), "x", color="grey", ms=4, label="undone")
        if skipped := [step for step, was in rows["skipped"].T if was]:
            at_the_top = axes.get_xaxis_transform()
            axes.plot(skipped, [0.97] * len(skipped), "rv", transform=at_the_top, label="skipped")

    steps, speed = rows["tokens_per_s"]
    added = np.diff(rows["tokens"][1], prepend=0 if steps[0] == 1 else np.nan)
    time.plot(steps, added / speed, color="black", lw=0.7, label="whole step")
    for key in WAITS:
        if rows[key].size:
            time.plot(*rows[key], lw=0.7, label=key)

    for axes, label in (loss, "loss"), (gradient, "gradient norm"), (time, "seconds"):
        axes.set(xlabel="step", ylabel=label)
        tick_counts(axes.xaxis)
        axes.grid(alpha=0.3)
        axes.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize="x-small", ncols=2
        )
        draw_marks(axes, run)
    for axes in gradient, time:
        choose_scale(axes.yaxis, axes.set_yscale)


def _draw_sources(axes: Axes, rows: Columns) -> None:
    """Of many sources, those whose loss jumped most get the colours."""
    sources = rows.keys(TRAIN)
    if len(sources) == 1:  # whose loss is the run's
        return
    sources.sort(key=lambda key: -np.nanmax(np.diff(rows[key][1]), initial=0))
    others = sources[MOST_NAMED_SOURCES:]
    for key in others:
        label = f"{len(others)} other source(s)" if key == others[0] else None
        axes.plot(*rows[key], color="lightgrey", lw=0.7, label=label)
    for key in sources[:MOST_NAMED_SOURCES]:
        axes.plot(*rows[key], lw=0.7, label=literal(key))


def draw_layers(axes: Axes, run: History, columns: Columns, statistic: str) -> None:
    """The first layer is at the bottom. Red is not finite."""
    keys = columns.keys(f"{statistic}/")
    steps = np.unique(np.concatenate([columns[key][0] for key in keys]))
    values = np.zeros((len(keys), len(steps)))
    for row, (its_steps, its_values) in zip(values, map(columns.__getitem__, keys), strict=True):
        row[np.searchsorted(steps, its_steps)] = its_values

    edges, values = _in_columns(steps, values, np.minimum if "_min" in statistic else np.maximum)
    grid = edges, np.arange(len(keys) + 1) - 0.5
    positive = values[values > 0]
    is_wide = len(positive) and positive.max() > 10 * positive.min()
    colours = LogNorm() if is_wide else Normalize()
    mesh = axes.pcolormesh(*grid, values, norm=colours, cmap=colormaps["viridis"], rasterized=True)
    if np.isnan(values).any():
        faults = np.ma.masked_equal(np.isnan(values), False)
        axes.pcolormesh(*grid, faults, cmap=ListedColormap(["red"]), rasterized=True)
    bar = axes.figure.colorbar(mesh, ax=axes, pad=0.02)
    if is_wide:
        tick_powers(bar.ax.yaxis, positive.min(), positive.max())

    labelled = range(0, len(keys), math.ceil(len(keys) / MOST_LAYER_LABELS))
    labels = [_label(keys[index].partition("/")[2], run) for index in labelled]
    axes.set_yticks(labelled, labels, fontsize="small")
    tick_counts(axes.xaxis)
    axes.set(xlabel="step", title=literal(statistic))
    draw_marks(axes, run)


def _in_columns(
    steps: np.ndarray, values: np.ndarray, worst: np.ufunc
) -> tuple[np.ndarray, np.ndarray]:
    """The columns' edges and values. Close steps share one, which shows the worst of them."""
    width = (steps[-1] - steps[0] + 1) / MOST_COLUMNS
    bins, starts = np.unique((steps - steps[0]) // width, return_index=True)
    centres = steps if width <= 1 else steps[0] + (bins + 0.5) * width
    # Each colour reaches halfway to its neighbours.
    ends = centres[0] - max(width, 1) / 2, centres[-1] + max(width, 1) / 2
    edges = np.concatenate([ends[:1], (centres[1:] + centres[:-1]) / 2, ends[1:]])
    return edges, worst.reduceat(values, starts, axis=1)


def _label(layer: str, run: History) -> str:
    """Such as "3 M", with the layer's letter."""
    match = re.fullmatch(r"layers\.(\d+)", layer)
    return literal(f"{match[1]} {run.model.pattern[int(match[1])]}" if match else layer)
