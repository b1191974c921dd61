"""Train several models for the same time through m2m train, and compare their validation losses.

    python tools/compare_models.py --seconds 24 --output runs/sparse \\
        --model "model.pattern=M-M-M*-M-M- model.mlp_width=2048" \\
        --model "model.pattern=MEMEM*EMEME model.moe.experts=32 model.moe.top_k=2
            model.moe.expert_width=512 model.moe.shared_width=512 model.moe.routed_scale=2" \\
        model.d_model=512 model.d_state=128 model.head_dim=64 model.attn_head_dim=64 \\
        model.attn_kv_heads=4 model.rotary_fraction=0 model.mlp=relu2 model.vocab_size=16384 \\
        data.train=code data.valid=code-valid data.seq_len=1024 train.global_batch=64 \\
        train.valid_samples=1024 train.valid_every=100000 checkpoint.every=0 optim=muon \\
        optim.options.momentum=0.9 optim.lr=8e-3 optim.schedule=wsd optim.decay_share=0.27

A short run gives each model's pace, and so the length of its schedule. Times leave out the first
steps, which compile. Nothing else may use the device meanwhile.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np
from compare_recipes import Runs, final_loss

from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import parameter_count
from mamba2_megatron.plotting.history import History
from mamba2_megatron.training.metrics import read_rows

PACE_STEPS, UNTIMED_STEPS = 30, 3
PARTS = 5  # of a run, for the experts' loads


def step_seconds(history: History) -> np.ndarray:
    """Each of the first steps counts as a usual one."""
    seconds = np.diff(history.hours, prepend=0) * 3600
    seconds[:UNTIMED_STEPS] = np.median(seconds[UNTIMED_STEPS:])
    return seconds


def least_loads(folder: Path) -> list[float]:
    """The lowest load of any expert in a step, averaged over each part of the run."""
    loads = [[row[key] for key in row if key.endswith(".load.min")] for row in read_rows(folder)]
    if not loads[0]:
        return []
    return [part.mean() for part in np.array_split(np.array(loads, float).min(1), PARTS)]


def train_for(runs: Runs, model: str, seconds: float) -> dict[str, Any]:
    def train(steps: int) -> History:
        history = runs.history([*shlex.split(model), f"train.steps={steps}"])
        if history is None:
            raise UserError(f"{model} diverged. Lower its optim.lr.")
        return history

    steps = round(seconds / np.median(step_seconds(train(PACE_STEPS))))
    if steps < PARTS:
        raise UserError(f"{model} would take only {steps} steps. Raise --seconds.")
    history = train(steps)
    return {
        "model": shlex.split(model),
        "parameters": parameter_count(history.model),
        "steps": steps,
        "tokens": int(history.tokens[-1]),
        "seconds": step_seconds(history).sum(),
        "valid_loss": final_loss(history),
        "least_loads": least_loads(history.folder),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    add("--model", action="append", required=True, help="one model's overrides; repeat it")
    add("--seconds", type=float, required=True, help="of training, for each")
    add("--output", type=Path, required=True, help="a folder for the runs and result.json")
    args = parser.parse_args()
    given = [*args.overrides, *shlex.split(" ".join(args.model))]
    if any(override.startswith("train.steps=") for override in given):
        parser.error("--seconds sets train.steps. Leave that out.")
    args.output.mkdir(parents=True, exist_ok=True)
    runs = Runs(args.output, args.overrides, jobs=1)
    results = []
    for model in args.model:
        try:
            results.append(train_for(runs, model, args.seconds))
        except UserError as error:
            sys.exit(str(error))
        print(json.dumps(results[-1]), flush=True)
        report = {"common": args.overrides, "models": results}
        (args.output / "result.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
