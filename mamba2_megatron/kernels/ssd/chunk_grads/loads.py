"""The job that fetches each turn's tiles, and works out its decays."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
)

from mamba2_megatron.kernels.annotations import Block, Int, Shared
from mamba2_megatron.kernels.ssd.chunk_grads.turns import WIDTH, Half, Turns, head_of_turn
from mamba2_megatron.kernels.ssd.products import (
    decay_within,
)
from mamba2_megatron.kernels.ssd.rings import (
    copy_in,
    slot,
    wait_until_empty,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import (
    HALF,
    outside_if,
)


@gluon.jit
def load_turns(
    sources: tl.tuple, Keys: tl.tuple, steps: Steps, turns: Turns, keys: Shared, half: Half,
    no_state: tl.tuple, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    N_TILES: tl.constexpr = keys.shape[0] // 2
    chunk, b = half.chunk, half.chunk.b
    full = slot(turns.ring.full, 0)
    mbarrier.expect(full, 3 * N_TILES * Keys[0].block_type.nbytes)
    for side in gl.static_range(2):
        for n in gl.static_range(N_TILES):
            own = slot(keys, side * N_TILES + n)
            copy_in(Keys[side], [b, chunk.g, half.t, n * WIDTH], full, own)
    _load_far_keys(Keys, turns, half, 0, N_TILES)

    q = gl.arange(0, HALF, gl.BlockedLayout([2], [32], [1], [0]))
    upcoming = _fetch_steps(steps, half, 1, q, SLICES)
    Documents = steps.documents + b * chunk.length
    middle_document = gl.load(Documents + chunk.t + HALF - 1)
    reaches_middle = gl.load(Documents + half.t + q) == middle_document
    far_reaches_middle = gl.load(Documents + half.far_t + q) == middle_document
    sign = 2.0 * half.number - 1

    for turn in range(1, chunk.per_group + 1):
        wait_until_empty(turns.ring, turn)
        full = slot(turns.ring.full, turn)
        _, h, p0 = head_of_turn(half, turn, SLICES)
        for i in gl.static_range(len(sources)):
            into = turns.channels[i]
            for side in gl.static_range(2):
                Values, States, p = sources[i][side], sources[i][2 + side], p0 + i * WIDTH
                copy_in(Values, [b, h, half.t, p], full, slot(into.own_values, 2 * turn + side))
                far = slot(into.far_values, turn)
                copy_in(Values, [b, h, half.far_t, p], full, far, pred=half.number != side)
                p += outside_if(no_state[side], WIDTH, SLICES)
                for n in gl.static_range(N_TILES):
                    state = slot(into.states, (2 * turn + side) * N_TILES + n)
                    copy_in(States, [chunk.state, h, p, n * WIDTH], full, state)

        log_decay, dt, to_end, from_start, far_log_decay, far_dt, log_middle = upcoming
        slot(turns.log_decay, turn).store(log_decay)
        slot(turns.dt, turn).store(dt)
        slot(turns.edge_decay, 2 * turn).store(to_end)
        slot(turns.edge_decay, 2 * turn + 1).store(from_start)
        middle_decay = decay_within(sign * (log_decay - log_middle), reaches_middle)
        slot(turns.middle_decay, turn).store(middle_decay)
        far_decay = decay_within(sign * (log_middle - far_log_decay), far_reaches_middle)
        slot(turns.far_weight, turn).store(far_decay * gl.where(half.number == 1, far_dt, 1.0))
        tl.debug_barrier()
        # The slot counts as full once this has been said, and as many bytes have arrived.
        TAIL: tl.constexpr = 0 if len(sources) == 1 else sources[1][0].block_shape[3]
        mbarrier.expect(full, (3 + 2 * N_TILES) * (WIDTH + TAIL) * HALF * 2)
        upcoming = _fetch_steps(steps, half, turn + 1, q, SLICES)

    last = chunk.per_group + 1
    wait_until_empty(turns.ring, last)
    mbarrier.expect(slot(turns.ring.full, last), N_TILES * Keys[0].block_type.nbytes)
    _load_far_keys(Keys, turns, half, last, N_TILES)


@gluon.jit
def _load_far_keys(
    Keys: tl.tuple, turns: Turns, half: Half, turn: Int, N_TILES: tl.constexpr
) -> None:
    """They take the place of the states of the half's side."""
    full = slot(turns.ring.full, turn)
    for n in gl.static_range(N_TILES):
        into = slot(turns.channels[0].states, (2 * turn + half.number) * N_TILES + n)
        at = [half.chunk.b, half.chunk.g, half.far_t, n * WIDTH]
        for side in gl.static_range(2):
            copy_in(Keys[side], at, full, into, pred=half.number != side)


@gluon.jit
def _fetch_steps(steps: Steps, half: Half, turn: Int, q: Block, SLICES: tl.constexpr) -> tl.tuple:
    chunk = half.chunk
    h = head_of_turn(half, gl.minimum(turn, chunk.per_group), SLICES)[1]
    at = (chunk.b * chunk.H + h) * chunk.length
    own, far = at + half.t + q, at + half.far_t + q
    return (
        gl.load(steps.log_decay + own), gl.load(steps.dt + own), gl.load(steps.to_end + own),
        gl.load(steps.from_start + own), gl.load(steps.log_decay + far), gl.load(steps.dt + far),
        gl.load(steps.log_decay + at + chunk.t + HALF - 1),
    )  # fmt: skip
