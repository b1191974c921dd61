"""The gate as the last step of `scan.py`, so that SSD's own result never leaves the multiprocessor.

This is the gated norm short of its division, which needs every head's squares. The convolution's
job does it, one turn behind.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Shared, Tiles
from mamba2_megatron.kernels.norm.stages import nonzero
from mamba2_megatron.kernels.primitives import sigmoid
from mamba2_megatron.kernels.ssd.products import widen
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    copy_in,
    mark_empty,
    slot,
    tile,
    wait_until_empty,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.segments import Segment, first_token
from mamba2_megatron.kernels.ssd.tiles import HALF

CHANNELS = tl.constexpr(64)
TILE = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Gate(NamedTuple):
    """Makes the scan's output `y * SiLU(z) * weight`. It must be contiguous."""

    z: Tensor  # (b, T, H, P)
    weight: Tensor  # (H P,)
    squares: Tensor  # (H, b T), which gets each head's sum of the squares of `y * SiLU(z)`


class Arguments(NamedTuple):
    """A `Gate` inside the kernel."""

    Z: Tiles
    Weight: Pointer
    Out: Pointer
    Squares: Pointer
    T: Int
    H: Int
    arrived: Ring
    z: Shared


@gluon.jit
def load_gates(gate: Arguments, segment: Segment, count: Int) -> None:
    """For the warp that would otherwise store the scan's outputs."""
    for turn in range(count):
        wait_until_empty(gate.arrived, turn)
        full, t = slot(gate.arrived.full, turn), first_token(segment, turn, False)
        mbarrier.expect(full, gate.Z.block_type.nbytes)
        copy_in(gate.Z, [segment.b, segment.h, t, 0], full, slot(gate.z, turn))


@gluon.jit
def load_weight(gate: Arguments, segment: Segment) -> Block:
    channels = segment.h * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, TILE))
    return nonzero(gl.load(gate.Weight + channels).to(gl.float32))


@gluon.jit
def gate_turn(
    gate: Arguments, weight: Block, found: Ring, outputs: Shared, segment: Segment, turn: Int
) -> None:
    wait_until_full(gate.arrived, turn)
    z = tile(gate.z, turn).load(TILE)
    wait_until_full(found, turn)
    y = tile(outputs, turn).load(TILE)
    mark_empty(found, turn)
    mark_empty(gate.arrived, turn)

    z = nonzero(widen(z))
    value = widen(y) * (z * sigmoid(z))
    t = first_token(segment, turn, False) + gl.arange(0, HALF, gl.SliceLayout(1, TILE))
    row, exists = segment.b.to(gl.int64) * gate.T + t, t < gate.T
    channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, TILE))
    Out = gate.Out + ((row * gate.H + segment.h) * CHANNELS)[:, None] + channels[None, :]
    gl.store(Out, value * weight[None, :], exists[:, None])
    rows = (segment.heads // gate.H).to(gl.int64) * gate.T
    gl.store(gate.Squares + segment.h * rows + row, gl.sum(value * value, 1), exists)
