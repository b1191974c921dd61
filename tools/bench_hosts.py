"""Time our layer against the one it replaces, on one GPU in bf16.

python tools/bench_hosts.py megatron    # Megatron-Core's MambaMixer, on the same linear layers
python tools/bench_hosts.py mamba_ssm   # mamba_ssm's Mamba2
python tools/bench_hosts.py decode      # the same, one token at a time in a CUDA graph

It needs mamba_ssm, unless --no-peer is given.
"""

import argparse
import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from timing import kernel_ms, machine, require, wall_ms
from torch import Tensor, nn

from mamba2_megatron import Mamba2

# d_model, groups, batch, length: the layers of the 130M, 2.7B and 8B hybrid models.
SHAPES = {"130m": (768, 1, 16, 2048), "2_7b": (2560, 1, 4, 2048), "8b": (4096, 8, 2, 8192)}
LIKE: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}


def megatron_mixer(who: str, d_model: int, groups: int) -> nn.Module:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
    from megatron.core.transformer import TransformerConfig

    from mamba2_megatron.interop.megatron.mixer import Mixer

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=d_model,
        num_attention_heads=1,
        mamba_num_groups=groups,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    linears = MambaMixerSubmodules(
        tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    )
    collection = ProcessGroupCollection.use_mpu_process_groups()
    kind = Mixer if who == "ours" else MambaMixer
    return kind(config, linears, d_model, pg_collection=collection).bfloat16()


def mamba_ssm_layer(who: str, d_model: int, groups: int) -> nn.Module:
    kind = Mamba2 if who == "ours" else import_module("mamba_ssm").Mamba2
    return kind(d_model, ngroups=groups, **LIKE)


def training_call(layer: nn.Module, u: Tensor) -> Callable[[], object]:
    def call() -> object:
        y = layer(u)
        y = y[0] if isinstance(y, tuple) else y  # Megatron's layers return a bias too
        return torch.autograd.grad(y, [u, *layer.parameters()], u.detach())

    return call


@torch.no_grad()
def decoding_call(layer: Any, u: Tensor) -> Callable[[], object]:
    token, cache = u[:, :1].contiguous(), layer.allocate_inference_cache(len(u), 1)
    layer.step(token, *cache)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.step(token, *cache)
    return lambda: (graph.replay(), layer, token, cache)  # which keeps the graph's inputs alive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=["megatron", "mamba_ssm", "decode"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--no-peer", action="store_true", help="time only our layer")
    args = parser.parse_args()
    require(parser)
    in_megatron = args.host == "megatron"
    build = megatron_mixer if in_megatron else mamba_ssm_layer
    sides = ["ours"] if args.no_peer else ["theirs", "ours"]
    print(
        json.dumps(machine(*["mamba_ssm"] * (not args.no_peer), *["megatron.core"] * in_megatron))
    )
    results = []
    for name in args.shapes:
        d_model, groups, b, T = SHAPES[name]
        layers = {who: build(who, d_model, groups) for who in sides}
        layers["ours"].load_state_dict(layers[sides[0]].state_dict())
        u = torch.randn(*((T, b) if in_megatron else (b, T)), d_model, requires_grad=True, **LIKE)
        row: dict[str, object] = {"host": args.host, "shape": name}
        make_call = decoding_call if args.host == "decode" else training_call
        calls = {who: make_call(layer, u) for who, layer in layers.items()}
        for who, call in calls.items():
            wall_ms(call, repeats=3, rounds=1)  # compiles, tunes and warms up
            torch.cuda.reset_peak_memory_stats()
            row[f"{who}_ms"] = round(wall_ms(call, repeats=10), 4)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            row[f"{who}_peak_mib"] = extra >> 20
        results.append((row, calls))
    for row, calls in results:  # last, because launches stay slower once the profiler has run
        for who, call in calls.items():
            row[f"{who}_kernel_ms"] = round(sum(kernel_ms(call, repeats=3).values()), 4)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
