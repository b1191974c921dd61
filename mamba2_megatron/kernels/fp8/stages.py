"""Quantising in Triton: one pass that guesses the scale, and a second only if it guessed wrong."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import ceil_div, empty, launcher

TILE, MOST_PROGRAMS = 128, 1024


@launcher("guess", "values", "transposed", "unit")
def quantise_pass(
    x: Tensor, guess: Tensor, values: Tensor, transposed: Tensor, unit: Tensor, octaves: int
) -> None:
    if x.element_size() != 2:  # Triton 3.6 miscompiles the transposed copy of fp32 on Hopper
        raise ValueError(f"quantise: the Triton backend takes 16-bit floats, not {x.dtype}")
    M, K = x.shape
    programs = min(MOST_PROGRAMS, ceil_div(M, TILE) * ceil_div(K, TILE))
    largest = empty(x, MOST_PROGRAMS + 1)  # for each program; then the scale that was tried
    for checking in False, True:
        _quantise[(programs,)](
            x, guess, largest, values, transposed, unit, M, transposed.shape[1],
            K, torch.finfo(values.dtype).max, octaves, checking, TILE, MOST_PROGRAMS, num_warps=8,
        )  # fmt: skip


@triton.jit
def _write(
    X: Pointer, Values: Pointer, Transposed: Pointer, scale: Float, M: Int, padded_M: Int,
    K: tl.constexpr, TILE: tl.constexpr,
) -> Block:  # fmt: skip
    """Cast this program's tiles, and return their largest magnitude."""
    across: tl.constexpr = (K + TILE - 1) // TILE
    largest = tl.zeros((TILE,), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(M, TILE) * across, tl.num_programs(0)):
        m = tl.cast(tile // across, tl.int64) * TILE + tl.arange(0, TILE)[:, None]
        k = tl.cast(tile % across, tl.int64) * TILE + tl.arange(0, TILE)[None, :]
        x = tl.load(X + m * K + k, (m < M) & (k < K), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
        x = (x * scale).to(Values.dtype.element_ty)
        tl.store(Values + m * K + k, x, (m < M) & (k < K))
        tl.store(Transposed + k * padded_M + m, x, (m < padded_M) & (k < K))
    return tl.max(largest)


@triton.jit(do_not_specialize=["M"])
def _quantise(
    X: Pointer, Guess: Pointer, Largest: Pointer, Values: Pointer, Transposed: Pointer,
    Unit: Pointer, M: Int, padded_M: Int, K: tl.constexpr, LIMIT: tl.constexpr,
    OCTAVES: tl.constexpr, CHECKING: tl.constexpr, TILE: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if not CHECKING:
        scale = tl.load(Guess)
        largest = _write(X, Values, Transposed, scale, M, padded_M, K, TILE)
        tl.store(Largest + program, largest)
        if program == 0:
            tl.store(Largest + PROGRAMS, scale)  # for the check, which overwrites the guess
    else:
        share = tl.arange(0, PROGRAMS)
        largest = tl.max(tl.load(Largest + share, share < tl.num_programs(0), 0.0))
        room = tl.div_rn(tl.full((), LIMIT, tl.float32), tl.maximum(largest, 1e-30))
        # The exponent field is offset by 127. It is zero for no room, which makes every value NaN.
        exponent = tl.maximum((((room.to(tl.int32, bitcast=True) >> 23) + 1) & -OCTAVES) - 1, 0)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        if scale != tl.load(Largest + PROGRAMS):
            _write(X, Values, Transposed, scale, M, padded_M, K, TILE)
        if program == 0:
            tl.store(Guess, scale)
            tl.store(Unit, tl.div_rn(tl.full((), 1.0, tl.float32), scale))
