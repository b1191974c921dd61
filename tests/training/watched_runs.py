"""Runs that write down what their model was fed, and `m2m inspect` to set beside that."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np

from mamba2_megatron.cli.main import main
from mamba2_megatron.training.step import TrainStep
from tests.data.helpers import write_with_megatron
from tests.training import faults
from tests.training.runs import train

# A model so small that a launch costs little more than its process.
SPECK = (
    *("model.pattern=M", "model.d_model=8", "model.d_state=4", "model.head_dim=8"),
    *("model.vocab_size=4096", "data.seq_len=8", "train.global_batch=4", "train.steps=20"),
)


def counting(prefix, first, samples=100):
    """Each token is unlike any other, so a row's first token says which sample it is."""
    return write_with_megatron(prefix, [np.arange(first, first + 8 * samples + 1)])


def _write_down_batches(folder):
    original = TrainStep.forward_backward

    def forward_backward(self, tokens, *rest):
        with Path(folder, f"{os.environ['RANK']}.jsonl").open("a") as file:
            file.write(json.dumps(tokens.tolist()) + "\n")
        return original(self, tokens, *rest)

    TrainStep.forward_backward = forward_backward


def watch(run_dir, *overrides, ranks=1, fault=None, base=SPECK, **options):
    """Train. Return the global batches that the model was fed, and what the job printed."""
    folder = run_dir.parent / "batches"
    folder.mkdir(exist_ok=True)
    hook = partial(faults.several, partial(_write_down_batches, folder), *filter(None, [fault]))
    hooks = dict.fromkeys(range(ranks), hook)
    output = train(run_dir, *overrides, ranks=ranks, faults=hooks, base=base, **options)
    by_rank = []
    for path in sorted(folder.iterdir()):
        by_rank.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    shares_by_step = zip(*by_rank, strict=True)
    return [[row for share in shares for row in share] for shares in shares_by_step], output


def inspect(capsys, run, step, *options):
    capsys.readouterr()
    status = main(["inspect", str(run), f"--step={step}", "--json", *options])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return [json.loads(line) for line in printed.out.splitlines()]


def inspected_tokens(capsys, run, steps, *options):
    return [[row["tokens"] for row in inspect(capsys, run, step, *options)] for step in steps]


def refusal(capsys, run, step, *options):
    capsys.readouterr()
    assert main(["inspect", str(run), f"--step={step}", *options]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    return printed.err
