"""The experts' matmuls. They gather their tokens as they load, and activate before they store."""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer, Tiles
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher
from mamba2_megatron.kernels.moe.tiles import (
    FOR_WEIGHTS,
    Tiling,
    dot,
    find_tile,
    find_tokens,
    halves,
    load_block,
    load_rows,
    stack_of,
    tiles_for,
)
from mamba2_megatron.kernels.primitives import sigmoid


def _most_tiles(rows: int, experts: int, width: int, tiling: Tiling) -> int:
    """Each expert with any rows may end in a tile that is not full."""
    return (rows // tiling.rows + min(experts, rows)) * ceil_div(width, tiling.columns)


@launcher("hidden", "activated")
def project_in(
    x: Tensor,
    in_proj: Tensor,
    weights: Tensor,
    choice_of_row: Tensor,
    ends: Tensor,
    hidden: Tensor,
    activated: Tensor,
) -> Launches:
    E, (rows, w), d = len(ends), activated.shape, x.shape[1]
    parts = hidden.shape[1] // w
    tiling = tiles_for(hidden, E)
    tiling = tiling._replace(columns=tiling.columns // parts)
    stack = stack_of(in_proj.view(-1, w, d), (parts, tiling.columns, tiling.depth))
    yield Launch(
        _project_in, _most_tiles(rows, E, w, tiling),
        x, stack, weights, choice_of_row, ends, hidden, activated,
        E, weights.shape[1], d, w, parts, *tiling[:3], **tiling.options,
    )  # fmt: skip


@triton.jit
def _project_in(
    X: Pointer, InProj: Tiles, Weights: Pointer, ChoiceOfRow: Pointer, Ends: Pointer,
    Hidden: Pointer, Activated: Pointer,
    E: tl.constexpr, K: tl.constexpr, D: tl.constexpr, W: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column = find_tile(Ends, E, W, BLOCK_R, BLOCK_W)
    if first >= end:
        return
    row, choice, tokens = find_tokens(X, ChoiceOfRow, first, end, K, D, BLOCK_R)
    total = tl.zeros((BLOCK_R, PARTS * BLOCK_W), tl.float32)
    for d in range(0, D, BLOCK_D):
        matrix = load_block(InProj, expert * PARTS, column, d, W, D, PARTS, BLOCK_W, BLOCK_D)
        total = dot(load_rows(tokens, d, D, BLOCK_D), matrix.T, total)

    # The activation is of the rounded values, as those are what the backward pass will see.
    hidden = total.to(Hidden.dtype.element_ty)
    columns = column + tl.arange(0, BLOCK_W)[None, :]
    inside = (row < end) & (columns < W)
    Hidden += row.to(tl.int64) * (PARTS * W) + columns
    if PARTS == 2:
        gate, up = halves(hidden)
        tl.store(Hidden, gate, inside)
        tl.store(Hidden + W, up, inside)
        gate = gate.to(tl.float32)
        activation = gate * sigmoid(gate) * up.to(tl.float32)
    else:
        tl.store(Hidden, hidden, inside)
        positive = _relu(hidden.to(tl.float32))
        activation = positive * positive
    activated = activation * tl.load(Weights + choice)
    tl.store(Activated + row.to(tl.int64) * W + columns, activated, inside)


@triton.jit
def _relu(x: Block) -> Block:
    return tl.where(x < 0, 0.0, x)  # keeps a NaN, unlike a maximum


@launcher("d_hidden", "d_weights", "activated")
def project_back(
    dy: Tensor,
    out_proj: Tensor,
    hidden: Tensor,
    weights: Tensor,
    choice_of_row: Tensor,
    ends: Tensor,
    d_hidden: Tensor,
    d_weights: Tensor,
    activated: Tensor,
) -> Launches:
    """`d_weights` is (tiles across the width, T, k)."""
    E, d, w = out_proj.shape
    tiling = tiles_for(hidden, E)
    stack = stack_of(out_proj, (1, tiling.depth, tiling.columns))
    yield Launch(
        _project_back, _most_tiles(len(hidden), E, w, tiling),
        dy, stack, hidden, weights, choice_of_row, ends, d_hidden, d_weights, activated,
        weights.numel(), E, weights.shape[1], d, w, hidden.shape[1] // w, *tiling[:3],
        **tiling.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["choices"])
def _project_back(
    Dy: Pointer, OutProj: Tiles, Hidden: Pointer, Weights: Pointer, ChoiceOfRow: Pointer,
    Ends: Pointer, DHidden: Pointer, DWeights: Pointer, Activated: Pointer, choices: Int,
    E: tl.constexpr, K: tl.constexpr, D: tl.constexpr, W: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column = find_tile(Ends, E, W, BLOCK_R, BLOCK_W)
    if first >= end:
        return
    row, choice, tokens = find_tokens(Dy, ChoiceOfRow, first, end, K, D, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)
    for d in range(0, D, BLOCK_D):
        matrix = load_block(OutProj, expert, d, column, D, W, 1, BLOCK_D, BLOCK_W)
        total = dot(load_rows(tokens, d, D, BLOCK_D), matrix, total)

    # A quarter at a time, so that the registers suffice.
    left, right = halves(total.to(Hidden.dtype.element_ty))
    quarters = halves(left) + halves(right)
    weight = tl.load(Weights + choice)
    d_weight = tl.zeros((BLOCK_R, 1), tl.float32)
    for quarter in tl.static_range(4):
        d_activated = quarters[quarter].to(tl.float32)
        d_activation = d_activated * weight
        columns = column + quarter * (BLOCK_W // 4) + tl.arange(0, BLOCK_W // 4)[None, :]
        inside = (row < end) & (columns < W)
        at = row.to(tl.int64) * (PARTS * W) + columns
        if PARTS == 2:
            gate = tl.load(Hidden + at, inside, 0.0).to(tl.float32)
            up = tl.load(Hidden + at + W, inside, 0.0).to(tl.float32)
            opened = sigmoid(gate)
            activation = gate * opened * up
            tl.store(DHidden + at, d_activation * up * opened * (1 + gate * (1 - opened)), inside)
            tl.store(DHidden + at + W, d_activation * gate * opened, inside)
        else:
            positive = _relu(tl.load(Hidden + at, inside, 0.0).to(tl.float32))
            activation = positive * positive
            tl.store(DHidden + at, 2 * d_activation * positive, inside)
        tl.store(Activated + row.to(tl.int64) * W + columns, activation * weight, inside)
        d_weight += tl.sum(d_activated * activation, 1, keep_dims=True)
    tl.store(DWeights + (column // BLOCK_W).to(tl.int64) * choices + choice, d_weight, row < end)


@launcher("out")
def multiply_rows(
    rows: Tensor, matrices: Tensor, transposed: bool, ends: Tensor, out: Tensor
) -> Launches:
    E, (count, n) = len(ends), out.shape
    tiling = tiles_for(rows, E)
    block = (1, tiling.columns, tiling.depth) if transposed else (1, tiling.depth, tiling.columns)
    yield Launch(
        _multiply_rows, _most_tiles(count, E, n, tiling),
        stack_of(rows[None], (1, tiling.rows, tiling.depth)), stack_of(matrices, block), ends, out,
        E, rows.shape[1], n, transposed, *tiling[:3], **tiling.options,
    )  # fmt: skip


@triton.jit
def _multiply_rows(
    Rows: Tiles, Matrices: Tiles, Ends: Pointer, Out: Pointer,
    E: tl.constexpr, M: tl.constexpr, N: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    expert, first, end, column = find_tile(Ends, E, N, BLOCK_R, BLOCK_N)
    if first >= end:
        return
    total = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    for m in range(0, M, BLOCK_M):
        if TRANSPOSED:
            matrix = load_block(Matrices, expert, column, m, N, M, 1, BLOCK_N, BLOCK_M).T
        else:
            matrix = load_block(Matrices, expert, m, column, M, N, 1, BLOCK_M, BLOCK_N)
        total = dot(load_block(Rows, 0, first, m, end, M, 1, BLOCK_R, BLOCK_M), matrix, total)
    row = first + tl.arange(0, BLOCK_R)[:, None]
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    tl.store(Out + row.to(tl.int64) * N + columns, total, (row < end) & (columns < N))


@launcher("total")
def sum_outer_products(
    total: Tensor,
    rows: Tensor,
    tokens: Tensor,
    choice_of_row: Tensor,
    ends: Tensor,
    k: int,
    scale: float,
    add: bool,
) -> Launches:
    E, n, d = total.shape
    tiling = tiles_for(rows, E, FOR_WEIGHTS)
    yield Launch(
        _sum_outer_products, E * ceil_div(n, tiling.rows) * ceil_div(d, tiling.columns),
        total, stack_of(rows[None], (1, tiling.depth, tiling.rows)), tokens, choice_of_row, ends,
        scale, *total.stride(), k, n, d, add, *tiling[:3], **tiling.options,
    )  # fmt: skip


@triton.jit
def _sum_outer_products(
    Total: Pointer, Rows: Tiles, Tokens: Pointer, ChoiceOfRow: Pointer, Ends: Pointer, scale: Float,
    STRIDE_E: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_D: tl.constexpr,
    K: tl.constexpr, N: tl.constexpr, D: tl.constexpr, ADD: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    across, down = tl.cdiv(D, BLOCK_D), tl.cdiv(N, BLOCK_N)
    expert = tl.program_id(0) // (across * down)
    line = tl.program_id(0) // across % down * BLOCK_N
    column = tl.program_id(0) % across * BLOCK_D
    start = tl.load(Ends + expert - 1, expert > 0, 0)
    end = tl.load(Ends + expert)
    if ADD and start == end:
        return
    # The steps line up with the expert's last row, as the rows after it may never have been
    # written. Those before its first are another's, and meet zeros.
    first = end - tl.cdiv(end - start, BLOCK_R) * BLOCK_R
    offsets = tl.arange(0, BLOCK_R)[:, None]
    columns = column + tl.arange(0, BLOCK_D)[None, :]
    choice = tl.load(ChoiceOfRow + first + offsets, first + offsets >= start, -1)
    total = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for row in range(first, end, BLOCK_R):
        at = (choice.to(tl.uint32) // K).to(tl.int64) * D + columns
        tokens = tl.load(Tokens + at, (choice >= 0) & (columns < D), 0.0)
        following = row + BLOCK_R + offsets  # a step ahead, so that no load waits for its address
        choice = tl.load(ChoiceOfRow + following, following < end, -1)
        total = dot(load_block(Rows, 0, row, line, end, N, 1, BLOCK_R, BLOCK_N).T, tokens, total)

    lines = line + tl.arange(0, BLOCK_N)[:, None]
    Total += expert.to(tl.int64) * STRIDE_E + lines.to(tl.int64) * STRIDE_N
    left, right = halves(total * scale)
    quarters = halves(left) + halves(right)
    for quarter in tl.static_range(4):
        some = column + quarter * (BLOCK_D // 4) + tl.arange(0, BLOCK_D // 4)[None, :]
        inside = (lines < N) & (some < D)
        values = quarters[quarter]
        if ADD:
            values += tl.load(Total + some.to(tl.int64) * STRIDE_D, inside)
        tl.store(Total + some.to(tl.int64) * STRIDE_D, values, inside)
