"""Find how many tokens a recipe needs to reach a baseline's validation loss, through m2m train.

    python tools/compare_recipes.py --recipe recipe=fast --output runs/fast \\
        model=mamba2_130m data.train=web data.valid=web-valid train.steps=1000 train.global_batch=32

The overrides reach every run, so the batch is equal. On the first seed, each side's rate is doubled
or halved until its best has a worse one on both sides. A side that names optim.lr is not tuned.
The recipe then runs whole schedules of several lengths, and the length that matches the baseline
is interpolated between two of them. The same command goes on from the runs that have finished.
"""

import argparse
import hashlib
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.plotting.history import History, read_histories

MOST_RUNS = 8  # in one search
LENGTH_RATIO = 1.2  # between the schedules that the match is interpolated in

Losses = Callable[[Sequence[float]], list[float]]  # for several values of one setting


def tune_rate(losses_at: Losses, start: float) -> dict[float, float]:
    """The loss at each rate that was tried. The lowest is at neither edge."""
    losses: dict[float, float] = {}
    rates = [start / 2, start, start * 2]
    while rates:
        if len(losses) >= MOST_RUNS:
            raise UserError(f"The best rate is still at an edge of {losses}. Change --rate.")
        losses |= zip(rates, losses_at(rates), strict=True)
        best = min(sorted(losses), key=losses.__getitem__)
        rates = [rate for rate in (best / 2, best * 2) if rate not in losses]
    return dict(sorted(losses.items()))


def steps_to_reach(losses_at: Losses, target: float, start: int) -> tuple[float, dict[int, float]]:
    """The length of schedule that ends at `target`, and the loss at each length that was tried."""
    steps = start
    losses = {steps: losses_at([steps])[0]}
    is_too_long = losses[steps] <= target
    while len(losses) < MOST_RUNS:
        before = steps
        steps = math.floor(steps / LENGTH_RATIO) if is_too_long else math.ceil(steps * LENGTH_RATIO)
        losses[steps] = losses_at([steps])[0]
        if (losses[steps] <= target) != is_too_long and math.isfinite(sum(losses.values())):
            share = (losses[before] - target) / (losses[before] - losses[steps])
            return before * (steps / before) ** share, dict(sorted(losses.items()))
    raise UserError(f"No two of these lengths end on either side of {target:.4f}: {losses}")


@dataclass
class Runs:
    folder: Path
    common: list[str]
    jobs: int

    def losses(self, side: Sequence[str], setting: str) -> Losses:
        def losses_at(values: Sequence[float]) -> list[float]:
            with ThreadPoolExecutor(self.jobs) as pool:
                return list(pool.map(self.loss, ([*side, f"{setting}={v}"] for v in values)))

        return losses_at

    def loss(self, own: Sequence[str]) -> float:
        """At the end of the schedule. Infinite if the run diverged."""
        history = self.history(own)
        loss = final_loss(history) if history else math.inf
        print(f"{loss:.4f}  {shlex.join(own)}", flush=True)
        return loss

    def history(self, own: Sequence[str]) -> History | None:
        """Train, unless that is done. None if the run diverged."""
        # The last for each setting, in one order, so that a run is found again.
        overrides = sorted({o.partition("=")[0]: o for o in [*self.common, *own]}.values())
        run = self.folder / hashlib.sha256(shlex.join(overrides).encode()).hexdigest()[:12]
        log = run.with_suffix(".log")
        command = [sys.executable, "-m", "mamba2_megatron", "train", *overrides, f"run.dir={run}"]
        with log.open("w") as output:
            status = subprocess.run(command, stdout=output, stderr=output).returncode
        if status and "The run has diverged" in log.read_text():
            return None
        if status:
            raise UserError(f"A run failed. See {log}.")
        return read_histories([run])[0]


def final_loss(history: History) -> float:
    """The mean over the validation sources."""
    last = [losses.get(len(history.steps) - 1) for losses in history.valid.values()]
    if not history.is_finished or not last or None in last:
        raise UserError(f"{history.folder} has no validation loss at the end of its schedule.")
    loss = mean(last)
    return math.inf if math.isnan(loss) else loss


def with_best_rate(runs: Runs, side: list[str], tuning: list[str], rate: float) -> dict[str, Any]:
    if any(override.startswith("optim.lr=") for override in side):
        return {"overrides": side}
    losses = tune_rate(runs.losses([*side, *tuning], "optim.lr"), rate)
    return {"overrides": [*side, f"optim.lr={min(losses, key=losses.get)}"], "by_rate": losses}


def compare(args: argparse.Namespace) -> dict[str, Any]:
    config = load_config(args.overrides)
    sides = shlex.split(args.baseline), shlex.split(args.recipe)
    for side in sides:
        own = load_config([*args.overrides, *side])
        if (own.tokens_per_step, own.train.steps) != (config.tokens_per_step, config.train.steps):
            raise UserError(f"{shlex.join(side)} changes the batch or the steps. Give those once.")
    args.output.mkdir(parents=True, exist_ok=True)
    runs = Runs(args.output, args.overrides, args.jobs)
    rate = args.rate or config.optim.lr
    guess = round(config.train.steps / args.expect)
    first_seed = f"train.seed={args.seeds[0]}"
    baseline = with_best_rate(runs, sides[0], [first_seed], rate)
    recipe = with_best_rate(runs, sides[1], [first_seed, f"train.steps={guess}"], rate)

    seeds = {}
    for seed in args.seeds:
        target = runs.loss([*baseline["overrides"], f"train.seed={seed}"])
        losses_at = runs.losses([*recipe["overrides"], f"train.seed={seed}"], "train.steps")
        steps, losses = steps_to_reach(losses_at, target, guess)
        saving = config.train.steps / steps
        seeds[seed] = {"baseline_loss": target, "by_steps": losses, "times_fewer_tokens": saving}
        print(f"Seed {seed}: {target:.4f} on {saving:.2f} times fewer tokens", flush=True)
    return {"common": args.overrides, "baseline": baseline, "recipe": recipe, "seeds": seeds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    add("--output", type=Path, required=True, help="a folder for the runs and result.json")
    add("--recipe", required=True, help="its overrides")
    add("--baseline", default="", help="its overrides (default: the paper's recipe)")
    add("--rate", type=float, help="where tuning starts (default: the model's own rate)")
    add("--expect", type=float, default=1.4, help="the saving at which the recipe is tuned")
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--jobs", type=int, default=1, help="runs that share the device while tuning")
    args = parser.parse_args()
    try:
        result = compare(args)
    except UserError as error:
        sys.exit(str(error))
    (args.output / "result.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
