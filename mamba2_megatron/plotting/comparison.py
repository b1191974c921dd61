"""Runs side by side: one measure of perplexity for all, and which runs make a scaling curve."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import parameter_count
from mamba2_megatron.plotting.history import History
from mamba2_megatron.training.scores import EVAL_LOSS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    runs: list[History]
    source: str | None  # of validation. With none, the training loss stands in for it

    @property
    def measure(self) -> str:
        return f"perplexity on {self.source}" if self.source else "training perplexity"

    def perplexity(self, run: History) -> tuple[np.ndarray, np.ndarray]:
        """Indices into the run's arrays, and the perplexity at each. They may be empty."""
        if self.source is None:
            indices, losses = mean_losses(run, points=20)
        else:
            measured = run.valid.get(self.source, {})
            indices, losses = np.array([*measured], dtype=int), np.array([*measured.values()])
        with np.errstate(over="ignore"):
            return indices, np.exp(losses)

    def scaling_curves(self) -> dict[str, list[History]]:
        """Finished runs with the same kinds of layer, smallest first, if no two are of a width."""
        kinds: dict[str, list[History]] = {}
        for run in sorted(self.runs, key=lambda run: run.flops[-1]):
            if run.is_finished and len(self.perplexity(run)[0]):
                kinds.setdefault(_kind(run.model), []).append(run)
        return {
            kind: runs
            for kind, runs in kinds.items()
            if len({run.model.d_model for run in runs}) == len(runs) > 1
        }

    def task_scores(self) -> list[str]:
        """Keys such as acc/piqa. A task's perplexity would dwarf the others, so it is left out."""
        keys = dict.fromkeys(key for run in self.runs for key in run.scores)
        return [key for key in keys if not key.startswith(EVAL_LOSS) and "perplexity/" not in key]

    def table(self) -> str:
        rows = [["run", "parameters", "steps", "tokens", "FLOPs", "hours", self.measure]]
        for run in self.runs:
            indices, values = self.perplexity(run)
            last = f"{values[-1]:.5g}" if len(values) else "none"
            if len(values) and indices[-1] < len(run.steps) - 1:
                last = f"(step {run.steps[indices[-1]]:.0f}) {last}"
            spent = (f"{total[-1]:.3g}" for total in (run.tokens, run.flops, run.hours))
            steps = f"{run.steps[-1]:.0f}/{run.planned_steps}"
            rows.append([run.name, f"{parameter_count(run.model):,}", steps, *spent, last])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
        return "\n".join(map("  ".join, lines))


def compare(runs: list[History], source: str | None) -> Comparison:
    """Perplexities on different texts are never mixed."""
    sources = Counter(name for run in runs for name in run.valid)
    if source is not None and source not in sources:
        raise UserError(f"--valid is {source}. These runs have: {', '.join(sources) or 'none'}.")
    source = source or max(sources, key=sources.__getitem__, default=None)
    if source and (lacking := [run.name for run in runs if source not in run.valid]):
        logger.warning("No validation on %s, so only a loss curve: %s.", source, ", ".join(lacking))
    return Comparison(runs, source)


def mean_losses(run: History, points: int) -> tuple[np.ndarray, np.ndarray]:
    """The last index and the mean finite training loss of at most so many equal stretches."""
    length = math.ceil(len(run.loss) / points)  # or some would be twice as long, and so smoother
    stretches = np.array_split(run.loss, math.ceil(len(run.loss) / length))
    finite = (losses[np.isfinite(losses)] for losses in stretches)
    means = [losses.mean() if len(losses) else np.nan for losses in finite]
    return np.cumsum([len(losses) for losses in stretches]) - 1, np.array(means)


def _kind(model: ModelConfig) -> str:
    kinds = model.kinds.values()
    names = [kind.architecture() or "" for kind in kinds]
    name = max(names, key=len)  # one may refine another
    if len(names) == 1 or not all(each and name.startswith(each) for each in names):
        name = " + ".join(kind.name for kind in kinds)
    return ", ".join([name, *(variation for kind in kinds for variation in kind.variations())])
