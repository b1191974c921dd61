"""One layer's generation cache, laid out as mamba_ssm and Megatron-Core both keep it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError
from mamba2_megatron.kernels.decode.state import MambaState
from mamba2_megatron.model.mix import MixWeights, mix, mix_token
from mamba2_megatron.model.past import CachedPast


class LayerCache(NamedTuple):
    conv_state: Tensor  # (b, D, W), the convolution's last inputs. The oldest is never read.
    ssm_state: Tensor  # (b, H, P, N)

    @classmethod
    def zeros(cls, rows: int, weights: MixWeights) -> "LayerCache":
        """The state is in fp32 or wider: in 16 bits, a decay such as 0.999 rounds to none."""
        taps = weights.taps
        D, _, W = taps.shape
        wide = torch.promote_types(taps.dtype, torch.float32)
        state = taps.new_zeros(rows, *weights.widths.state_shape, dtype=wide)
        return cls(taps.new_zeros(rows, W, D).mT, state)

    def clear(self) -> None:
        self.conv_state.zero_()
        self.ssm_state.zero_()

    def advance(self, projected: Tensor, weights: MixWeights) -> Tensor:
        """`mix` the tokens that follow those seen so far, and keep what the next call needs."""
        self._check_holds(len(projected))
        if projected.shape[1] == 1 and weights.suit_mix_token and self.ssm_state.itemsize >= 4:
            return _ForwardOnly.apply(projected, lambda token: self._one_token(token, weights))
        return _ForwardOnly.apply(projected, lambda tokens: self._mix(tokens, weights))

    def advance_packed(
        self, projected: Tensor, weights: MixWeights, offsets: list[int], is_empty: bool
    ) -> Tensor:
        """The same for one row (1, T, width) in which sequence i is `offsets[i]:offsets[i + 1]`.

        Tokens outside them are padding, and give zeros. `is_empty` says that the cache is.
        """
        self._check_holds(len(offsets) - 1)
        return _ForwardOnly.apply(
            projected, lambda tokens: self._mix_packed(tokens[0], weights, offsets, is_empty)[None]
        )

    def _check_holds(self, sequences: int) -> None:
        if sequences != len(self.ssm_state):
            raise UserError(
                f"the inference cache holds {len(self.ssm_state)} sequences, but the input has "
                f"{sequences}. Start a new cache for a new batch size"
            )

    def _mix(self, projected: Tensor, weights: MixWeights, is_text: Tensor | None = None) -> Tensor:
        past = CachedPast(self.conv_state.mT[:, 1:], self.ssm_state, is_text)
        return mix(projected, weights, past)[0]

    def _mix_packed(
        self, projected: Tensor, weights: MixWeights, offsets: list[int], is_empty: bool
    ) -> Tensor:
        """Sequences of about one length become the rows of one batch, padded in front.

        That at most doubles the work. Padding would decay a state, so it needs an empty cache.
        """
        batches: dict[int, list[tuple[int, int, int]]] = {}
        for row, (start, stop) in enumerate(pairwise(offsets)):
            if length := stop - start:
                key = (length - 1).bit_length() if is_empty else length
                batches.setdefault(key, []).append((row, start, stop))

        out = projected.new_zeros(len(projected), weights.widths.inner)
        for batch in batches.values():
            longest = max(stop - start for _, start, stop in batch)
            rows, starts, stops = torch.tensor(batch, device=projected.device).T
            places = stops[:, None] + torch.arange(-longest, 0, device=projected.device)
            is_text = places >= starts[:, None]  # (rows, longest)
            theirs = LayerCache(self.conv_state[rows], self.ssm_state[rows])
            y = theirs._mix(projected[places.clamp(min=0)], weights, is_text[..., None])
            out[places[is_text]] = y[is_text]
            self.conv_state[rows], self.ssm_state[rows] = theirs
        return out

    def _one_token(self, projected: Tensor, weights: MixWeights) -> Tensor:
        """The caller may read the state at any time, so the window is of this token alone."""
        token = projected[:, 0].contiguous()
        inputs = self.conv_state.mT
        b, _, D = inputs.shape
        carried = MambaState(
            self.ssm_state,
            inputs.roll(-1, dims=1).contiguous(),  # the kernel writes its last row
            window=token.new_empty(b, 1, D),
            dt=self.ssm_state.new_empty(b, weights.widths.heads, 1),
        )
        y = mix_token(token, weights, carried, step=None)
        inputs.copy_(carried.inputs)
        return y[:, None]


class _ForwardOnly(torch.autograd.Function):
    """Keeps the cache out of the graph. Under `no_grad`, gradients would go missing silently."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        return run(projected)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UserError("a call with an inference cache has no gradients: train without one")
