"""From logits to the next token, with no wait for the device."""

import math
from dataclasses import dataclass

from torch import Tensor

from mamba2_megatron.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """Applied in this order, as in transformers."""

    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int = 0  # keep this many of the likeliest; 0 for all
    top_p: float = 1.0  # then keep the fewest that hold this share of the probability
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}. It must be 0 or more.")
        if self.top_k < 0:
            raise UserError(f"top-k is {self.top_k}. Give 1 or more, or 0 to keep every token.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}. It must be above 0, and at most 1.")
        if not 0 <= self.seed < 2**64:
            raise UserError(f"The seed is {self.seed}. It must be from 0 to 2^64 - 1.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """`logits` (b, V) and `draws` (b, 1), uniform in [0, 1) -> tokens (b,)."""
        if self.is_greedy:
            return logits.argmax(-1)
        order = None
        if 0 < self.top_k < logits.shape[1]:
            logits, order = logits.topk(self.top_k)
        elif self.top_p < 1:
            logits, order = logits.sort(descending=True, stable=True)
        # In fp64, so that the GPU's varying order of addition is too small to change a choice.
        shifted = logits.double() - logits.amax(-1, keepdim=True)
        cumulative = (shifted / self.temperature).exp().cumsum(-1)
        total = cumulative[:, -1:]
        if self.top_p < 1:
            last = (cumulative < self.top_p * total).sum(-1, keepdim=True)
            total = cumulative.gather(1, last)
        chosen = (cumulative <= draws * total).sum(-1, keepdim=True)
        return (chosen if order is None else order.gather(1, chosen))[:, 0]


GREEDY = Sampling()
