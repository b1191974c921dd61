"""How a convolution and a recurrence learn of the tokens before the first that they are given."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.ssd import ssd


class Past(Protocol):
    """In training this is the `SequenceContext`, and in generation a `CachedPast`."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """`causal_conv`, continued from the tokens before."""

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        """`ssd`, continued from the tokens before."""


@dataclass(frozen=True)
class CachedPast:
    """What earlier calls left in a cache. Using it updates the cache."""

    history: Tensor  # (b, W - 1, D), the convolution's last inputs
    state: Tensor | None = None  # (b, H, P, N)
    is_text: Tensor | None = None  # (b, T, 1), false in the padding before a short prompt

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        x = self._without_padding(x)
        reach = self.history.shape[1]
        y = causal_conv(x, weight, bias, history=self.history, silu=silu)
        self.history.copy_(torch.cat([self.history, x[:, -reach:]], dim=1)[:, -reach:])
        return self._without_padding(y)  # zeros leave a zero state as it is

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        assert self.state is not None
        y, last = ssd(*inputs, initial_states=self.state, return_final_states=True, **options)
        self.state.copy_(last)
        return y

    def _without_padding(self, x: Tensor) -> Tensor:
        return x if self.is_text is None else torch.where(self.is_text, x, 0)
