"""Rotary positions and causal attention on (b, T, heads, P), for any kind of layer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mamba2_megatron.kernels.rotary import rotary
from mamba2_megatron.model.packed_attention import PackedAttention
from mamba2_megatron.model.sequence import SequenceContext

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def rotate(
    q: Tensor, k: Tensor, start: int | Tensor, rotary_dim: int, base: float
) -> tuple[Tensor, Tensor]:
    """Turn the first `rotary_dim` dimensions of each head, pairing their two halves."""
    wide = torch.promote_types(q.dtype, torch.float32)
    half = rotary_dim // 2
    frequencies = base ** -(torch.arange(half, device=q.device, dtype=wide) / half)
    positions = torch.arange(q.shape[1], device=q.device, dtype=wide) + start
    angles = positions[:, None] * frequencies  # (T, half)
    cos, sin = angles.cos(), angles.sin()
    return rotary(q, cos, sin), rotary(k, cos, sin)


def attend(
    q: Tensor, k: Tensor, v: Tensor, context: SequenceContext, scale: float | None = None
) -> Tensor:
    """Within each document. No mask is ever built. The scores' `scale` is 1 / √P by default."""
    documents = context.documents
    if q.is_cuda and q.dtype in (torch.bfloat16, torch.float16):
        if documents is None:
            return _attend_rows(q, k, v, scale)
        return PackedAttention.apply(q, k, v, documents, context.run_eagerly, scale)
    # The other fused kernels do not take grouped queries in every supported torch.
    if k.shape[2] != q.shape[2]:
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (k, v))
    if documents is None:
        return _attend_rows(q, k, v, scale)
    pieces = (t.flatten(0, 1)[None].split(documents.lengths, dim=1) for t in (q, k, v))
    attended = [_attend_rows(q, k, v, scale) for q, k, v in zip(*pieces, strict=True)]
    return torch.cat(attended, dim=1).reshape(q.shape)


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
    return y.transpose(1, 2)
