"""The kernel's launch, and how it shares out its memory and its warps."""

from collections.abc import Generator
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
)

from mamba2_megatron.kernels.annotations import Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import Launch, Scratch, ceil_div
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.chunk_grads.edges import take_edge
from mamba2_megatron.kernels.ssd.chunk_grads.loads import load_turns
from mamba2_megatron.kernels.ssd.chunk_grads.pairs import take_pairs
from mamba2_megatron.kernels.ssd.chunk_grads.turns import (
    WIDTH,
    Half,
    Turns,
    channel_slots,
)
from mamba2_megatron.kernels.ssd.products import (
    matrices,
    tail_width,
    tokens,
)
from mamba2_megatron.kernels.ssd.rings import (
    new_ring,
    new_signals,
    tile_slots,
    vector_slots,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    HALF,
    locate,
    unravel,
)

AHEAD = tl.constexpr(2)  # turns in shared memory at once. Three were slower


def chunk_grads(
    x: Tensor,
    dy: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    d_states: Tensor,
    steps: Steps,
    dB: Tensor,
    dC: Tensor,
    *,
    from_zero: bool,
    to_zero: bool,
) -> Generator[Launch | Scratch, Any, tuple[Tensor, Tensor]]:
    """Fill dB and dC. Returns `inner_sums` and `edge_sums` for the last stage."""
    (b, T, H, P), (G, N), width = x.shape, B.shape[2:], WIDTH.value
    chunks = ceil_div(T, CHUNK_LENGTH)
    tail = tail_width(P)
    slices = 1 if tail else ceil_div(P, width)
    inner_sums = yield Scratch(b, H, slices, chunks, 3, 3, HALF.value)
    edge_sums = yield Scratch(b, H, slices, chunks, 3, CHUNK_LENGTH)
    yield Launch(
        _chunk_grads, 2 * b * chunks * G,
        *(tokens(t, width) for t in (x, dy, B, C, dB, dC)),
        *(matrices(t, width, width) for t in (d_states, states)),
        *(tokens(t, tail) if tail else None for t in (x, dy)),
        *(matrices(t, tail, width) if tail else None for t in (d_states, states)),
        steps, inner_sums, edge_sums, H, G, chunks, int(from_zero), int(to_zero),
        slices, ceil_div(N, width),
    )  # fmt: skip
    return inner_sums, edge_sums


@gluon.jit(do_not_specialize=["H", "G", "chunks", "from_zero", "to_zero"])
def _chunk_grads(
    X: Tiles, Dy: Tiles, B: Tiles, C: Tiles, DB: Tiles, DC: Tiles, DStates: Tiles, States: Tiles,
    XTail: Tiles, DyTail: Tiles, DStatesTail: Tiles, StatesTail: Tiles, steps: Steps,
    InnerSums: Pointer, EdgeSums: Pointer, H: Int, G: Int, chunks: Int, from_zero: Int,
    to_zero: Int, SLICES: tl.constexpr, N_TILES: tl.constexpr,
) -> None:  # fmt: skip
    block, number = unravel(gl.num_programs(0) - 1 - gl.program_id(0), 2)
    chunk = locate(block, H, G, chunks, SLICES)
    half = Half(chunk, number, chunk.t + number * HALF, chunk.t + (1 - number) * HALF, chunks)
    no_state = chunk.chunk >= chunks - to_zero, chunk.chunk < from_zero

    whole = channel_slots(X, States, AHEAD, N_TILES)
    if XTail is None:
        sources = ((X, Dy, DStates, States),)  # type: tuple[Any, ...]
        channels = (whole,)  # type: tuple[Any, ...]
    else:
        sources = (X, Dy, DStates, States), (XTail, DyTail, DStatesTail, StatesTail)
        channels = whole, channel_slots(XTail, StatesTail, AHEAD, N_TILES)
    turns = Turns(
        new_ring(AHEAD, USERS=3), channels,
        vector_slots(AHEAD, HALF, gl.float32), vector_slots(AHEAD, HALF, gl.float32),
        vector_slots(2 * AHEAD, HALF, gl.float32), vector_slots(AHEAD, HALF, gl.float32),
        vector_slots(AHEAD, HALF, gl.float32),
    )  # fmt: skip
    keys = tile_slots(B, 2 * N_TILES)  # the half's own B and C
    spare = tile_slots(B, 1)
    summed = new_signals(1)  # full once the gradients of the scores are in shared memory
    fence_async_shared()

    gl.warp_specialize(
        [
            (take_pairs, (steps, InnerSums, turns, keys, spare, summed, half, SLICES)),
            (take_edge, (DB, EdgeSums, turns, keys, spare, summed, half, 0, SLICES)),
            (take_edge, (DC, EdgeSums, turns, keys, spare, summed, half, 1, SLICES)),
            (load_turns, (sources, (B, C), steps, turns, keys, half, no_state, SLICES)),
        ],
        # Warps, and registers of a thread. The first job has four warps and the other registers.
        [4, 4, 1],
        [128, 128, 32],
    )
