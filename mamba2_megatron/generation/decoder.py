"""A model, with the state of a batch of sequences that it is part of the way through."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mamba2_megatron.kernels.decode import normed_projection
from mamba2_megatron.model.block import Hidden
from mamba2_megatron.model.decoding import Decoding
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.sequence import SequenceContext

# Of all the rows, in one pass. This bounds the activations. With fewer, a GPU waits for Python.
CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 2048, 16384


class Decoder:
    """`prefill`, then `step` for each token. Short prompts are padded in front, to end together.

    Args:
        capacity: the most tokens that a row will hold, padding included.
    """

    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        self.model = model
        self.capacity = _aligned(capacity)
        kinds, like = model.config.kinds, model.head_weight
        self.caches = [
            kinds[letter].new_cache(rows, self.capacity, like) for letter in model.config.pattern
        ]
        # On the device, so that a replayed CUDA graph sees them change.
        self.padding = like.new_zeros(rows, dtype=torch.int64)
        self._counters = like.new_zeros(2, dtype=torch.int64)  # advanced by one kernel
        self.steps = self._counters[0]
        self._position = self._counters[1:]

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Sequence[int]], piece: int | None = None) -> None:
        """Start again, and read the prompts `piece` tokens at a time. They may be empty."""
        device = self.steps.device
        length = max(map(len, prompts))
        padding = [length - len(prompt) for prompt in prompts]
        rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
        tokens = torch.tensor(rows, dtype=torch.int64, device=device)
        self.padding.copy_(torch.tensor(padding))
        self._counters.copy_(torch.tensor([0, length]))
        for cache in self.caches:
            if cache is not None:
                cache.clear()

        most_tokens = GPU_PREFILL_TOKENS if tokens.is_cuda else CPU_PREFILL_TOKENS
        piece = piece or max(most_tokens // len(prompts), 64)
        for start in range(0, length, piece):
            stop = min(start + piece, length)
            positions = torch.arange(start, stop, device=device)
            is_text = None
            if start < max(padding):
                is_text = (positions >= self.padding[:, None])[..., None]
            decoding = Decoding(self.caches, positions, _aligned(stop), self.padding, is_text)
            self._read(tokens[:, start:stop], decoding)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row, (b,), and return the logits for the next, (b, V)."""
        # A graph's shapes are fixed, so on a GPU the mask covers the whole cache.
        keys = self.capacity if tokens.is_cuda else int(self._position) + 1
        decoding = Decoding(self.caches, self._position, keys, self.padding, step=self.steps)
        hidden = self._read(tokens[:, None], decoding)
        assert hidden.update is not None
        norm, head = self.model.norm_f, self.model.head_weight
        logits, _ = normed_projection(
            hidden.residual[:, 0], hidden.update[:, 0], norm.scale, head, eps=norm.eps
        )
        self._counters += 1
        return logits

    def _read(self, tokens: Tensor, decoding: Decoding) -> Hidden:
        return self.model.run_layers(self.model.embed(tokens), SequenceContext(decoding=decoding))


def _aligned(keys: int) -> int:
    return keys + -keys % 16  # fused attention wants aligned rows in its mask
