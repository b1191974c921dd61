"""What each layer keeps of the tokens so far, and the span through which the layer uses it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.decode.state import WINDOW, MambaState
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.parallel.context import Span


def new_mamba_state(config: ModelConfig, rows: int, like: Tensor) -> MambaState:
    channels, H = config.d_inner + 2 * config.n_groups * config.d_state, config.mamba_heads
    wide = torch.promote_types(like.dtype, torch.float32)
    return MambaState(
        state=like.new_zeros(rows, H, config.head_dim, config.d_state, dtype=wide),
        inputs=like.new_zeros(rows, config.d_conv, channels),
        window=like.new_zeros(rows, WINDOW, channels),
        dt=like.new_zeros(rows, H, WINDOW, dtype=wide),
    )


class KeyValueCache:
    def __init__(self, config: ModelConfig, rows: int, capacity: int, like: Tensor) -> None:
        self.keys = like.new_zeros(rows, config.kv_heads, capacity, config.attn_head_dim)
        self.values = torch.zeros_like(self.keys)
        channels = (config.query_heads + 2 * config.kv_heads) * config.attn_head_dim
        self.history = like.new_zeros(rows, max(config.attn_conv - 1, 0), channels)

    def attend(self, positions: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep k and v (b, T, heads, P) at `positions`, and attend under `mask` (b, T, keys)."""
        self.keys.index_copy_(2, positions, k.transpose(1, 2))
        self.values.index_copy_(2, positions, v.transpose(1, 2))
        (b, T, heads, P), sharing = q.shape, q.shape[2] // k.shape[2]
        # The queries of one key head are laid end to end, so that the cache is never copied.
        q = q.transpose(1, 2).reshape(b, -1, sharing * T, P)
        k, v = (t[:, :, : mask.shape[2]] for t in (self.keys, self.values))
        with sdpa_kernel(
            [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        ):
            y = F.scaled_dot_product_attention(q, k, v, mask.repeat(1, sharing, 1)[:, None])
        return y.reshape(b, heads, T, P).transpose(1, 2)


@dataclass(frozen=True)
class Continuation(Span):
    """Tokens that follow those of earlier calls. A layer reads and updates what it carries."""

    history: Tensor | None = None  # (b, W - 1, D), the convolution's last inputs
    state: Tensor | None = None  # (b, H, P, N)
    is_text: Tensor | None = None  # (b, T, 1), false in the padding before a short prompt

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        assert self.history is not None
        x, reach = self._without_padding(x), self.history.shape[1]
        y = causal_conv(x, weight, bias, history=self.history, silu=silu)
        self.history.copy_(torch.cat([self.history, x[:, -reach:]], dim=1)[:, -reach:])
        return self._without_padding(y)  # zeros leave a zero state as it is

    @property
    def relay(self) -> StateRelay:
        return self._carry_state

    def _carry_state(self, decay: Tensor, local: Tensor, *, reverse: bool) -> Tensor:
        assert self.state is not None
        P, N = self.state.shape[2:]  # the kernels may have padded these
        entering = torch.zeros_like(local)
        entering[..., :P, :N] = self.state
        self.state.mul_(decay[..., None, None]).add_(local[..., :P, :N])
        return entering

    def _without_padding(self, x: Tensor) -> Tensor:
        return x if self.is_text is None else torch.where(self.is_text, x, 0)
