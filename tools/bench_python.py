"""How long the drop-in layer keeps Python busy, forward and backward, on one GPU in bf16.

python tools/bench_python.py           # the 130M model's layer, alone and in a stack of 24
python tools/bench_python.py --model   # also inside mamba_ssm's 130M model
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import torch
from timing import kernel_ms, machine, require, wall_ms
from torch import nn

from mamba2_megatron import Mamba2

D_MODEL, LAYERS, LENGTH = 768, 24, 2048
LIKE: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}


def stack_call(layers: int) -> Callable[[], object]:
    """At batch 2 the GPU is the quicker of the two, so the wall time is Python's."""
    stack = nn.Sequential(*(Mamba2(D_MODEL, **LIKE) for _ in range(layers)))
    u = torch.randn(2, LENGTH, D_MODEL, requires_grad=True, **LIKE)
    leaves = [u, *stack.parameters()]
    return lambda: torch.autograd.grad(stack(u), leaves, u.detach())


def model_call(batch: int) -> Callable[[], object]:
    """There is no loss, whose GPU time would hide some of Python's."""
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    config = MambaConfig(d_model=D_MODEL, n_layer=LAYERS, ssm_cfg={"layer": "Mamba2"})
    model = MambaLMHeadModel(config, **LIKE)
    for block in model.backbone.layers:
        block.mixer = Mamba2(D_MODEL, layer_idx=block.layer_idx, **LIKE)
    tokens = torch.randint(config.vocab_size, (batch, LENGTH), device="cuda")

    def call() -> None:
        model.zero_grad()
        logits = model(tokens).logits
        logits.backward(logits.detach())

    return call


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="store_true")
    args = parser.parse_args()
    require(parser)
    calls = {"one layer": (stack_call(1), 50), f"{LAYERS} layers": (stack_call(LAYERS), 3)}
    if args.model:
        calls |= {f"model at batch {batch}": (model_call(batch), 3) for batch in (2, 16)}
    print(json.dumps(machine()))
    walls = {}
    for name, (call, repeats) in calls.items():
        wall_ms(call, repeats=2, rounds=1)  # compiles and warms up
        walls[name] = wall_ms(call, repeats, rounds=5)
    for name, (call, _) in calls.items():  # last, because launches stay slower after profiling
        gpu = sum(kernel_ms(call, repeats=1).values())
        print(f"{name}: {walls[name]:.2f} ms of wall time, {gpu:.2f} ms on the GPU", flush=True)


if __name__ == "__main__":
    main()
