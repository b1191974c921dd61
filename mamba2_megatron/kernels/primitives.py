"""Small Triton functions that several ops use."""

import triton
import triton.language as tl

from mamba2_megatron.kernels.annotations import Block, Float, Int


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


@triton.jit
def step_size(
    raw: Block, low: Float, high: Float, exists: Block, SOFTPLUS: tl.constexpr
) -> tuple[Block, Block]:
    """SSD's step size, after the softplus and the limits, and its slope."""
    if SOFTPLUS:
        e = tl.exp(-tl.abs(raw))
        # log(1 + e) loses the digits of a small e, and step sizes start as low as 0.001.
        series = e * (1 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4))))
        dt = tl.maximum(raw, 0.0) + tl.where(e < 0.03, series, tl.log(1 + e))
        slope = tl.where(raw > 0, 1.0, e) / (1 + e)
    else:
        dt, slope = raw, 1.0
    slope = tl.where(exists & (dt >= low) & (dt <= high), slope, 0.0)
    dt = tl.where(dt < low, low, tl.where(dt > high, high, dt))  # keeps a NaN, unlike a maximum
    return tl.where(exists, dt, 0.0), slope
