"""The recurrence and the outputs in one pass, for bf16 on Hopper. In reverse it gives dx.

It does the work of `sweep.py` and `outputs.py`, but reads its input once and never reads a state
back. Plain Triton runs the parts of such a loop one after another, which loses all of that gain. So
this is in Gluon, Triton's lower level, where the warps of a program can take different jobs.

A program walks one segment of one head, in turns of 64 tokens:

    load_turns  fetches a turn's tiles, and works out its decays
    _carry      holds the state, shows it in shared memory, and adds the turn's tokens to it
    _read       reads the shown state, and adds the quadratic form over the turn's own tokens
    store_*     send the outputs, and each chunk's first state, to global memory

The first and the last are in `scan_copies.py`. A Mamba-2 layer adds a job for the convolution of x
and the gate: `scan_conv.py`, `scan_gate.py`.

The jobs hand their work on through the rings of `rings.py`. Triton's interpreter cannot run this.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma_wait,
)

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Shared, Tiles
from mamba2_megatron.kernels.launch import Launch, power_of_two
from mamba2_megatron.kernels.ssd import scan_conv, scan_gate
from mamba2_megatron.kernels.ssd.products import (
    decay_within,
    finish_products,
    matrices,
    product_layout,
    start_product,
    tail_width,
    tokens,
    widen,
)
from mamba2_megatron.kernels.ssd.rings import (
    mark_empty,
    mark_full,
    new_ring,
    new_signals,
    slot,
    tile,
    tile_slots,
    vector_slots,
    wait_until_empty,
    wait_until_full,
)
from mamba2_megatron.kernels.ssd.scan_copies import (
    Results,
    Turns,
    load_turns,
    store_outputs,
    store_states,
)
from mamba2_megatron.kernels.ssd.segments import (
    RUNTIME_VALUES,
    Segment,
    Segments,
    entering_state,
    find_segment,
    report_segment,
)
from mamba2_megatron.kernels.ssd.steps import Steps
from mamba2_megatron.kernels.ssd.tiles import HALF


def scan(
    segments: Segments,
    values: Tensor,
    keys: Tensor,
    steps: Steps,
    states: Tensor | None,
    *,
    reverse: bool,
    queries: Tensor | None = None,
    D: Tensor | None = None,
    out: Tensor | None = None,
    conv: scan_conv.Convolution | None = None,
) -> Launch:
    """Walk the `segments`. Fills `states` if given, and `out` if given with `queries` and `D`.

    The values, keys and queries are x, B and C, or in reverse dy, C and B. With a `conv`, x is
    filled rather than read, and in reverse `out` gets the gradient of the convolution's inputs.
    """
    (b, _, H, P), (G, N) = values.shape, keys.shape[2:]
    block_p = max(16, power_of_two(P))
    block_n = max(64, power_of_two(N))
    # A tile is a power of two wide, but products take its columns in pieces, and may stop early.
    pieces = (64, tail_width(P)) if tail_width(P) else (block_p,)
    turns_ahead, states_shown = (4, 2) if block_p <= 64 else (3, 1)  # as shared memory allows
    # Warps, and registers of a thread, for the carrier and the convolution
    allotted = block_n // 16, 120 if pieces[0] == 128 else 112, 1, 56
    if conv is not None:
        allotted = 4, 128, 4, 128
        turns_ahead -= reverse  # whose turns have one more tile

    # An absent tensor has a stand-in, which is never touched, so that one binary serves every use.
    loaded = values if conv is None or reverse else conv.inputs
    result = values if out is None else out
    return Launch(
        _scan, segments.count * b * H,
        tokens(loaded, block_p), tokens(result, block_p),
        tokens(keys, block_n), tokens(keys if queries is None else queries, block_n),
        matrices(values if states is None else states, block_p, block_n),
        steps, steps.dt if D is None else D, *segments.arguments(steps), b, H, H // G,
        int(states is not None), int(out is not None),
        *scan_conv.arguments(conv, values, result, reverse),
        reverse, D is not None and D.ndim == 2,
        P, N, tuple(map(tl.constexpr, pieces)), turns_ahead, states_shown, *allotted,
    )  # fmt: skip


@gluon.jit(
    do_not_specialize=[*RUNTIME_VALUES, "batch", "H", "group_size", "keep", "with_out", "T"],
    do_not_specialize_on_alignment=["D", "SeqIdx"],
)
def _scan(
    Values: Tiles, Out: Tiles, Keys: Tiles, Queries: Tiles, States: Tiles, steps: Steps, D: Pointer,
    Initial: Pointer, KnownDecay: Pointer, KnownState: Pointer, OutDecay: Pointer,
    OutState: Pointer, chunks: Int, segment_length: Int, first_segment: Int, first_out: Int,
    has_initial: Int, fold: Int, batch: Int, H: Int, group_size: Int, keep: Int, with_out: Int,
    ConvTiles: Tiles, ConvInputs: Pointer, Taps: Pointer, Bias: Pointer, SeqIdx: Pointer,
    ConvOut: Pointer, TapShares: Pointer, Z: Tiles, GateWeight: Pointer, Gated: Pointer,
    Squares: Pointer, T: Int, CONV_STRIDE: tl.constexpr, W: tl.constexpr,
    REVERSE: tl.constexpr, D_BY_CHANNEL: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    pieces: tl.tuple, AHEAD: tl.constexpr, SHOWN: tl.constexpr, CARRY_WARPS: tl.constexpr,
    CARRY_REGISTERS: tl.constexpr, CONV_WARPS: tl.constexpr, CONV_REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_N: tl.constexpr = Keys.block_shape[3]
    show = keep | with_out
    segment = find_segment(
        gl.program_id(0), steps.from_start, chunks, segment_length, first_segment, batch, H,
        int(REVERSE), show == 0, gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])),
    )  # fmt: skip
    CONV_BACK: tl.constexpr = REVERSE and Taps is not None
    MAY_BE_PACKED: tl.constexpr = Taps is None or SeqIdx is not None
    count = 2 * (segment.end - segment.begin)
    ring = new_ring(AHEAD, USERS=2 if Taps is None else 3)
    inputs = tile_slots(Values, AHEAD)
    ready, conv_inputs = ring, inputs
    sources = Values, Keys, Queries  # type: tuple[Tiles, ...]
    if CONV_BACK:
        count += with_out & (segment.end < chunks)  # see `convolve_back`
        conv_inputs = tile_slots(Values, AHEAD)
        sources += (ConvTiles,)
    elif Taps is not None:
        ready = new_signals(AHEAD)
    turns = Turns(
        ring, ready, count, inputs, conv_inputs,
        tile_slots(Keys, AHEAD), tile_slots(Queries, AHEAD),
        vector_slots(AHEAD, HALF, gl.float32), vector_slots(AHEAD, HALF, gl.float32),
        vector_slots(AHEAD, HALF, gl.int32), vector_slots(AHEAD, HALF, gl.float32),
        vector_slots(AHEAD, HALF, gl.float32), vector_slots(AHEAD, BLOCK_N, gl.float32),
    )  # fmt: skip
    states = Results(new_ring(SHOWN, USERS=2), tile_slots(States, SHOWN))
    outputs = Results(new_ring(1, USERS=1), tile_slots(Out, 1))
    z = outputs if Gated is None else Results(new_ring(2, USERS=1), tile_slots(Out, 2))
    fence_async_shared()

    gl.warp_specialize(
        [
            (_read, (
                D, turns, states, outputs, segment, with_out, REVERSE, MAY_BE_PACKED, D_BY_CHANNEL,
                P, pieces,
            )),
            (_carry, (
                Initial, KnownDecay, KnownState, OutDecay, OutState, turns, states, segment,
                first_out, has_initial, fold, show, with_out, P, N, pieces,
            )),
            (_convolve, (
                scan_conv.Arguments(
                    ConvInputs, Taps, Bias, SeqIdx, ConvOut, TapShares, T, H, CONV_STRIDE, W
                ),
                scan_gate.Arguments(Z, GateWeight, Gated, Squares, T, H, z.ring, z.tiles),
                turns, outputs, segment, with_out, REVERSE,
            )),
            (load_turns, (sources, steps, turns, segment, group_size, with_out, REVERSE)),
            (store_outputs, (
                Out, scan_gate.Arguments(Z, GateWeight, Gated, Squares, T, H, z.ring, z.tiles),
                outputs, segment, count * with_out * (not CONV_BACK), REVERSE,
            )),
            (store_states, (
                States, ConvTiles, turns, states, segment, has_initial, keep, with_out, REVERSE,
            )),
        ],
        # Warps, and registers of a thread. The reader has four warps and the other registers.
        [CARRY_WARPS, CONV_WARPS, 1, 1, 1],
        [CARRY_REGISTERS, CONV_REGISTERS, 56, 56, 56],
    )  # fmt: skip


@gluon.jit
def _convolve(
    conv: scan_conv.Arguments, gate: scan_gate.Arguments, turns: Turns, outputs: Results,
    segment: Segment, with_out: Int, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    if conv.Taps is None:
        pass
    elif REVERSE:
        scan_conv.convolve_back(
            conv, turns.ring, turns.conv_inputs, outputs.ring, outputs.tiles, segment,
            turns.count * with_out,
        )  # fmt: skip
    else:
        scan_conv.convolve_turns(
            conv, turns.ring, turns.inputs, turns.ready, gate, outputs.ring, outputs.tiles, segment,
            turns.count, with_out,
        )  # fmt: skip


@gluon.jit
def _piece(whole: Shared, pieces: tl.tuple, PIECE: tl.constexpr, AXIS: tl.constexpr) -> Shared:
    """A piece of a tile whose `AXIS` is the head's channels."""
    return whole if len(pieces) == 1 else whole.slice(PIECE * pieces[0], pieces[PIECE], AXIS)


@gluon.jit
def _indices(ROWS: tl.constexpr, pieces: tl.tuple, PIECE: tl.constexpr) -> tuple[Block, Block]:
    """The channels (1, piece) and the rows (ROWS, 1) of a piece of a product."""
    LAYOUT: tl.constexpr = product_layout(ROWS, pieces[PIECE], gl.num_warps())
    p = PIECE * pieces[0] + gl.arange(0, pieces[PIECE], gl.SliceLayout(0, LAYOUT))
    return p[None, :], gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _carry(
    Initial: Pointer, KnownDecay: Pointer, KnownState: Pointer, OutDecay: Pointer,
    OutState: Pointer, turns: Turns, states: Results, segment: Segment, first_out: Int,
    has_initial: Int, fold: Int, show: Int, with_out: Int, P: tl.constexpr, N: tl.constexpr,
    pieces: tl.tuple,
) -> None:  # fmt: skip
    """The state is held as (N, P), because a product's rows come in 64s but its columns in 16s."""
    BLOCK_N: tl.constexpr = turns.through.shape[1]
    STATE: tl.constexpr = product_layout(BLOCK_N, pieces[0], gl.num_warps())
    FACTOR: tl.constexpr = gl.DotOperandLayout(0, STATE, 2)
    state = ()  # type: tuple[Block, ...]
    for i in gl.static_range(len(pieces)):
        p, n = _indices(BLOCK_N, pieces, i)
        piece, earlier_decay = entering_state(
            Initial, KnownDecay, KnownState, segment, has_initial, fold, p, n, P, N
        )
        state += (piece,)
    total_decay = gl.full([BLOCK_N], earlier_decay, gl.float32, gl.SliceLayout(1, STATE))

    for turn in range(turns.count):
        if show != 0:
            wait_until_empty(states.ring, turn)
            for i in gl.static_range(len(pieces)):
                shown = _piece(tile(states.tiles, turn), pieces, i, 0).permute((1, 0))
                shown.store(state[i].to(gl.bfloat16))
            mark_full(states.ring, turn)

        wait_until_full(turns.ready, turn)
        keys = tile(turns.keys, turn).permute((1, 0)).load(FACTOR)
        write = slot(turns.write, turn).load(gl.SliceLayout(0, FACTOR))
        weighted = (widen(keys) * write[None, :]).to(gl.bfloat16)
        through = slot(turns.through, turn)
        total_decay *= through.load(gl.SliceLayout(1, STATE))
        started = ()  # type: tuple[Block, ...]
        for i in gl.static_range(len(pieces)):
            kept = state[i] * through.load(gl.SliceLayout(1, state[i].type.layout))[:, None]
            inputs = _piece(tile(turns.inputs, turn), pieces, i, 1)
            started += (start_product(weighted, inputs, kept),)
        state = finish_products(started, weighted)
        mark_empty(turns.ring, turn)
        if with_out == 0:  # for the idle reader
            mark_empty(turns.ring, turn)

    if segment.number >= first_out:
        decay = gl.max(total_decay, 0)
        for i in gl.static_range(len(pieces)):
            p, n = _indices(BLOCK_N, pieces, i)
            report_segment(OutDecay, OutState, segment, first_out, state[i], decay, p, n, P, N)


@gluon.jit
def _read(
    D: Pointer, turns: Turns, states: Results, outputs: Results, segment: Segment, with_out: Int,
    REVERSE: tl.constexpr, MAY_BE_PACKED: tl.constexpr, D_BY_CHANNEL: tl.constexpr, P: tl.constexpr,
    pieces: tl.tuple,
) -> None:  # fmt: skip
    PAIRS: tl.constexpr = product_layout(HALF, HALF)
    ROWS: tl.constexpr = gl.SliceLayout(1, PAIRS)
    COLUMNS: tl.constexpr = gl.SliceLayout(0, PAIRS)
    FACTOR: tl.constexpr = gl.DotOperandLayout(0, PAIRS, 2)
    skips = ()  # type: tuple[Block, ...]
    for i in gl.static_range(len(pieces)):
        if D_BY_CHANNEL:
            p = _indices(HALF, pieces, i)[0]
            skips += (gl.load(D + segment.h * P + p, p < P, 0.0),)
        else:
            skips += (gl.load(D + segment.h),)
    lag = gl.arange(0, HALF, ROWS)[:, None] - gl.arange(0, HALF, COLUMNS)[None, :]
    log_causal = gl.where(lag <= 0 if REVERSE else lag >= 0, 0.0, -float("inf"))

    for turn in range(turns.count * with_out):
        wait_until_full(turns.ready, turn)
        queries = tile(turns.queries, turn).load(FACTOR)
        keys = tile(turns.keys, turn).permute((1, 0))
        scores = start_product(queries, keys, gl.zeros([HALF, HALF], gl.float32, PAIRS), False)
        wait_until_full(states.ring, turn)
        started = ()  # type: tuple[Block, ...]
        for i in gl.static_range(len(pieces)):
            state = _piece(tile(states.tiles, turn), pieces, i, 0).permute((1, 0))
            unset = gl.zeros([HALF, pieces[i]], gl.float32, product_layout(HALF, pieces[i]))
            started += (start_product(queries, state, unset, False),)

        # The tensor cores work on those products meanwhile.
        log_decay, documents = slot(turns.log_decay, turn), slot(turns.documents, turn)
        log_weights = log_decay.load(ROWS)[:, None] - log_decay.load(COLUMNS)[None, :] + log_causal
        if MAY_BE_PACKED:
            same_document = documents.load(ROWS)[:, None] == documents.load(COLUMNS)[None, :]
            weights = decay_within(log_weights, same_document)
        else:
            weights = gl.exp2(log_weights)
        dt = slot(turns.dt, turn)  # of the sources, which are the rows in reverse
        weights *= dt.load(ROWS)[:, None] if REVERSE else dt.load(COLUMNS)[None, :]
        scores = warpgroup_mma_wait(0, [scores])
        from_state = finish_products(started, queries)
        mark_empty(states.ring, turn)

        mixing = gl.convert_layout((scores * weights).to(gl.bfloat16), FACTOR)
        started = ()
        for i in gl.static_range(len(pieces)):
            inputs, y = _piece(tile(turns.inputs, turn), pieces, i, 1), from_state[i]
            y *= slot(turns.read, turn).load(gl.SliceLayout(1, y.type.layout))[:, None]
            started += (
                start_product(mixing, inputs, y + skips[i] * widen(inputs.load(y.type.layout))),
            )
        wait_until_empty(outputs.ring, turn)
        finished = finish_products(started, mixing)
        mark_empty(turns.ring, turn)
        for i in gl.static_range(len(pieces)):
            _piece(tile(outputs.tiles, turn), pieces, i, 1).store(finished[i].to(gl.bfloat16))
        mark_full(outputs.ring, turn)
