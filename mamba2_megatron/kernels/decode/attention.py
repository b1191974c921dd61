"""Causal attention over a KV cache whose length is known only on the device.

Only the filled part is read. With few queries the keys are split among programs, as in
Flash-Decoding, and a second kernel joins their results.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Float, Int, Pointer
from mamba2_megatron.kernels.launch import (
    FULL_GRID,
    Launch,
    Launches,
    Scratch,
    ceil_div,
    launcher,
    power_of_two,
)

MOST_SPLITS = 32
TILE_BYTES = 16384  # of queries, keys or values. More would not fit every card's shared memory.
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a split with no keys gives no NaN


@launcher("y")
def attend_to_cache(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    padding: Tensor,
    y: Tensor,
    scale: float,
) -> Launches:
    (b, T, heads, P), (_, key_heads, capacity, _) = q.shape, keys.shape
    sharing = heads // key_heads
    block_p = max(16, power_of_two(P))
    block_keys = max(16, min(64, TILE_BYTES // (block_p * q.element_size())))
    block_rows = max(16, min(power_of_two(T * sharing), block_keys))
    tiles = b * key_heads * ceil_div(T * sharing, block_rows)
    splits = min(MOST_SPLITS, power_of_two(ceil_div(FULL_GRID, 2 * tiles)))
    shares, log_sums = y, None
    if splits > 1:
        shares = yield Scratch(b, T, heads, splits, P)
        log_sums = yield Scratch(b, T, heads, splits)
    yield Launch(
        _attend, tiles * splits,
        q, keys, values, positions, padding, shares, log_sums, scale * math.log2(math.e),
        *q.stride()[:3], T, capacity, key_heads, sharing, P, splits,
        block_rows, block_keys, block_p, num_warps=4, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        yield Launch(_join, b * T * heads, shares, log_sums, y, P, splits, block_p, num_warps=4)


@triton.jit(do_not_specialize=["T", "capacity"])
def _attend(
    Q: Pointer, Keys: Pointer, Values: Pointer, Positions: Pointer, Padding: Pointer,
    Shares: Pointer, LogSums: Pointer, scale: Float, q_batch: Int, q_token: Int, q_head: Int,
    T: Int, capacity: Int, KEY_HEADS: tl.constexpr, SHARING: tl.constexpr, P: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(0) % SPLITS
    tile = tl.program_id(0) // SPLITS
    tiles = tl.cdiv(T * SHARING, ROWS)
    cache = (tile // tiles).to(tl.int64)  # of one key head of one sequence
    batch = cache // KEY_HEADS
    # A row is one of the queries that share this key head. Those past the end repeat the last.
    row = tile % tiles * ROWS + tl.arange(0, ROWS)
    token = tl.minimum(row // SHARING, T - 1)
    head = cache % KEY_HEADS * SHARING + row % SHARING
    p = tl.arange(0, BLOCK_P)[None, :]
    q_at = batch * q_batch + token.to(tl.int64) * q_token + head * q_head
    q = tl.load(Q + q_at[:, None] + p, p < P, 0.0)

    last = tl.load(Positions + token).to(tl.int32)
    first = tl.minimum(tl.load(Padding + batch).to(tl.int32), last)  # padding sees only itself
    begin, end = tl.min(first), tl.max(last) + 1
    length = tl.cdiv(end - begin, KEYS * SPLITS) * KEYS
    begin += split * length
    end = tl.minimum(end, begin + length)

    peak = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    y = tl.zeros((ROWS, BLOCK_P), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        at = (cache * capacity + key[:, None]) * P + p
        is_filled = (key[:, None] < end) & (p < P)
        k = tl.load(Keys + at, is_filled, 0.0)
        v = tl.load(Values + at, is_filled, 0.0)
        scores = tl.dot(q, k.T, input_precision="tf32x3") * scale
        is_seen = (key[None, :] >= first[:, None]) & (key[None, :] <= last[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fading = tl.exp2(peak - new_peak)
        total = total * fading + tl.sum(weights, 1)
        y = tl.dot(weights.to(v.dtype), v, y * fading[:, None], input_precision="tf32x3")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # which it is already, if there were any keys
    out = ((batch * T + token) * (KEY_HEADS * SHARING) + head) * SPLITS + split
    is_row = row < T * SHARING
    tl.store(Shares + out[:, None] * P + p, y / total[:, None], is_row[:, None] & (p < P))
    if LogSums is not None:
        tl.store(LogSums + out, peak + tl.log2(total), is_row)


@triton.jit
def _join(
    Shares: Pointer, LogSums: Pointer, Y: Pointer,
    P: tl.constexpr, SPLITS: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    share = query * SPLITS + tl.arange(0, SPLITS)
    p = tl.arange(0, BLOCK_P)
    log_sums = tl.load(LogSums + share)
    weights = tl.exp2(log_sums - tl.max(log_sums))
    shares = tl.load(Shares + share[:, None] * P + p[None, :], p[None, :] < P, 0.0)
    tl.store(Y + query * P + p, tl.sum(shares * weights[:, None], 0) / tl.sum(weights), p < P)
