"""Time whole steps, with the optimizer, on DeepSpeed and on the default engine, on one GPU.

python tools/bench_engines.py
python tools/bench_engines.py --stages 2 --case "model=mamba2_1_3b train.micro_batch=4"
"""

import argparse
import gc
import json

import torch
import torch.distributed as dist
from timing import machine, require, require_finite, wall_ms

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.engine import TorchEngine
from mamba2_megatron.training.libraries import import_deepspeed

CASE = "model=mamba2_130m train.micro_batch=16"
GPU = torch.device("cuda:0")


def tokens_per_second(config: Config) -> float:
    from mamba2_megatron.training.zero.engine import ZeroEngine

    engine: TorchEngine | ZeroEngine
    if config.parallel.engine == "deepspeed":
        engine = ZeroEngine(config, GPU)
    else:
        engine = TorchEngine(config, Mesh(config.parallel, GPU.type), GPU)
    engine.load(lambda part: part.fill(torch.empty(part.shape, device=GPU), None))
    rows, length = config.train.global_batch, config.data.seq_len
    batch = Batch(torch.randint(config.model.vocab_size, (rows, length + 1)), None)
    results = []

    def step() -> None:
        results.append(engine.step(batch, 1e-4))

    wall_ms(step, repeats=2, rounds=1)  # compiles, and records the graphs
    milliseconds = wall_ms(step, repeats=1, rounds=5)
    require_finite(result.loss + result.grad_norm for result in results)
    engine.close()
    return 1000 * rows * length / milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--case", action="append", help="overrides, as for m2m train; repeatable")
    parser.add_argument("--stages", nargs="+", type=int, choices=[1, 2, 3], default=[1, 2, 3])
    parser.add_argument("--micro-batches", type=int, default=2, help="in each step")
    args = parser.parse_args()
    require(parser)
    import_deepspeed(GPU)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    print(json.dumps(machine("deepspeed")))
    engines = {"default": ""} | {
        f"ZeRO {n}": f"parallel.engine=deepspeed parallel.zero_stage={n}" for n in args.stages
    }
    for case in args.case or [CASE]:
        micro_batch = load_config(case.split()).train.micro_batch
        if not micro_batch:
            parser.error(f"--case {case!r} needs a train.micro_batch")
        batch, rates = f"train.global_batch={micro_batch * args.micro_batches}", {}
        for name, engine in engines.items():
            config = load_config(f"{case} {batch} {engine}".split()).for_ranks(1)
            rates[name] = tokens_per_second(config.for_device(GPU.type))
            share = rates[name] / rates["default"]
            print(f"{case}, {name}: {rates[name]:,.0f} tokens/s, {share:.0%}", flush=True)
            for _ in range(2):  # one pass frees a DeepSpeed engine, and a second its weights
                gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
