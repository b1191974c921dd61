"""The job for the pairs of tokens inside the chunk. It sums the gradient of their scores C B^T."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma_wait,
)

from mamba2_megatron.kernels.annotations import Block, Pointer, Shared
from mamba2_megatron.kernels.ssd.chunk_grads.turns import (
    COLUMNS,
    FAR_VALUES,
    OWN_VALUES,
    ROWS,
    Half,
    Turns,
    across_channels,
    across_columns,
    head_of_turn,
    start_sum,
    sum_of_products,
    zeros,
)
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    mark_empty,
    mark_full,
    slot,
    tile,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    HALF,
    decay,
    high_and_low,
)


@gluon.jit
def take_pairs(
    steps: Steps, InnerSums: Pointer, turns: Turns, keys: Shared, spare: Shared, summed: Ring,
    half: Half, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """Within the half, rows are sources j and columns readers i. Across, rows are its own."""
    N_TILES: tl.constexpr = keys.shape[0] // 2
    row, column = gl.arange(0, HALF, ROWS), gl.arange(0, HALF, COLUMNS)
    # row <= column. Only bits 1 and 2 of a column depend on the thread, so this takes no registers.
    is_ordered = row[:, None] - (column & 6)[None, :] <= (column & ~6)[None, :]
    is_before = gl.allocate_shared_memory(gl.bfloat16, [HALF, HALF], tile(spare, 0).layout)
    is_before.store(gl.where(is_ordered, 0.0, 1.0).to(gl.bfloat16))  # [t, j]: j < t
    is_pair = is_ordered & _same_document(steps, half)

    wait_until_full(turns.ring, 0)
    scores = sum_of_products(
        across_columns(keys, 0, N_TILES), across_columns(keys, 1, N_TILES), True
    )
    scores = gl.where(is_pair, scores, 0.0)
    far_keys = across_columns(turns.channels[0].states, half.number, N_TILES)
    far_scores = sum_of_products(across_columns(keys, half.number, N_TILES), far_keys, True)
    mark_empty(turns.ring, 0)

    d_scores, d_far_scores = zeros(), zeros()
    for turn in range(1, half.chunk.per_group + 1):
        wait_until_full(turns.ring, turn)
        x = across_channels(turns, OWN_VALUES, 2 * turn)
        pairs = start_sum(x, across_channels(turns, OWN_VALUES, 2 * turn + 1), True)
        log_decay, dt = slot(turns.log_decay, turn), slot(turns.dt, turn).load(ROWS)
        decays = decay(log_decay.load(COLUMNS)[None, :], log_decay.load(ROWS)[:, None])
        pairs, decays = warpgroup_mma_wait(0, [pairs, decays])
        d_D = _diagonal(pairs)
        pairs *= decays

        own = across_channels(turns, OWN_VALUES, 2 * turn + half.number)
        far_pairs = start_sum(own, across_channels(turns, FAR_VALUES, turn), True)
        d_scores += pairs * dt[:, None]
        pairs *= scores
        d_dt = gl.sum(pairs, 1)
        high, low = high_and_low(pairs * dt[:, None])
        terms = tile(turns.channels[0].far_values, turn), tile(spare, 0)
        terms[1].store(low)
        far_pairs = warpgroup_mma_wait(0, [far_pairs])
        tl.debug_barrier()  # every warp has finished with the far values
        terms[0].store(high)
        fence_async_shared()
        tl.debug_barrier()

        # The decay at t gets the sum of the pairs with j < t <= i. The tensor cores sum over j.
        by_reader = start_sum((is_before, is_before), terms, False)  # [t, i]
        # The decay across the halves is one factor for the row, times one for the column.
        far_pairs *= slot(turns.far_weight, turn).load(COLUMNS)[None, :]
        middle_decay = slot(turns.middle_decay, turn).load(ROWS)
        row_weight = middle_decay * gl.where(half.number == 0, dt, 1.0)
        d_far_scores += far_pairs * row_weight[:, None]
        far = gl.sum(far_pairs * far_scores, 1) * middle_decay
        by_reader, d_far_scores, far = warpgroup_mma_wait(0, [by_reader, d_far_scores, far])
        mark_empty(turns.ring, turn)
        near = gl.sum(gl.where(is_ordered, by_reader, 0.0), 1)

        Sums = InnerSums + head_of_turn(half, turn, SLICES)[0] * 9 * HALF + row
        gl.store(Sums + (3 + 2 * half.number) * HALF, far)
        Sums += half.number * 6 * HALF
        gl.store(Sums, d_dt)
        gl.store(Sums + HALF, d_D)
        gl.store(Sums + 2 * HALF, near)

    last = half.chunk.per_group + 1
    is_pair = is_ordered & _same_document(steps, half)  # again, as keeping it takes registers
    tile(spare, 0).store(gl.where(is_pair, d_scores, 0.0).to(gl.bfloat16))
    wait_until_full(turns.ring, last)
    tile(turns.channels[0].far_values, last).store(d_far_scores.to(gl.bfloat16))
    mark_full(summed, 0)


@gluon.jit
def _same_document(steps: Steps, half: Half) -> Block:
    Documents = steps.documents + half.chunk.b * half.chunk.length + half.t
    of_rows = gl.load(Documents + gl.arange(0, HALF, ROWS))
    return of_rows[:, None] == gl.load(Documents + gl.arange(0, HALF, COLUMNS))[None, :]


@gluon.jit
def _diagonal(pairs: Block) -> Block:
    """In two steps, because a mask of the whole tile would take 32 registers."""
    row = gl.arange(0, HALF, ROWS)[:, None]
    in_block = gl.where(row // 16 == gl.arange(0, HALF, COLUMNS)[None, :] // 16, 1.0, 0.0)
    block = gl.sum((pairs * in_block).reshape([HALF, HALF // 16, 16]), 1)
    BLOCK: tl.constexpr = block.type.layout
    row = gl.arange(0, HALF, gl.SliceLayout(1, BLOCK))[:, None]
    on_diagonal = row % 16 == gl.arange(0, 16, gl.SliceLayout(0, BLOCK))[None, :]
    return gl.convert_layout(gl.sum(gl.where(on_diagonal, block, 0.0), 1), ROWS, True)
