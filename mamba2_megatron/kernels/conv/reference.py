"""The causal depthwise convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
) -> Tensor:
    T, W = x.shape[1], weight.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    before = x.new_zeros(len(x), W - 1, x.shape[2]) if history is None else history
    padded = torch.cat([before.to(wide), x.to(wide)], dim=1)  # (b, W - 1 + T, D)
    y = padded[:, W - 1 :] * weight[:, -1]
    same_document = None
    for tap in reversed(range(W - 1)):
        term = padded[:, tap : tap + T] * weight[:, tap]
        if seq_idx is not None:
            same = F.pad(seq_idx, (W - 1, 0))[:, tap : tap + T] == seq_idx
            same_document = same if same_document is None else same_document & same
            term = torch.where(same_document[..., None], term, 0)
        y = y + term
    if bias is not None:
        y = y + bias
    return (F.silu(y) if silu else y).to(x.dtype)
