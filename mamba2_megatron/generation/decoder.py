"""A model, with the state of a batch of sequences that it is part of the way through."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from mamba2_megatron.config.model import ATTENTION, MAMBA
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.memory import Continuation, KeyValueCache, new_mamba_state
from mamba2_megatron.kernels.decode import mamba_step, normed_projection
from mamba2_megatron.kernels.decode.state import MambaState, MambaWeights
from mamba2_megatron.model.block import Block
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.mamba2 import Mamba2
from mamba2_megatron.parallel.context import Span

PREFILL_TOKENS = 2048  # of all the rows, in one pass. This bounds the activations.


class Decoder:
    """`prefill`, then `step` for each token. Short prompts are padded in front, to end together.

    Args:
        capacity: the most tokens that a row will hold, padding included. Only attention needs it.
    """

    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        config, like = model.config, model.head_weight
        if config.is_ablated:
            raise UserError(
                "A model with model.ablation settings has no recurrent step to generate with. "
                "`m2m export` it, and generate in transformers."
            )
        self.model, self.blocks = model, cast(Sequence[Block], model.layers)
        self.capacity = capacity + -capacity % 16  # fused attention wants aligned rows in its mask
        kinds = list(enumerate(config.pattern))
        self.states = {i: new_mamba_state(config, rows, like) for i, k in kinds if k == MAMBA}
        self.caches = {
            i: KeyValueCache(config, rows, self.capacity, like) for i, k in kinds if k == ATTENTION
        }
        # On the device, so that a replayed CUDA graph sees them change.
        self.padding = like.new_zeros(rows, dtype=torch.int64)
        self.prefilled = like.new_zeros((), dtype=torch.int64)
        self.steps = like.new_zeros((), dtype=torch.int64)

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Sequence[int]], piece: int | None = None) -> None:
        """Start again, and read the prompts `piece` tokens at a time. They may be empty."""
        length, device = max(map(len, prompts)), self.steps.device
        padding = [length - len(prompt) for prompt in prompts]
        rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
        tokens = torch.tensor(rows, dtype=torch.int64, device=device)
        self._restart(padding, length)

        piece = piece or max(PREFILL_TOKENS // len(prompts), 64)
        for start in range(0, length, piece):
            stop = min(start + piece, length)
            positions = torch.arange(start, stop, device=device)
            is_text = None
            if start < max(padding):
                is_text = (positions >= self.padding[:, None])[..., None]
            mask = self._mask(positions, stop + -stop % 16) if self.caches else None
            residual, update = self.model.embed(tokens[:, start:stop]), None
            for index, block in enumerate(self.blocks):
                span = self._span(index, positions, mask, is_text)
                residual, update = block(residual, update, span)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row, (b,), and return the logits for the next, (b, V)."""
        positions = mask = None
        if self.caches:
            positions = (self.prefilled + self.steps)[None]
            # A graph's shapes are fixed, so on a GPU the mask covers the whole cache.
            mask = self._mask(positions, self.capacity if tokens.is_cuda else int(positions) + 1)
        residual, update = self.model.embed(tokens), None
        for index, block in enumerate(self.blocks):
            if index in self.states:
                residual, update = self._fused_mamba(block, self.states[index], residual, update)
            else:
                update = None if update is None else update[:, None]
                outputs = block(residual[:, None], update, self._span(index, positions, mask))
                residual, update = (t[:, 0] for t in outputs)
        norm, head = self.model.norm_f, self.model.head_weight
        logits, _ = normed_projection(residual, update, norm.weight, head, eps=norm.eps)
        self.steps += 1
        return logits

    def _fused_mamba(
        self, block: Block, carried: MambaState, residual: Tensor, update: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`block.forward` for one token, with each norm moved into the projection after it."""
        mixer = cast(Mamba2, block.mixer)
        conv = mixer.conv1d
        assert conv.bias is not None
        weights = MambaWeights(conv.weight[:, 0], conv.bias, mixer.dt_bias, mixer.A_log, mixer.D)
        project = partial(normed_projection, eps=block.norm.eps)
        projected, residual = project(residual, update, block.norm.weight, mixer.in_proj.weight)
        gated = mamba_step(projected, weights, carried, self.steps)
        groups = self.model.config.n_groups
        update, _ = project(gated, None, mixer.norm.weight, mixer.out_proj.weight, groups=groups)
        return residual, update

    def _span(
        self,
        index: int,
        positions: Tensor | None,
        mask: Tensor | None,
        is_text: Tensor | None = None,
    ) -> Span:
        if carried := self.states.get(index):
            return Continuation(
                history=carried.inputs[:, :-1], state=carried.state, is_text=is_text
            )
        if cache := self.caches.get(index):
            assert positions is not None and mask is not None
            attend = partial(cache.attend, positions, mask)
            return Continuation(
                start=positions[0], cache=attend, history=cache.history, is_text=is_text
            )
        return Span()

    def _mask(self, positions: Tensor, keys: int) -> Tensor:
        """(b, T, keys). Padding sees only itself, so that no row of the softmax is empty."""
        key, query = torch.arange(keys, device=positions.device), positions[:, None]
        first = torch.minimum(self.padding[:, None, None], query)
        return (first <= key) & (key <= query)

    def _restart(self, padding: list[int], length: int) -> None:
        self.padding.copy_(torch.tensor(padding))
        self.prefilled.fill_(length)
        self.steps.zero_()
        for carried in self.states.values():
            carried.state.zero_()
            carried.inputs.zero_()
        for cache in self.caches.values():
            cache.history.zero_()
