"""The kernels that choose experts, sort the choices into rows, and sum each token's rows."""

import triton
import triton.language as tl
from torch import Tensor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer
from mamba2_megatron.kernels.launch import Launch, Launches, ceil_div, launcher, power_of_two
from mamba2_megatron.kernels.moe import routes

NOWHERE = tl.constexpr(routes.NOWHERE)
LOWEST = tl.constexpr(-3e38)  # and still finite in fp32


def _by_blocks(
    kernel: object, block: int, experts: int, choices: Tensor, *others: Tensor
) -> Launch:
    """For a kernel whose programs each take `block` tokens, and all the experts."""
    T, k = choices.shape
    sizes = T, k, experts, block, power_of_two(experts)
    return Launch(kernel, ceil_div(T, block), choices, *others, *sizes)


def _tokens_to_choose(experts: int) -> int:
    return max(1, 1024 // power_of_two(experts))


def tokens_to_sort(experts: int) -> int:
    return min(256, 4096 // power_of_two(experts))


@triton.jit
def _own_tokens(BLOCK_T: tl.constexpr) -> Block:
    return tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)


@launcher("choices", "picked", "chosen")
def choose_experts(
    keys: Tensor, scores: Tensor, choices: Tensor, picked: Tensor, chosen: Tensor
) -> Launches:
    E = keys.shape[1]
    yield _by_blocks(
        _choose_experts, _tokens_to_choose(E), E, choices, keys, scores, picked, chosen
    )


@triton.jit(do_not_specialize=["T"])
def _choose_experts(
    Choices: Pointer, Keys: Pointer, Scores: Pointer, Picked: Pointer, Chosen: Pointer, T: Int,
    K: tl.constexpr, E: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    token = _own_tokens(BLOCK_T)
    expert = tl.arange(0, BLOCK_E)[None, :]
    at = token[:, None] * E + expert
    inside = (token[:, None] < T) & (expert < E)
    keys = tl.load(Keys + at, inside).to(tl.float32)
    # Even keys that are not finite must give k different experts. A NaN wins, and so shows.
    keys = tl.where(keys != keys, float("inf"), tl.maximum(keys, LOWEST))
    keys = tl.where(expert < E, keys, -float("inf"))
    for place in range(K):
        best = tl.argmax(keys, 1)
        tl.store(Choices + token * K + place, best, token < T)
        score = tl.load(Scores + token * E + best, token < T)
        tl.store(Picked + token * K + place, score, token < T)
        keys = tl.where(expert == best[:, None], -float("inf"), keys)
    tl.store(Chosen + at, keys == -float("inf"), inside)


@launcher("by_expert")
def spread_choices(values: Tensor, choices: Tensor, by_expert: Tensor) -> Launches:
    E = by_expert.shape[1]
    yield _by_blocks(_spread_choices, _tokens_to_choose(E), E, choices, values, by_expert)


@triton.jit(do_not_specialize=["T"])
def _spread_choices(
    Choices: Pointer, Values: Pointer, Out: Pointer, T: Int,
    K: tl.constexpr, E: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    token = _own_tokens(BLOCK_T)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    spread = tl.zeros((BLOCK_T, BLOCK_E), Out.dtype.element_ty)
    for place in range(K):
        at = token * K + place
        is_choice = tl.load(Choices + at, token < T) == expert
        spread = tl.where(is_choice, tl.load(Values + at, token < T), spread)
    tl.store(Out + token * E + expert, spread, (token < T) & (expert < E))


@triton.jit
def _hits(
    Choices: Pointer, T: Int, K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr
) -> Block:
    """(tokens, experts): 1 where the token chose the expert."""
    token = _own_tokens(BLOCK_T)[:, None]
    hits = tl.zeros((BLOCK_T, BLOCK_E), tl.int32)
    for place in range(K):
        choice = tl.load(Choices + token * K + place, token < T, NOWHERE)
        hits += (choice == tl.arange(0, BLOCK_E)[None, :]).to(tl.int32)
    return hits


@launcher("counts")
def count_choices(choices: Tensor, counts: Tensor) -> Launches:
    """`counts` is (experts, blocks of tokens)."""
    yield _by_blocks(_count_choices, tokens_to_sort(len(counts)), len(counts), choices, counts)


@triton.jit(do_not_specialize=["T"])
def _count_choices(
    Choices: Pointer, Counts: Pointer, T: Int,
    K: tl.constexpr, E: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.arange(0, BLOCK_E)
    counts = tl.sum(_hits(Choices, T, K, BLOCK_T, BLOCK_E), 0)
    tl.store(Counts + expert * tl.num_programs(0) + tl.program_id(0), counts, expert < E)


@launcher("choice_of_row", "row_of_choice", "ends")
def number_choices(
    choices: Tensor, totals: Tensor, choice_of_row: Tensor, row_of_choice: Tensor, ends: Tensor
) -> Launches:
    """`totals` is the running sum of all the `counts`."""
    outputs = choice_of_row, row_of_choice, ends
    yield _by_blocks(
        _number_choices, tokens_to_sort(len(ends)), len(ends), choices, totals, *outputs
    )


@triton.jit(do_not_specialize=["T"])
def _number_choices(
    Choices: Pointer, Totals: Pointer, ChoiceOfRow: Pointer, RowOfChoice: Pointer, Ends: Pointer,
    T: Int, K: tl.constexpr, E: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    token = _own_tokens(BLOCK_T)
    expert = tl.arange(0, BLOCK_E)
    block, blocks = tl.program_id(0), tl.num_programs(0)
    after = tl.load(Totals + expert * blocks + block, expert < E, 0)  # this block's last row, + 1
    if block == blocks - 1:
        tl.store(Ends + expert, after, expert < E)
    hits = _hits(Choices, T, K, BLOCK_T, BLOCK_E)
    rows = (after - tl.sum(hits, 0))[None, :] + tl.cumsum(hits, 0) - 1
    for place in range(K):
        at = token * K + place
        choice = tl.load(Choices + at, token < T, NOWHERE)
        row = tl.sum(tl.where(choice[:, None] == expert[None, :], rows, 0), 1)
        tl.store(RowOfChoice + at, tl.where(choice == NOWHERE, NOWHERE, row), token < T)
        tl.store(ChoiceOfRow + row, at.to(tl.int32), choice != NOWHERE)


@launcher("sums")
def combine_rows(rows: Tensor, row_of_choice: Tensor, sums: Tensor) -> Launches:
    (T, k), d = row_of_choice.shape, sums.shape[1]
    block_d = min(256, power_of_two(d))
    block_t = 1024 // block_d
    programs = ceil_div(T, block_t) * ceil_div(d, block_d)
    yield Launch(_combine_rows, programs, rows, row_of_choice, sums, T, k, d, block_t, block_d)


@triton.jit(do_not_specialize=["T"])
def _combine_rows(
    Rows: Pointer, RowOfChoice: Pointer, Sums: Pointer, T: Int,
    K: tl.constexpr, D: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(D, BLOCK_D)
    token = (tl.program_id(0) // across).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = tl.program_id(0) % across * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    total = tl.zeros((BLOCK_T, BLOCK_D), tl.float32)
    for place in tl.static_range(K):
        row = tl.load(RowOfChoice + token * K + place, token < T, NOWHERE).to(tl.int64)
        total += tl.load(Rows + row * D + column, (row != NOWHERE) & (column < D), 0.0)
    tl.store(Sums + token * D + column, total, (token < T) & (column < D))
