"""A decoding step in Triton. For one sequence, a Mamba-2 layer is three launches of two kernels.

Such kernels last a few microseconds, so from Hopper on they overlap: each starts while the one
before it runs, loads all that cannot have changed, and only then waits. Nothing is stored, and
nothing that the kernel before makes is loaded, ahead of `_wait_for_inputs`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import (
    FULL_GRID,
    Launch,
    Launches,
    ceil_div,
    launcher,
    power_of_two,
)
from mamba2_megatron.kernels.primitives import only_if, sigmoid, step_size

STATE_TILE = 8192  # values of the state in one program
COLUMNS = 512  # of the matrix in one load: four for each thread
MATRIX_TILE = 40960  # bytes of the matrix in one program's registers


def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@launcher("carried", "gated")
def decode_mamba(
    projected: Tensor,
    weights: list[Tensor],
    carried: list[Tensor],
    step: Tensor | None,
    gated: Tensor,
) -> Launches:
    (b, H, P, N), (D, W), window = carried[0].shape, weights[0].shape, carried[2].shape[1]
    block_n, overlap = max(16, power_of_two(N)), step is not None and can_overlap(projected.device)
    block_p = 16  # while there are too few heads to fill the card
    if b * H >= FULL_GRID:
        block_p = max(16, min(power_of_two(P), STATE_TILE // block_n))
    yield Launch(
        _mamba, b * H * ceil_div(P, block_p),
        projected, *weights, *carried, step, gated, H, P, (D - H * P) // (2 * N), N, W, window,
        block_p, block_n, overlap, num_warps=4, num_stages=1, launch_pdl=overlap,
    )  # fmt: skip


@launcher("y", "total")
def decode_projection(
    x: Tensor,
    update: Tensor | None,
    norm_weight: Tensor,
    matrix: Tensor,
    y: Tensor,
    total: Tensor | None,
    eps: float,
) -> Launches:
    """One vector. Every program normalises it again, which costs less than another launch."""
    (M, K), overlap = matrix.shape, can_overlap(x.device)
    row_bytes = ceil_div(K, COLUMNS) * COLUMNS * matrix.element_size()
    rows = next((n for n in (8, 4, 2) if n * row_bytes <= MATRIX_TILE and n * FULL_GRID <= M), 1)
    # With 168 registers a thread, three programs share a multiprocessor.
    yield Launch(
        _projection, ceil_div(M, rows),
        x, update, norm_weight, matrix, y, total, eps, M, K, rows, COLUMNS, ceil_div(K, COLUMNS),
        overlap, num_warps=4, maxnreg=168, launch_pdl=overlap,
    )  # fmt: skip


@triton.jit
def _wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _projection(
    X: Pointer, Update: Pointer, NormWeight: Pointer, Matrix: Pointer, Y: Pointer, Total: Pointer,
    eps: Float, M: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TILES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tiles = ()  # type: tuple[Block, ...]
    for i in tl.static_range(TILES):
        k = i * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        # Four values a thread, as for the fp32 vector, or they would meet through shared memory.
        at = tl.max_contiguous(row * K + k, (1, 4)) if K % 4 == 0 else row * K + k
        tiles += (tl.load(Matrix + at, (row < M) & (k < K), 0.0, eviction_policy="evict_first"),)
    _wait_for_inputs(OVERLAP)

    products, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for i in tl.static_range(TILES):
        k = i * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(X + k, k < K, 0.0)
        if Update is not None:
            x += tl.load(Update + k, k < K, 0.0).to(tl.float32)
        squares += x * x
        products += tiles[i].to(tl.float32) * (x * tl.load(NormWeight + k, k < K, 0.0))
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + eps)
    tl.store(Y + row, tl.sum(products, 1, keep_dims=True) * scale, row < M)

    # Apart from the loop above, where a store would hold up the loads after it.
    if Update is not None:
        for start in range(tl.program_id(0) * COLUMNS, K, tl.num_programs(0) * COLUMNS):
            own = start + tl.arange(0, COLUMNS)
            total = tl.load(X + own, own < K) + tl.load(Update + own, own < K).to(tl.float32)
            tl.store(Total + own, total, own < K)


@triton.jit
def _start_convolution(
    Inputs: Pointer, Taps: Pointer, Bias: Pointer, step: Int, d: Block, mask: Block,
    D: tl.constexpr, W: tl.constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """The sum over the earlier tokens, and the tap for this one."""
    total = tl.load(Bias + d, mask, 0.0).to(tl.float32)
    for tap in tl.static_range(W - 1):
        earlier = tl.load(Inputs + (step + tap) % W * D + d, mask, 0.0).to(tl.float32)
        total += earlier * tl.load(Taps + d * W + tap, mask, 0.0).to(tl.float32)
    return total, tl.load(Taps + d * W + W - 1, mask, 0.0).to(tl.float32)


@triton.jit
def _end_convolution(
    earlier: Block, tap: Block, new: Block, InputRow: Pointer, WindowRow: Pointer, d: Block,
    owned: Block,
) -> Block:  # fmt: skip
    """No program reads the rows that this step writes, so those that share B and C cannot race."""
    y = earlier + tap * new.to(tl.float32)
    y = (y * sigmoid(y)).to(new.dtype)
    tl.store(InputRow + d, new, owned)
    tl.store(WindowRow + d, y, owned)
    return y


@triton.jit
def _mamba(
    Projected: Pointer, Taps: Pointer, ConvBias: Pointer, DtBias: Pointer, ALog: Pointer,
    Skip: Pointer, State: Pointer, Inputs: Pointer, Window: Pointer, Dt: Pointer, Step: Pointer,
    Gated: Pointer, H: tl.constexpr, P: tl.constexpr, G: tl.constexpr, N: tl.constexpr,
    W: tl.constexpr, WINDOW: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    D: tl.constexpr = H * P + 2 * G * N
    head, block = tl.program_id(0) // tl.cdiv(P, BLOCK_P), tl.program_id(0) % tl.cdiv(P, BLOCK_P)
    b, h = (head // H).to(tl.int64), head % H
    p, n, j = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, WINDOW)
    x_at, B_at = h * P + p, H * P + h // (H // G) * N + n
    C_at = B_at + G * N
    State += (b * H + h) * P * N
    Projected += b * (H * P + D + H)
    Inputs += b * W * D
    Window += b * WINDOW * D
    Dt += (b * H + h) * WINDOW

    step = tl.zeros((), tl.int32) if Step is None else tl.load(Step).to(tl.int32)
    cells, inside = p[:, None] * N + n[None, :], (p[:, None] < P) & (n[None, :] < N)
    state = tl.load(State + cells, inside, 0.0)
    slot = step % WINDOW
    earlier = j[:, None] < slot
    # Two channels a thread, or the compiler repeats x's convolution in a wider layout.
    xs_at = tl.max_contiguous(j[:, None] * D + x_at[None, :], (1, 2))
    xs = tl.load(Window + xs_at, earlier & (p[None, :] < P), 0.0)
    Bs = tl.load(Window + j[:, None] * D + B_at[None, :], earlier & (n[None, :] < N), 0.0)
    dts = tl.load(Dt + j, j < slot, 0.0)
    A_log, skip = tl.load(ALog + h).to(tl.float32), tl.load(Skip + h).to(tl.float32)
    dt = tl.load(DtBias + h).to(tl.float32)
    x_earlier, x_tap = _start_convolution(Inputs, Taps, ConvBias, step, x_at, p < P, D, W)
    B_earlier, B_tap = _start_convolution(Inputs, Taps, ConvBias, step, B_at, n < N, D, W)
    C_earlier, C_tap = _start_convolution(Inputs, Taps, ConvBias, step, C_at, n < N, D, W)
    _wait_for_inputs(OVERLAP)

    z = tl.load(Projected + x_at, p < P, 0.0).to(tl.float32)
    x = tl.load(Projected + H * P + x_at, p < P, 0.0)
    B = tl.load(Projected + H * P + B_at, n < N, 0.0)
    C = tl.load(Projected + H * P + C_at, n < N, 0.0)
    dt += tl.load(Projected + H * P + D + h).to(tl.float32)
    dt, _ = step_size(dt, 0.0, float("inf"), True, SOFTPLUS=True)
    InputRow, WindowRow = Inputs + (step + W - 1) % W * D, Window + slot * D
    owns_group = only_if((h % (H // G) == 0) & (block == 0), n < N)
    x = _end_convolution(x_earlier, x_tap, x, InputRow, WindowRow, x_at, p < P)
    B = _end_convolution(B_earlier, B_tap, B, InputRow, WindowRow, B_at, owns_group)
    C = _end_convolution(C_earlier, C_tap, C, InputRow, WindowRow, C_at, owns_group).to(tl.float32)
    tl.store(Dt + slot, dt, block == 0)

    xs = tl.where(j[:, None] == slot, x[None, :], xs).to(tl.float32)
    Bs = tl.where(j[:, None] == slot, B[None, :], Bs).to(tl.float32)
    dts = tl.where(j == slot, dt, dts)
    A = -tl.exp(A_log)
    decay = tl.exp(A * tl.sum(dts))  # of the state at the window's start
    since = tl.sum(tl.where(j[None, :] > j[:, None], dts[None, :], 0.0), 1)
    shares = tl.exp(A * since) * dts  # of each token in the state now
    y = decay * tl.sum(state * C[None, :], 1) + skip * x.to(tl.float32)
    y += tl.sum(xs * (shares * tl.sum(Bs * C[None, :], 1))[:, None], 0)
    tl.store(Gated + b * H * P + x_at, y * z * sigmoid(z), p < P)

    if WINDOW == 1:
        state = decay * state + (dt * x.to(tl.float32))[:, None] * B.to(tl.float32)[None, :]
        tl.store(State + cells, state, inside)
    elif slot == WINDOW - 1:
        # From the cache again, and a few rows at a time, or every step would pay in registers.
        tl.debug_barrier()  # x is stored, and every warp has read the old state
        for start in range(0, BLOCK_P, 16):
            some = block * BLOCK_P + start + tl.arange(0, 16)[:, None]
            At, exists = State + some * N + n[None, :], (some < P) & (n[None, :] < N)
            written = (
                tl.load(Window + j[None, :] * D + h * P + some, some < P, 0.0) * shares[None, :]
            )
            kept = decay * tl.load(At, exists, 0.0)
            tl.store(At, tl.dot(written, Bs, kept, input_precision="tf32x3"), exists)
