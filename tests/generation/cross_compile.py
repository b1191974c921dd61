"""Compile the decoding kernels for a GPU that is not here, outside Triton's interpreter.

Usage: python -m tests.generation.cross_compile CAPABILITY
Prints, as JSON, each kernel's name and whether it waits for the kernel before it.
"""

import json
import sys
from unittest import mock

import torch

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.generation.decoder import Decoder
from mamba2_megatron.interop.load import empty_model
from tests.kernels import cross_compile


def one_step(rows, dtype="bfloat16", **settings):
    model = empty_model(ModelConfig(pattern="MM", **settings), "cpu", getattr(torch, dtype))
    Decoder(model, rows, 1).step(torch.zeros(rows, dtype=torch.int64))


def compile_steps(capability, cases):
    with (
        mock.patch.object(cross_compile, "run", one_step),
        mock.patch("mamba2_megatron.kernels.decode.use_triton", return_value=True),
        mock.patch("mamba2_megatron.kernels.decode.stages.can_overlap", lambda _: capability >= 90),
    ):
        return [k for found in cross_compile.compile_cases(capability, cases) for k in found]


if __name__ == "__main__":
    cases = [
        dict(rows=1, d_model=768),
        dict(rows=64, d_model=768),
        dict(rows=2, dtype="float32", d_model=60, head_dim=20, d_state=12, n_groups=2, d_conv=3),
    ]
    kernels = compile_steps(int(sys.argv[1]), cases)
    print(json.dumps([(k.name, "griddepcontrol.wait" in k.asm["ptx"]) for k in kernels]))
