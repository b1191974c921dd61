"""Causal attention with grouped queries, rotary positions and an optional convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.columns import split_columns
from mamba2_megatron.kernels.rotary import rotary
from mamba2_megatron.model import init
from mamba2_megatron.model.packed_attention import PackedAttention
from mamba2_megatron.model.projection import Projection
from mamba2_megatron.parallel.context import Span
from mamba2_megatron.parallel.tensor import TensorParallel

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, tp: TensorParallel) -> None:
        super().__init__()
        self.tp, self.head_dim = tp, config.attn_head_dim
        self.rotary_dim, self.rotary_base = config.rotary_dim, config.rotary_base
        queries, keys = config.query_heads * self.head_dim, config.kv_heads * self.head_dim
        rows = {"q": queries, "k": keys, "v": keys}
        shared = ("k", "v") if config.kv_heads == 1 and tp.size > 1 else ()
        self.param_specs = [
            *init.input_projection(rows, config.d_model, shared),
            *(init.convolution(rows, config.attn_conv, shared) if config.attn_conv else []),
            init.output_projection(config.d_model, queries, len(config.pattern)),
        ]

        self.widths = init.local_rows(self.param_specs, "in_proj.weight", tp)
        qkv = sum(self.widths)
        self.in_proj = Projection(config.d_model, qkv)
        self.conv1d = None
        if config.attn_conv:
            self.conv1d = nn.Conv1d(qkv, qkv, config.attn_conv, groups=qkv)
        self.out_proj = Projection(self.widths[0], config.d_model)

    def forward(self, u: Tensor, *, span: Span) -> Tensor:
        qkv = self.in_proj(self.tp.enter(u))
        if self.conv1d is not None:
            qkv = span.convolve(qkv, self.conv1d.weight.squeeze(1), self.conv1d.bias, silu=False)
        q, k, v = split_columns(qkv, [(w // self.head_dim, self.head_dim) for w in self.widths])
        heads = q.shape[2]
        q, k, v = span.to_whole_sequences(q, k, v)
        if self.rotary_dim:
            # Scores depend only on distances, so positions need not restart at each document.
            q, k = rotate(q, k, span.start, self.rotary_dim, self.rotary_base)
        y = attend(q, k, v, span) if span.cache is None else span.cache(q, k, v)
        return self.tp.leave(self.out_proj(span.to_span(y, heads).flatten(2)))


def rotate(
    q: Tensor, k: Tensor, start: int | Tensor, rotary_dim: int, base: float
) -> tuple[Tensor, Tensor]:
    """Turn the first `rotary_dim` dimensions of each head, pairing their two halves."""
    wide, half = torch.promote_types(q.dtype, torch.float32), rotary_dim // 2
    frequencies = base ** -(torch.arange(half, device=q.device, dtype=wide) / half)
    positions = torch.arange(q.shape[1], device=q.device, dtype=wide) + start
    angles = positions[:, None] * frequencies  # (T, half)
    cos, sin = angles.cos(), angles.sin()
    return rotary(q, cos, sin), rotary(k, cos, sin)


def attend(q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
    """Causal attention on (b, T, heads, P), within each document. No mask is ever built."""
    if q.is_cuda and q.dtype in (torch.bfloat16, torch.float16):
        packed = span.documents is not None
        return PackedAttention.apply(q, k, v, span) if packed else _attend_rows(q, k, v)
    # The other fused kernels do not take grouped queries in every supported torch.
    if k.shape[2] != q.shape[2]:
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (k, v))
    if span.documents is None:
        return _attend_rows(q, k, v)
    pieces = (t.flatten(0, 1)[None].split(span.documents.lengths, dim=1) for t in (q, k, v))
    y = torch.cat([_attend_rows(*document) for document in zip(*pieces, strict=True)], dim=1)
    return y.reshape(q.shape)


def _attend_rows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return y.transpose(1, 2)
