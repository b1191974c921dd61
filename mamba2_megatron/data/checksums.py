"""Two ways to notice changed tokens: a digest of all of them, and a checksum of each block.

The digest names a corpus. The checksums let a run check just the tokens that it reads, so that
no start has to read a large corpus whole.
"""

import zlib
from collections.abc import Iterable
from functools import cache

import numpy as np

BLOCK_BYTES = 1 << 14
CHECKSUM_TYPE = np.dtype("<u4")

# The digest is the sum of token[i] * _BASE**i, modulo 2**64. Unlike SHA-256 it can be put together
# from the digests of a corpus's parts, so it does not depend on how the work was split.
# _BASE is odd, so a change to any one token changes the sum.
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 2**64
_STRETCH_TOKENS = 1 << 16


def block_checksums(data: bytes) -> bytes:
    """The CRC-32 of each block of `data`, whose last block may be short."""
    view = memoryview(data)
    sums = [zlib.crc32(view[i : i + BLOCK_BYTES]) for i in range(0, len(data), BLOCK_BYTES)]
    return np.array(sums, CHECKSUM_TYPE).tobytes()


def digest_tokens(tokens: np.ndarray) -> str:
    stretches = (tokens[i : i + _STRETCH_TOKENS] for i in range(0, len(tokens), _STRETCH_TOKENS))
    return join_digests(
        (f"{int(stretch.astype(np.uint64) @ _powers()[: len(stretch)]):x}", len(stretch))
        for stretch in stretches
    )


def join_digests(pieces: Iterable[tuple[str, int]]) -> str:
    """The digest of pieces laid end to end, from the digest and the token count of each."""
    total = position = 0
    for digest, token_count in pieces:
        total += int(digest, 16) * pow(_BASE, position, _MODULUS)
        position += token_count
    return f"{total % _MODULUS:016x}"


@cache
def _powers() -> np.ndarray:
    factors = np.full(_STRETCH_TOKENS, _BASE, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)  # uint64 wraps around, which is the modulus
