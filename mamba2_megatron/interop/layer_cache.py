"""One layer's generation cache, laid out as mamba_ssm and Megatron-Core both keep it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.memory import Continuation
from mamba2_megatron.parallel.context import Span


class LayerCache(NamedTuple):
    conv_state: Tensor  # (b, D, W), the convolution's last inputs. The oldest is never read.
    ssm_state: Tensor  # (b, H, P, N)

    @classmethod
    def zeros(cls, rows: int, taps: Tensor, state_shape: tuple[int, ...]) -> "LayerCache":
        """The state is in fp32 or wider: in 16 bits, a decay such as 0.999 rounds to none."""
        (D, _, W), wide = taps.shape, torch.promote_types(taps.dtype, torch.float32)
        return cls(taps.new_zeros(rows, W, D).mT, taps.new_zeros(rows, *state_shape, dtype=wide))

    def clear(self) -> None:
        self.conv_state.zero_()
        self.ssm_state.zero_()

    def advance(self, projected: Tensor, mix: Callable[[Tensor, Span], Tensor]) -> Tensor:
        """`mix` the tokens that follow those seen so far, and keep what the next call needs."""
        if len(projected) != len(self.ssm_state):
            raise UserError(
                f"the inference cache holds {len(self.ssm_state)} sequences, but the input has "
                f"{len(projected)}. Start a new cache for a new batch size"
            )
        span = Continuation(history=self.conv_state.mT[:, 1:], state=self.ssm_state)
        return _ForwardOnly.apply(projected, span, mix)


class _ForwardOnly(torch.autograd.Function):
    """Keeps the cache out of the graph. Under `no_grad`, gradients would go missing silently."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, span: Span, mix: Callable[[Tensor, Span], Tensor]
    ) -> Tensor:
        return mix(projected, span)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UserError("a call with an inference cache has no gradients: train without one")
