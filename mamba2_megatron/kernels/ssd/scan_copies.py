"""The jobs of `scan.py` that move tiles between global and shared memory, and what they hand on."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
)

from mamba2_megatron.kernels.annotations import Int, Shared, Tiles
from mamba2_megatron.kernels.ssd import scan_gate
from mamba2_megatron.kernels.ssd.products import (
    decay_within,
)
from mamba2_megatron.kernels.ssd.rings import (
    Ring,
    copy_in,
    copy_out,
    mark_empty,
    slot,
    wait_until_empty,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.segments import (
    Segment,
    first_token,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import CHUNK, HALF


class Turns(NamedTuple):
    """What the loader hands to the carrier and the reader."""

    ring: Ring
    ready: Ring  # the same, unless the values must be convolved first
    count: Int
    inputs: Shared  # (64, P), the values
    conv_inputs: Shared  # (64, P), only in reverse with a convolution
    keys: Shared  # (64, N)
    queries: Shared  # (64, N)
    log_decay: Shared  # (64,), signed so that a pair's is its row's less its column's
    dt: Shared  # (64,)
    documents: Shared  # (64,)
    read: Shared  # (64,): the entering state's weight in each token's output
    write: Shared  # (64,): each token's weight in the leaving state
    through: Shared  # (N,): copies of the entering state's weight in the leaving one


class Results(NamedTuple):
    """States, outputs or z, in bf16."""

    ring: Ring
    tiles: Shared


@gluon.jit
def _chunk_steps(steps: Steps, segment: Segment, turn: Int, REVERSE: tl.constexpr) -> tl.tuple:
    """For each half of the turn's chunk: log decays, dt and documents, and its last token's."""
    turn = gl.minimum(turn, 2 * (segment.chunks - segment.begin) - 1)  # stay in the sequence
    t = first_token(segment, turn, REVERSE) // CHUNK * CHUNK
    at = segment.head * segment.chunks * CHUNK + t
    Documents = steps.documents + segment.b.to(gl.int64) * segment.chunks * CHUNK + t
    q = gl.arange(0, HALF, gl.BlockedLayout([2], [32], [1], [0]))
    halves = ()  # type: tuple[tl.tuple, ...]
    for start in gl.static_range(0, CHUNK, HALF):
        LogDecay, Dt = steps.log_decay + at + start, steps.dt + at + start
        halves += ((
            gl.load(LogDecay + q), gl.load(Dt + q), gl.load(Documents + start + q),
            gl.load(LogDecay + HALF - 1), gl.load(Documents + start + HALF - 1),
        ),)  # fmt: skip
    return halves


@gluon.jit
def load_turns(
    sources: tl.tuple, steps: Steps, turns: Turns, segment: Segment, group_size: Int,
    with_out: Int, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    Values, Keys, Queries = sources[0], sources[1], sources[2]
    b, h, g = segment.b, segment.h, segment.h // group_size
    BYTES: tl.constexpr = Values.block_type.nbytes + Keys.block_type.nbytes
    MORE: tl.constexpr = Queries.block_type.nbytes + (len(sources) - 3) * Values.block_type.nbytes
    upcoming = _chunk_steps(steps, segment, 0, REVERSE)
    for first_turn in range(0, turns.count, 2):
        halves, upcoming = upcoming, _chunk_steps(steps, segment, first_turn + 2, REVERSE)
        for i in gl.static_range(2):
            log_decay, dt, documents, log_last, last_document = halves[1 - i if REVERSE else i]
            if i == int(REVERSE):  # the chunk's first half, where the planes start from zero
                log_before, document_before = 0.0, 0
            else:
                log_before, document_before = halves[0][3], halves[0][4]
            from_start = decay_within(log_decay - log_before, documents == document_before)
            to_end = decay_within(log_last - log_decay, documents == last_document) * dt
            through = decay_within(log_last - log_before, last_document == document_before)

            turn = first_turn + i
            if i == 0 or turn < turns.count:
                wait_until_empty(turns.ring, turn)
                slot(turns.log_decay, turn).store(-log_decay if REVERSE else log_decay)
                slot(turns.dt, turn).store(dt)
                slot(turns.documents, turn).store(documents)
                slot(turns.read, turn).store(to_end if REVERSE else from_start)
                slot(turns.write, turn).store(from_start if REVERSE else to_end)
                copies = gl.full([turns.through.shape[1]], through, gl.float32, dt.type.layout)
                slot(turns.through, turn).store(copies)
                tl.debug_barrier()

                # The slot counts as full once the expected bytes have arrived.
                full, t = slot(turns.ring.full, turn), first_token(segment, turn, REVERSE)
                mbarrier.expect(full, BYTES, pred=with_out == 0)
                mbarrier.expect(full, BYTES + MORE, pred=with_out != 0)
                copy_in(Values, [b, h, t, 0], full, slot(turns.inputs, turn))
                copy_in(Keys, [b, g, t, 0], full, slot(turns.keys, turn))
                copy_in(Queries, [b, g, t, 0], full, slot(turns.queries, turn), pred=with_out != 0)
                if len(sources) == 4:
                    into = slot(turns.conv_inputs, turn)
                    copy_in(sources[3], [b, h, t, 0], full, into, pred=with_out != 0)


# Starting a copy holds up a warp for hundreds of cycles, so these two have warps of their own.
@gluon.jit
def store_outputs(
    Out: Tiles, gate: scan_gate.Arguments, outputs: Results, segment: Segment, count: Int,
    REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    if gate.Out is not None:
        scan_gate.load_gates(gate, segment, count)
    else:
        for turn in range(count):
            wait_until_full(outputs.ring, turn)
            t = first_token(segment, turn, REVERSE)
            copy_out(Out, [segment.b, segment.h, t, 0], slot(outputs.tiles, turn))
            tma.store_wait(0)
            mark_empty(outputs.ring, turn)


@gluon.jit
def store_states(
    States: Tiles, X: Tiles, turns: Turns, states: Results, segment: Segment, has_initial: Int,
    keep: Int, with_out: Int, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Forward with a convolution, this stores x too, for the backward pass."""
    for turn in range(turns.count * (keep | with_out)):
        wait_until_full(states.ring, turn)
        is_zero = segment.begin + turn + has_initial == 0  # and so is left unwritten
        starts_own_chunk = turn % 2 == 0 and segment.begin + turn // 2 < segment.end
        if keep != 0 and starts_own_chunk and not is_zero:
            row = segment.b * segment.chunks + first_token(segment, turn, REVERSE) // CHUNK
            copy_out(States, [row, segment.h, 0, 0], slot(states.tiles, turn))
            tma.store_wait(0)
        mark_empty(states.ring, turn)
        if with_out == 0:  # for the idle reader
            mark_empty(states.ring, turn)
        if X is not None and not REVERSE:
            wait_until_full(turns.ready, turn)
            t = first_token(segment, turn, False)
            copy_out(X, [segment.b, segment.h, t, 0], slot(turns.inputs, turn))
            tma.store_wait(0)
            mark_empty(turns.ring, turn)
    if X is not None:  # a summary leaves the third user of the turns idle
        for turn in range(turns.count * (1 - with_out)):
            wait_until_full(turns.ready, turn)
            mark_empty(turns.ring, turn)
