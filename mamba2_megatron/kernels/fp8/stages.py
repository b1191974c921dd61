"""Quantising in Triton: one pass for the largest magnitude, and one that writes both copies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Int, Pointer
from mamba2_megatron.kernels.launch import ceil_div, empty, launcher

SHARES, BLOCK, TILE = 512, 8192, 128


@launcher("values", "transposed", "unit")
def quantise_pass(x: Tensor, values: Tensor, transposed: Tensor, unit: Tensor) -> None:
    (M, K), largest = x.shape, empty(x, SHARES)
    shares = min(SHARES, ceil_div(M * K, BLOCK))
    _largest[(shares,)](x, largest, M, K, BLOCK, num_warps=8)
    _cast[(ceil_div(M, TILE) * ceil_div(K, TILE),)](
        x, largest, values, transposed, unit, M, transposed.shape[1], shares,
        K, torch.finfo(values.dtype).max, SHARES, TILE, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _largest(X: Pointer, Largest: Pointer, M: Int, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    size, largest = M.to(tl.int64) * K, tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(X + at, at < size, 0.0).to(tl.float32)))
    tl.store(Largest + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["M", "shares"])
def _cast(
    X: Pointer, Largest: Pointer, Values: Pointer, Transposed: Pointer, Unit: Pointer, M: Int,
    padded_M: Int, shares: Int, K: tl.constexpr, LIMIT: tl.constexpr, SHARES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    # Last tile first: the pass before left the end of x in the L2 cache.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    m = tile // tl.cdiv(K, TILE) * TILE + tl.arange(0, TILE)[:, None]
    k = tile % tl.cdiv(K, TILE) * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(X + m * K + k, (m < M) & (k < K), 0.0).to(tl.float32)

    share = tl.arange(0, SHARES)
    room = LIMIT / tl.maximum(tl.max(tl.load(Largest + share, share < shares, 0.0)), 1e-30)
    scale = (room.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    if tile == 0:
        tl.store(Unit, 1 / scale)
    x = (x * scale).to(Values.dtype.element_ty)
    tl.store(Values + m * K + k, x, (m < M) & (k < K))
    tl.store(Transposed + k * padded_M + m, x, (m < padded_M) & (k < K))
