"""Compile the kernels for a GPU that is not here. Run as a script, outside Triton's interpreter.

Usage: python -m tests.kernels.cross_compile CAPABILITY CASE...
Prints, as JSON, the kernels that each case newly compiled and their bytes of shared memory.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mamba2_megatron.kernels.activation import squared_relu, swiglu
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.fp8 import E4M3, E5M2, Caster
from mamba2_megatron.kernels.fp8.weight_gradient import add_product_pass
from mamba2_megatron.kernels.mixer import fused_mix
from mamba2_megatron.kernels.moe import routed_experts, top_k
from mamba2_megatron.kernels.moe.passes import ExpertWeights
from mamba2_megatron.kernels.norm import add_norm, divide_by_rms, gate_and_sum_squares, gated_norm
from mamba2_megatron.kernels.rotary import rotary
from mamba2_megatron.kernels.ssd import ssd, tiles
from mamba2_megatron.kernels.widths import MambaWidths


def differentiate(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.empty_like(t) for t in outputs])


def run(op, dtype, packed=False, T=256, b=2, H=4, P=64, N=128, D=1536):
    def new(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    seq_idx = torch.zeros(b, T, dtype=torch.int32) if packed else None
    if op == "ssd":
        x, dt, B, A = new(b, T, H, P), new(b, T, H), new(b, T, 1, N), new(H)
        differentiate(ssd(x, dt, A, B, B, dt_softplus=True, seq_idx=seq_idx, backend="triton"))
    elif op == "mix":
        widths, vectors = MambaWidths(H, P, 1, N), (new(H), new(H), new(H), new(H * P))
        filters = new(widths.conv_dim, 1, 4), new(widths.conv_dim)
        y, _ = fused_mix(
            new(b, T, 1024), *filters, *vectors, widths=widths, norm_eps=1e-5, dt_limit=(0, 1),
            seq_idx=seq_idx, delay_division=True,
        )  # fmt: skip
        differentiate(y)
    elif op == "conv":
        history = new(b, 3, D) if packed else None
        arguments = new(b, T, D), new(D, 4), new(D)
        differentiate(causal_conv(*arguments, history=history, seq_idx=seq_idx, backend="triton"))
    elif op == "fp8":
        x = new(b * T, D).detach()
        for kind in E4M3, E5M2:
            caster = Caster(kind, "cpu")
            caster(x, backend="triton")
            caster(gated_norm(x, x, x[0], caster=caster, backend="triton"), backend="triton")
        if tiles.capability(x.device) == 90:
            wide, narrow, one = caster(x).values, Caster(E4M3, "cpu")(x).transposed, torch.ones(())
            add_product_pass(torch.empty(D, D), wide, one, narrow, one.clone(), 0)
    elif op == "moe":
        scores = new(b * T, 8, dtype=torch.float32)
        choices, weights, _ = top_k(scores, scores, 2, backend="triton")
        experts = ExpertWeights(new(8, 2, 512, D), new(8, D, 512))
        differentiate(routed_experts(new(b * T, D), choices, weights, experts, backend="triton"))
    elif op == "elementwise":
        x, angles = new(b, T, 4, 80), torch.empty(T, 20)
        differentiate(rotary(x, angles, angles, backend="triton"))
        differentiate(swiglu(x, x, backend="triton"))
        differentiate(squared_relu(x, backend="triton"))
    else:
        x, weight, residual = new(b, T, D), new(D), new(b, T, D, dtype=torch.float32)
        differentiate(gated_norm(x, x, weight, backend="triton"))
        differentiate(gate_and_sum_squares(x, x, weight, backend="triton"))
        differentiate(divide_by_rms(x, new(b, T, dtype=torch.float32), D, 1e-5, backend="triton"))
        differentiate(add_norm(residual, x, weight, dtype=x.dtype, backend="triton"))


def unused_barriers(kernel):
    """Those that are given to no job. Triton lets a tile have their memory."""
    code = kernel.asm["ttgir"]
    jobs = re.search(r"ttg\.warp_specialize\((.*?)\)", code)
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<\d+x1xi64", code)
    assert barriers or not jobs
    return set(barriers) - set(jobs[1].split(", ")) if jobs else set()


def compile_cases(capability, cases):
    driver = mock.Mock()
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launch, compiled = JITFunction.run, {}

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        assert not unused_barriers(kernel), f"{kernel.name}: see `new_signals`"
        assert kernel.metadata.enable_fp_fusion, kernel.name
        compiled.setdefault(kernel.hash, kernel)

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("mamba2_megatron.kernels.backend._check_triton_can_run"),
        mock.patch("mamba2_megatron.kernels.ssd.tiles.capability", lambda _: capability),
    ):
        for case in cases:
            before = len(compiled)
            run(**case)
            yield list(compiled.values())[before:]


if __name__ == "__main__":
    found = compile_cases(int(sys.argv[1]), map(json.loads, sys.argv[2:]))
    print(json.dumps([[(k.name, k.metadata.shared) for k in kernels] for kernels in found]))
