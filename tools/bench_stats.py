"""Time a step with per-layer statistics beside a plain one, on one GPU.

python tools/bench_stats.py
python tools/bench_stats.py model=mamba2_130m train.global_batch=32 train.precision=fp8
"""

import argparse
import json

import torch
from timing import machine, require, require_finite, wall_ms

from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.batches import observed_rows
from mamba2_megatron.training.engine import TorchEngine
from mamba2_megatron.training.monitor import Monitor

DEFAULTS = "model=mamba2_130m", "train.global_batch=64", "train.micro_batch=8"
GPU = torch.device("cuda:0")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help=f"for m2m train, after {' '.join(DEFAULTS)}")
    args = parser.parse_args()
    require(parser)
    settings = dict(override.split("=", 1) for override in (*DEFAULTS, *args.overrides))
    config = load_config([*map("=".join, settings.items())]).for_ranks(1).for_device(GPU.type)
    engine = TorchEngine(config, Mesh(config.parallel, GPU.type), GPU)
    engine.load(lambda part: part.fill(torch.empty(part.shape, device=GPU), None))
    rows = config.train.global_batch
    tokens = torch.randint(config.model.vocab_size, (rows, config.data.seq_len + 1))
    batch = Batch(tokens, None)
    sample = Batch(tokens[: observed_rows(rows)], None)
    monitor = Monitor(engine, GPU)

    steps = {
        "plain_ms": lambda: engine.step(batch, 1e-4),
        "with_statistics_ms": lambda: monitor.step(batch, 1e-4, sample),
    }
    for step in steps.values():
        wall_ms(step, repeats=2, rounds=1)  # compiles, and records the graphs
    found = {name: wall_ms(step, repeats=1, rounds=5) for name, step in steps.items()}
    last = engine.step(batch, 1e-4)
    require_finite([last.loss, last.grad_norm])
    plain, observed = found.values()
    found["percent_of_the_run"] = 100 * (observed - plain) / (config.run.stats_every * plain)
    print(json.dumps(machine() | settings | found))


if __name__ == "__main__":
    main()
