"""Rings of slots in shared memory, through which one job of a Gluon kernel hands work to others.

Turn k uses slot k modulo the ring's size. The maker waits until it is empty, fills it and marks it
full. Each user waits until it is full, and marks it empty when done with it.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from mamba2_megatron.kernels.annotations import Int, Shared, Tiles

# Triton 3.8 renamed these two.
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Ring(NamedTuple):
    """Two barriers for each slot."""

    full: Shared
    empty: Shared


@gluon.jit
def _barriers(SLOTS: tl.constexpr, ARRIVALS: tl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(SLOTS: tl.constexpr, USERS: tl.constexpr) -> Ring:
    return Ring(_barriers(SLOTS, 1), _barriers(SLOTS, USERS))


@gluon.jit
def new_signals(SLOTS: tl.constexpr) -> Ring:
    """A ring whose maker never waits for it to be empty.

    It must have no barriers for that. Triton would give an unused barrier's memory to a tile, and
    the GPU writes the barrier over the tile whenever it switches to another process.
    """
    full = _barriers(SLOTS, 1)
    return Ring(full, full)


@gluon.jit
def tile_slots(tiles: Tiles, SLOTS: tl.constexpr) -> Shared:
    shape: tl.constexpr = [SLOTS, 1, 1, tiles.block_shape[2], tiles.block_shape[3]]
    return gl.allocate_shared_memory(tiles.dtype, shape, tiles.layout)


@gluon.jit
def vector_slots(SLOTS: tl.constexpr, SIZE: tl.constexpr, DTYPE: tl.constexpr) -> Shared:
    return gl.allocate_shared_memory(DTYPE, [SLOTS, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def slot(slots: Shared, turn: Int) -> Shared:
    return slots.index(turn % slots.shape[0])


@gluon.jit
def tile(slots: Shared, turn: Int) -> Shared:
    """A slot of `tile_slots`, as a matrix."""
    return slot(slots, turn).reshape([slots.shape[3], slots.shape[4]])


@gluon.jit
def wait_until_full(ring: Ring, turn: Int) -> None:
    mbarrier.wait(slot(ring.full, turn), turn // ring.full.shape[0] & 1)


@gluon.jit
def wait_until_empty(ring: Ring, turn: Int) -> None:
    """Each slot starts empty: a new barrier counts the phase before its first as complete."""
    mbarrier.wait(slot(ring.empty, turn), turn // ring.empty.shape[0] & 1 ^ 1)


@gluon.jit
def mark_full(ring: Ring, turn: Int) -> None:
    fence_async_shared()  # or the tensor cores and the copy engine might not see the stores
    tl.debug_barrier()  # one thread arrives, for all the warps of its job
    mbarrier.arrive(slot(ring.full, turn))


@gluon.jit
def mark_empty(ring: Ring, turn: Int) -> None:
    tl.debug_barrier()
    mbarrier.arrive(slot(ring.empty, turn))
