"""First and last stage: from raw step sizes to decays, and from their gradients back.

Both work on planes, which hold one number for each head and token: (b, H, T rounded up to chunks).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Float, Int, Pointer
from mamba2_megatron.kernels.launch import Launch, Launches, Scratch, ceil_div, launcher
from mamba2_megatron.kernels.primitives import step_size
from mamba2_megatron.kernels.ssd import CHUNK_LENGTH
from mamba2_megatron.kernels.ssd.tiles import CHUNK, HALF, unravel
from mamba2_megatron.kernels.sums import sum_shares

HEADS = tl.constexpr(4)  # in one program
LOG2_E = tl.constexpr(1.4426950408889634)
_SIZES = ["T", "H", "chunks", "raw_b", "raw_t", "raw_h"]


class StepRule(NamedTuple):
    """How the raw arguments become step sizes and rates."""

    softplus: bool
    A_is_log: bool
    low: float
    high: float


class Steps(NamedTuple):
    """Planes that every stage reads. A decay across a document boundary is zero."""

    dt: Tensor  # after the bias, softplus and limits; zero past the end
    log_decay: Tensor  # base 2, summed since the start of the chunk or document
    from_start: Tensor  # decay from the state entering the chunk to this token
    to_end: Tensor  # decay from this token to the state leaving the chunk
    write: Tensor  # to_end * dt: this token's weight in that state
    documents: Tensor  # (b, padded T): document starts so far in the chunk

    @classmethod
    def within(cls, planes: Tensor, x: Tensor) -> "Steps":
        """Views of one fp32 buffer of `planes_size`."""
        b, T, H, _ = x.shape
        padded = ceil_div(T, CHUNK_LENGTH) * CHUNK_LENGTH
        dt, from_start, to_end, write = planes[: 4 * b * H * padded].view(4, b, H, padded)
        log_decay = planes[4 * b * H * padded : -b * padded].view(_log_decay_dtype(x.dtype))
        documents = planes[-b * padded :].view(torch.int32).view(b, padded)
        return cls(dt, log_decay.view(b, H, padded), from_start, to_end, write, documents)


def _log_decay_dtype(x_dtype: torch.dtype) -> torch.dtype:
    """Stages subtract these sums from each other. In fp32, that would cost fp32 inputs 4 digits."""
    return torch.float64 if x_dtype == torch.float32 else torch.float32


def planes_size(b: int, T: int, H: int, x_dtype: torch.dtype) -> int:
    per_token = H * (6 if _log_decay_dtype(x_dtype) == torch.float64 else 5) + 1
    return b * ceil_div(T, CHUNK_LENGTH) * CHUNK_LENGTH * per_token


@launcher("planes")
def ssd_steps(
    x: Tensor,
    raw: Tensor,
    bias: Tensor,
    A: Tensor,
    seq_idx: Tensor | None,
    planes: Tensor,
    softplus: bool,
    A_is_log: bool,
    low: float,
    high: float,
) -> Launches:
    """Fill `planes` with the `Steps` for `x`, of which only the shape and dtype matter."""
    b, T, H = raw.shape
    chunks = ceil_div(T, CHUNK_LENGTH)
    yield Launch(
        _steps, b * chunks * ceil_div(H, HEADS.value),
        raw, bias, A, seq_idx, *Steps.within(planes, x), low, high, T, H, chunks, *raw.stride(),
        softplus, A_is_log,
    )  # fmt: skip


def step_grads(
    raw: Tensor,
    bias: Tensor,
    A: Tensor,
    steps: Steps,
    inner_sums: Tensor,
    edge_sums: Tensor,
    d_raw: Tensor,
    d_bias: Tensor,
    dA: Tensor,
    dD: Tensor,
    slice_width: int,
    rule: StepRule,
) -> Launches:
    """Gather what the other stages summed for each token.

    Args:
        inner_sums: (b, H, slices, chunks, tile, kind, 64), over pairs inside a chunk. The kinds
            are the gradients of the source's dt, of D, and of the decay at the reader. Across
            the halves, the last is each reader's own pairs, without those of later readers.
        edge_sums: (b, H, state tiles, chunks, kind, 128). The kinds are pairs that enter the
            chunk, by reader; that leave it, by source and without its dt; and that pass over it,
            in `slice_width` parts and without its decay.
    """
    b, T, H = raw.shape
    chunks = ceil_div(T, CHUNK_LENGTH)
    shares = yield Scratch(b * chunks, 3 * H)  # each chunk's, of the gradients of A, the bias and D
    yield Launch(
        _step_grads, b * chunks * ceil_div(H, HEADS.value),
        raw, bias, A, steps.from_start, inner_sums, edge_sums, d_raw, shares, rule.low, rule.high,
        T, H, chunks, *raw.stride(), d_raw.stride(1),
        rule.softplus, rule.A_is_log, inner_sums.shape[2], edge_sums.shape[2], slice_width,
    )  # fmt: skip
    yield sum_shares(shares, dA, d_bias, dD)


@triton.jit
def _locate(T: Int, H: Int, chunks: Int) -> tuple[Block, ...]:
    """This program's batch row, chunk, heads (4, 1) and tokens (1, 128), and which exist."""
    rest, head_block = unravel(tl.program_id(0), tl.cdiv(H, HEADS))
    b, chunk = unravel(rest.to(tl.int64), chunks)
    h = (head_block * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
    t = (chunk * CHUNK + tl.arange(0, CHUNK))[None, :]
    return b, chunk, h, t, (h < H) & (t < T)


@triton.jit
def _rate(A: Pointer, h: Block, H: Int, A_IS_LOG: tl.constexpr) -> Block:
    given = tl.load(A + h, h < H, 0.0).to(tl.float32)
    return -tl.exp(given) if A_IS_LOG else given


@triton.jit
def _add_unless_restarted(
    total: Block, any_restart: Block, value: Block, restart: Block
) -> tuple[Block, Block]:
    return tl.where(restart != 0, value, total + value), any_restart | restart


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["Raw", "SeqIdx"])
def _steps(
    Raw: Pointer, Bias: Pointer, A: Pointer, SeqIdx: Pointer, Dt: Pointer, LogDecay: Pointer,
    FromStart: Pointer, ToEnd: Pointer, Write: Pointer, Documents: Pointer, low: Float, high: Float,
    T: Int, H: Int, chunks: Int, raw_b: Int, raw_t: Int, raw_h: Int, SOFTPLUS: tl.constexpr,
    A_IS_LOG: tl.constexpr,
) -> None:  # fmt: skip
    b, _, h, t, exists = _locate(T, H, chunks)
    raw = tl.load(Raw + b * raw_b + t * raw_t + h * raw_h, exists, 0.0).to(tl.float32)
    raw += tl.load(Bias + h, h < H, 0.0).to(tl.float32)
    dt, _slope = step_size(raw, low, high, exists, SOFTPLUS)
    log_a = (dt * (_rate(A, h, H, A_IS_LOG) * LOG2_E)).to(LogDecay.dtype.element_ty)
    if SeqIdx is None:
        document = tl.zeros((1, CHUNK), tl.int32)
        log_decay = tl.cumsum(log_a, 1)
    else:
        before = tl.load(SeqIdx + b * T + t - 1, (t > 0) & (t < T), 0)
        starts = (tl.load(SeqIdx + b * T + t, t < T, 0) != before).to(tl.int32)
        document = tl.cumsum(starts, 1)
        # Restarting the sum keeps even its rounding from carrying one document into the next.
        restarts = tl.broadcast_to(starts, (HEADS, CHUNK))
        log_decay, _any = tl.associative_scan((log_a, restarts), 1, _add_unless_restarted)
    log_last = tl.sum(tl.where(t % CHUNK == CHUNK - 1, log_decay, 0.0), 1, keep_dims=True)
    from_start = tl.where(document == 0, tl.exp2(log_decay.to(tl.float32)), 0.0)
    to_end = tl.exp2((log_last - log_decay).to(tl.float32))
    to_end = tl.where(document == tl.max(document), to_end, 0.0)

    at = (b * H + h) * chunks * CHUNK + t
    tl.store(Dt + at, dt, h < H)
    tl.store(LogDecay + at, log_decay, h < H)
    tl.store(FromStart + at, from_start, h < H)
    tl.store(ToEnd + at, to_end, h < H)
    tl.store(Write + at, to_end * dt, h < H)
    tl.store(Documents + b * chunks * CHUNK + t, document)


@triton.jit
def _sum_parts(First: Block, stride: Int, mask: Block, PARTS: tl.constexpr) -> Block:
    total = tl.zeros((HEADS, CHUNK), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(First + part * stride, mask, 0.0)
    return total


@triton.jit
def _sum_before(values: Block, q: Block) -> Block:
    shifted = tl.gather(values, tl.broadcast_to(tl.maximum(q - 1, 0), (HEADS, CHUNK)), 1)
    return tl.cumsum(tl.where(q > 0, shifted, 0.0), 1)


@triton.jit(do_not_specialize=[*_SIZES, "d_raw_t"], do_not_specialize_on_alignment=["Raw"])
def _step_grads(
    Raw: Pointer, Bias: Pointer, A: Pointer, FromStart: Pointer, InnerSums: Pointer,
    EdgeSums: Pointer, DRaw: Pointer, Shares: Pointer, low: Float, high: Float, T: Int, H: Int,
    chunks: Int, raw_b: Int, raw_t: Int, raw_h: Int, d_raw_t: Int,
    SOFTPLUS: tl.constexpr, A_IS_LOG: tl.constexpr, SLICES: tl.constexpr, STATE_TILES: tl.constexpr,
    SLICE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    b, chunk, h, t, exists = _locate(T, H, chunks)
    plane, head, q = b * H + h, h < H, tl.arange(0, CHUNK)[None, :]
    raw = tl.load(Raw + b * raw_b + t * raw_t + h * raw_h, exists, 0.0).to(tl.float32)
    raw += tl.load(Bias + h, head, 0.0).to(tl.float32)
    dt, slope = step_size(raw, low, high, exists, SOFTPLUS)

    Inner = InnerSums + (plane * SLICES * chunks + chunk) * 9 * HALF + q % HALF
    Near, stride = Inner + q // HALF * 6 * HALF, chunks * 9 * HALF  # the tile within t's half
    d_dt = _sum_parts(Near, stride, head, SLICES)
    d_D = _sum_parts(Near + HALF, stride, head, SLICES)
    near = _sum_parts(Near + 2 * HALF, stride, head, SLICES)
    # Across the halves, a token of the first is a source and one of the second a reader.
    far = _sum_parts(Inner + 3 * HALF + q // HALF * 2 * HALF, stride, head, SLICES)

    Edge = EdgeSums + (plane * STATE_TILES * chunks + chunk) * 3 * CHUNK + q
    entering = _sum_parts(Edge, chunks * 3 * CHUNK, head, STATE_TILES)
    leaving = _sum_parts(Edge + CHUNK, chunks * 3 * CHUNK, head, STATE_TILES)
    across = _sum_parts(Edge + 2 * CHUNK, chunks * 3 * CHUNK, head & (q < SLICE_WIDTH), STATE_TILES)
    chunk_decay = tl.load(FromStart + (plane * chunks + chunk) * CHUNK + CHUNK - 1, head, 0.0)

    # The decay at t scales each pair of a source j < t and a reader i >= t. Every such pair is
    # added once and none is subtracted, so a tiny gradient keeps its digits beside large ones.
    far_readers = tl.cumsum(far, 1, reverse=True)
    d_log_a = near + tl.where(q < HALF, _sum_before(far * dt, q), far_readers)
    d_log_a += tl.cumsum(entering, 1, reverse=True) + _sum_before(leaving * dt, q)
    d_log_a += tl.sum(across, 1, keep_dims=True) * chunk_decay

    rate = _rate(A, h, H, A_IS_LOG)
    d_dt += tl.where(q < HALF, far, 0.0) + leaving + d_log_a * rate
    d_raw = d_dt * slope
    tl.store(DRaw + (b * T + t) * d_raw_t + h, d_raw, exists)

    Shares += (b * chunks + chunk) * 3 * H + h
    tl.store(Shares, tl.sum(d_log_a * dt, 1, keep_dims=True) * (rate if A_IS_LOG else 1.0), head)
    tl.store(Shares + H, tl.sum(d_raw, 1, keep_dims=True), head)
    tl.store(Shares + 2 * H, tl.sum(d_D, 1, keep_dims=True), head)
