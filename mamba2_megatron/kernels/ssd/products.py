"""What the Gluon kernels share: their tiles, and matrix products that run in the background."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mamba2_megatron.kernels.annotations import Block, Shared
from mamba2_megatron.kernels.launch import power_of_two
from mamba2_megatron.kernels.ssd.tiles import BY_HEAD, HALF, aligned


def tail_width(P: int) -> int:
    """A head's channels past 64 go in a narrower tile, unless they fill over half of 64."""
    return max(16, power_of_two(P - 64)) if 64 < P <= 96 else 0


def matrices(
    t: Tensor, rows: int, columns: int, axes: tuple[int, ...] = (0, 1, 2, 3)
) -> TensorDescriptor:
    """Tiles of the last two `axes` of a 4-d tensor in bf16."""
    t = aligned(t)
    shape = [t.shape[axis] for axis in axes]
    strides = [t.stride(axis) for axis in axes]
    block = [1, 1, rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16)
    return TensorDescriptor(t, shape, strides, block, layout)


def tokens(t: Tensor, columns: int) -> TensorDescriptor:
    """Tiles of 64 tokens, addressed as (batch, head or group, time, column)."""
    return matrices(t, HALF.value, columns, BY_HEAD)


@gluon.constexpr_function
def product_layout(rows: int, columns: int, warps: int = 4) -> Any:
    """How the tensor cores leave a product in registers: each warp has runs of 16 whole rows."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def start_product(a: Block, b: Shared, addend: Block, ADD: tl.constexpr = True) -> Any:
    a = gl.convert_layout(a, gl.DotOperandLayout(0, addend.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(a, b, addend, use_acc=ADD, is_async=True)


@gluon.jit
def finish_products(started: tl.tuple, a: Block) -> tl.tuple:
    """The registers of their left factor `a` stay in use until here."""
    finished = ()  # type: tuple[Block, ...]
    for i in gl.static_range(len(started)):
        finished += (warpgroup_mma_wait(0, [started[i], a])[0],)
    return finished


@gluon.jit
def widen(x: Block) -> Block:
    """bf16 to fp32, in two instructions for a pair. Triton's own cast takes three."""
    code: tl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, -65536; }"
    return gl.inline_asm_elementwise(code, "=r,=r,r", [x], gl.float32, is_pure=True, pack=2)


@gluon.jit
def quick_sigmoid(x: Block) -> Block:
    """In three instructions, and within 4e-6 on an H100. So it loses its digits below -8."""
    code: tl.constexpr = "tanh.approx.f32 $0, $1;"
    return 0.5 + 0.5 * gl.inline_asm_elementwise(code, "=f,f", [0.5 * x], gl.float32, True, 1)


@gluon.jit
def decay_within(log_decay: Block, same_document: Block) -> Block:
    return gl.exp2(gl.where(same_document, log_decay, -float("inf")))
