"""The order of samples, as arithmetic on a sample's number: no table, no generator state.

Runs resume into this order, so any change to what these functions return needs a new
`ORDER_VERSION`.
"""

from collections.abc import Sequence
from fractions import Fraction
from hashlib import blake2b
from math import isqrt, lcm

ORDER_VERSION = 1
_ROUNDS = 8


def shuffle(position: int, size: int, key: str) -> int:
    """The item at `position` in the permutation of `range(size)` that `key` selects.

    A Feistel network permutes the cells of the smallest square that holds `size` items: each
    round shifts one coordinate by a hash of the other, which can be undone whatever the hash is.
    A result past the end goes through again, which leaves a permutation of the items alone.
    """
    side = isqrt(size - 1) + 1
    while True:
        row, column = divmod(position, side)
        for round_ in range(_ROUNDS):
            digest = blake2b(f"{key}/{round_}/{column}".encode(), digest_size=8).digest()
            row, column = column, (row + int.from_bytes(digest, "little")) % side
        position = row * side + column
        if position < size:
            return position


def mix(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source that fills `position` of the mixture, and how many samples it gave before.

    The sources are halved until one is left. Of any first n samples, the first half has taken its
    share of n, rounded, so a source is never off its own share by more than half a sample for each
    halving, and is exactly on it after every `sum(weights)` samples.
    """
    source = 0
    while len(weights) > 1:
        half = len(weights) // 2
        taken = _first_half_count(position, weights)
        if _first_half_count(position + 1, weights) > taken:
            position, weights = taken, weights[:half]
        else:
            position, weights, source = position - taken, weights[half:], source + half
    return source, position


def mix_counts(samples: int, weights: Sequence[int]) -> list[int]:
    """How many of the first `samples` positions of the mixture each source fills."""
    if len(weights) == 1:
        return [samples]
    half = len(weights) // 2
    taken = _first_half_count(samples, weights)
    return mix_counts(taken, weights[:half]) + mix_counts(samples - taken, weights[half:])


def whole_weights(amounts: Sequence[Fraction]) -> list[int]:
    """The smallest whole numbers in the same proportions."""
    total = sum(amounts)
    shares = [amount / total for amount in amounts]
    period = lcm(*(share.denominator for share in shares))
    return [int(share * period) for share in shares]


def _first_half_count(samples: int, weights: Sequence[int]) -> int:
    total = sum(weights)
    return (samples * sum(weights[: len(weights) // 2]) + total // 2) // total
