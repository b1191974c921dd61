"""Small Triton functions that several ops use."""

import triton
import triton.language as tl

from mamba2_megatron.kernels.annotations import Block, Int


@triton.jit
def sigmoid(x: Block) -> Block:
    """Good to fp32, in five instructions. `tl.sigmoid` spends as many again on range checks."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def reciprocal(x: Block) -> Block:
    """Likewise cheaper than `1 / x`, for magnitudes from 1e-18 to 1e18."""
    root = tl.rsqrt(x * x)
    return x * root * root


@triton.jit
def only_if(condition: Int, mask: Block) -> Block:
    """`condition & mask` for a scalar condition, which Triton 3.9's interpreter gets wrong."""
    return tl.where(condition, mask, False)
