"""One layer's generation cache, laid out as mamba_ssm and Megatron-Core both keep it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.memory import Continuation
from mamba2_megatron.kernels.decode import mamba_step, normalise
from mamba2_megatron.kernels.decode.state import MambaState, MambaWeights
from mamba2_megatron.model.mamba2 import MixWeights, mix

NO_LIMIT = 0.0, math.inf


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

    def advance(
        self,
        projected: Tensor,
        weights: MixWeights,
        groups: int,
        dt_limit: tuple[float, float] = NO_LIMIT,
        norm_eps: float = 1e-5,
    ) -> Tensor:
        """`mix` the tokens that follow those seen so far, and keep what the next call needs."""
        if len(projected) != len(self.ssm_state):
            raise UserError(
                f"the inference cache holds {len(self.ssm_state)} sequences, but the input has "
                f"{len(projected)}. Start a new cache for a new batch size"
            )
        decoder_can = (
            weights.conv_bias is not None
            and tuple(dt_limit) == NO_LIMIT
            and self.ssm_state.element_size() >= 4
        )
        if projected.shape[1] == 1 and decoder_can:
            return _ForwardOnly.apply(
                projected, lambda token: self._one_token(token, weights, groups, norm_eps)
            )
        span = Continuation(history=self.conv_state.mT[:, 1:], state=self.ssm_state)
        run = partial(mix, groups=groups, dt_limit=dt_limit, norm_eps=norm_eps)
        return _ForwardOnly.apply(projected, lambda tokens: run(tokens, weights, span)[0])

    def _one_token(
        self, projected: Tensor, weights: MixWeights, groups: int, norm_eps: float
    ) -> Tensor:
        """The caller may read the state at any time, so the window is of this token alone."""
        taps, conv_bias, dt_bias, A_log, skip, norm = weights
        assert conv_bias is not None
        inputs, token = self.conv_state.mT, projected[:, 0].contiguous()
        (b, _, D), H = inputs.shape, len(A_log)
        shifted = inputs.roll(-1, dims=1).contiguous()  # the kernel writes its last row
        window, steps = token.new_empty(b, 1, D), self.ssm_state.new_empty(b, H, 1)
        carried = MambaState(self.ssm_state, shifted, window, steps)
        own = MambaWeights(taps[:, 0], conv_bias, dt_bias, A_log, skip)
        gated = mamba_step(token, own, carried, step=None)
        inputs.copy_(shifted)
        return normalise(gated, None, norm, token.dtype, groups=groups, eps=norm_eps)[0][:, None]


class _ForwardOnly(torch.autograd.Function):
    """Keeps the cache out of the graph. Under `no_grad`, gradients would go missing silently."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        return run(projected)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UserError("a call with an inference cache has no gradients: train without one")
