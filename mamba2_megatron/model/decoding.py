"""What layers are told while generating, and the KV cache that attention layers can share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mamba2_megatron.kernels.backend import Backend, use_triton


class Cache(Protocol):
    """What one layer keeps of the tokens so far. A CUDA graph holds its tensors' addresses."""

    def clear(self) -> None:
        """Start again."""


@dataclass(frozen=True)
class Decoding:
    """One pass: a piece of the prompts, or one new token. Short prompts are padded in front."""

    caches: Sequence[Any]  # by layer, from `LayerKind.new_cache`
    positions: Tensor  # (T,) of these tokens in the cache
    keys: int  # how many places of the cache `mask` covers
    padding: Tensor  # (b,) tokens before each prompt
    is_text: Tensor | None = None  # (b, T, 1), if any of these tokens are padding
    step: Tensor | None = None  # () for a new token: how many came before it

    @cached_property
    def distances(self) -> Tensor:
        """(T, keys), from each place of the cache to each of these tokens."""
        return self.positions[:, None] - torch.arange(self.keys, device=self.positions.device)

    @cached_property
    def mask(self) -> Tensor:
        """(b, T, keys), causal. Padding sees only itself, so that no row of a softmax is empty."""
        text_before = (self.positions - self.padding[:, None]).clamp(min=0)
        return (self.distances >= 0) & (self.distances <= text_before[..., None])


class KVCache:
    def __init__(self, rows: int, heads: int, capacity: int, head_dim: int, like: Tensor) -> None:
        self.keys = like.new_zeros(rows, heads, capacity, head_dim)
        self.values = torch.zeros_like(self.keys)

    def clear(self) -> None:
        """The mask hides whatever is left."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        mask: Tensor,
        scale: float | None = None,
    ) -> Tensor:
        """Keep k and v (b, T, heads, P) at `positions`, and attend under `mask` (b, T, keys)."""
        self._keep(k, v, positions)
        b, T, heads, P = q.shape
        sharing = heads // k.shape[2]
        # The queries of one key head are laid end to end, so that the cache is never copied.
        q = q.transpose(1, 2).reshape(b, -1, sharing * T, P)
        k, v = (t[:, :, : mask.shape[2]] for t in (self.keys, self.values))
        mask = mask.repeat(1, sharing, 1)[:, None]
        with sdpa_kernel(
            [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        ):
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return y.reshape(b, heads, T, P).transpose(1, 2)

    def attend_causally(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decoding: Decoding,
        scale: float | None = None,
        backend: Backend | None = None,
    ) -> Tensor:
        """`attend` under `decoding.mask`. A GPU builds no mask, and reads only the text so far."""
        if not use_triton("attend_causally", backend, q):
            return self.attend(q, k, v, decoding.positions, decoding.mask, scale)
        from mamba2_megatron.kernels.decode.attention import attend_to_cache

        self._keep(k, v, decoding.positions)
        q = q if q.stride(3) == 1 else q.contiguous()
        y = q.new_empty(q.shape)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        attend_to_cache(q, self.keys, self.values, decoding.positions, decoding.padding, y, scale)
        return y

    def _keep(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        self.keys.index_copy_(2, positions, k.transpose(1, 2))
        self.values.index_copy_(2, positions, v.transpose(1, 2))
