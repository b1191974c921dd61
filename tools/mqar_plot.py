"""Draw and print the results of tools/mqar.py: accuracy against width, a panel for each length.

    python tools/mqar_plot.py runs/mqar mqar.png

A point is the best learning rate's mean over the seeds. The sweep need not have finished.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

BUDGET = ("vocab_size", "batch_tokens", "steps", "cycles")
Accuracies = dict[int, dict[str, dict[int, float]]]  # by length, model and width


def best_accuracies(results: list[dict[str, Any]]) -> Accuracies:
    seeds = defaultdict(list)
    for result in results:
        run = result["run"]
        seeds[run["length"], run["model"], run["width"], run["lr"]].append(result["accuracy"])
    best: Accuracies = {}
    for length, model, width, lr in sorted(seeds, key=lambda k: (k[0], len(k[1]), *k[1:])):
        name = f"Mamba-2, N = {model}" if model.isdigit() else model
        curve = best.setdefault(length, {}).setdefault(name, {})
        curve[width] = max(curve.get(width, 0.0), mean(seeds[length, model, width, lr]))
    return best


def draw(best: Accuracies, title: str) -> Figure:
    figure = Figure(figsize=(3 + 3.3 * len(best), 3.6), layout="constrained")
    panels = figure.subplots(1, len(best), sharey=True, squeeze=False)[0]
    names = list(dict.fromkeys(name for curves in best.values() for name in curves))
    lines = {}
    for panel, (length, curves) in zip(panels, best.items(), strict=True):
        for name, curve in curves.items():
            style = "x--" if name.startswith("attention") else "o-"
            colour = f"C{names.index(name)}"
            (lines[name],) = panel.plot(list(curve), list(curve.values()), style, color=colour)
        widths = sorted({width for curve in curves.values() for width in curve})
        panel.set_xscale("log", base=2)
        panel.set_xticks(widths, map(str, widths))
        panel.set(xlabel="width", title=f"T = {length}, {length // 4} pairs", ylim=(-0.03, 1.03))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("accuracy")
    figure.legend(lines.values(), lines, loc="outside right center")
    figure.suptitle(title, fontsize="medium")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("image", type=Path, metavar="IMAGE")
    args = parser.parse_args(argv)

    results = [json.loads(path.read_bytes()) for path in args.folder.glob("T*-seed*.json")]
    budgets = {tuple(result["run"][key] for key in BUDGET) for result in results}
    if not budgets:
        parser.error(f"{args.folder} holds no results of tools/mqar.py.")
    if len(budgets) > 1:
        parser.error(f"The runs in {args.folder} differ in one of {', '.join(BUDGET)}.")
    vocab_size, batch_tokens, steps, _ = budgets.pop()

    best = best_accuracies(results)
    for length, curves in best.items():
        for name, curve in curves.items():
            cells = "".join(f"  width {width}: {value:.3f}" for width, value in curve.items())
            print(f"T = {length}  {name:17}{cells}")
    title = f"Recall after {steps:,} steps of {batch_tokens:,} tokens, vocabulary {vocab_size:,}"
    draw(best, title).savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
