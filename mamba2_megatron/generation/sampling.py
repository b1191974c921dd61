"""From logits to the next token, with no wait for the device."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from mamba2_megatron.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """As in transformers: the last three settings first, then temperature, top-k, top-p, min-p."""

    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int = 0  # keep this many of the likeliest; 0 for all
    top_p: float = 1.0  # then keep the fewest that hold this share of the probability
    seed: int = 0
    min_p: float = 0.0  # drop tokens that are less likely than this share of the likeliest
    repetition_penalty: float = 1.0  # above 1, tokens that the row holds become less likely
    min_new_tokens: int = 0  # a row cannot end before it has this many
    suppress_tokens: tuple[int, ...] = ()  # never chosen

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_count = name in ("top_k", "seed", "min_new_tokens")
            if name != "suppress_tokens" and not isinstance(value, Integral if is_count else Real):
                kind = "a whole number" if is_count else "a number"
                raise UserError(f"{name} is {value!r}. It must be {kind}.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}. It must be 0 or more.")
        if self.top_k < 0:
            raise UserError(f"top-k is {self.top_k}. Give 1 or more, or 0 to keep every token.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}. It must be above 0, and at most 1.")
        if not 0 <= self.seed < 2**64:
            raise UserError(f"The seed is {self.seed}. It must be from 0 to 2^64 - 1.")
        if not 0 <= self.min_p <= 1:
            raise UserError(f"min-p is {self.min_p}. It must be from 0 to 1.")
        if not 1e-6 <= self.repetition_penalty <= 1e6:
            raise UserError(
                f"The repetition-penalty is {self.repetition_penalty}. It must be from 1e-6 to "
                "1e6, where 1 is none."
            )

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
        odds = (shifted / self.temperature).exp()  # against the likeliest
        cumulative = odds.cumsum(-1)
        total = cumulative[:, -1:]
        if self.top_p < 1:
            last = (cumulative < self.top_p * total).sum(-1, keepdim=True)
            total = cumulative.gather(1, last)
        if self.min_p:
            cumulative = (odds * (odds >= self.min_p)).cumsum(-1)
            total = cumulative.gather(1, last) if self.top_p < 1 else cumulative[:, -1:]
        chosen = (cumulative <= draws * total).sum(-1, keepdim=True)
        return (chosen if order is None else order.gather(1, chosen))[:, 0]


GREEDY = Sampling()


class Penalties:
    """What changes the logits before a choice. Its state is on the device, for a CUDA graph.

    Args:
        missing_ids: gaps in the tokenizer's numbering.
        shape: of the logits, (b, V).
    """

    def __init__(
        self,
        sampling: Sampling,
        end_tokens: Collection[int],
        missing_ids: Collection[int],
        shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        def mask(ids: Collection[int]) -> Tensor | None:
            """(V,), or None if it would hold nothing."""
            inside = [id_ for id_ in ids if 0 <= id_ < shape[1]]
            if not inside:
                return None
            return torch.isin(torch.arange(shape[1]), torch.tensor(inside)).to(device)

        self._sampling = sampling
        self._banned = mask([*sampling.suppress_tokens, *missing_ids])
        self._ends = mask(end_tokens if sampling.min_new_tokens > 0 else ())
        self._seen: Tensor | None = None  # (b, V)
        if sampling.repetition_penalty != 1:
            self._seen = torch.zeros(shape, dtype=torch.bool, device=device)

    def restart(self, prompts: Sequence[Sequence[int]]) -> None:
        if self._seen is not None:
            self._seen.zero_()
            for row, prompt in enumerate(prompts):
                self._seen[row, list(prompt)] = True

    def apply(self, logits: Tensor, latest: Tensor, steps: Tensor) -> Tensor:
        """`logits` (b, V) follow the tokens `latest` (b,), and choose new token number `steps`."""
        if self._seen is not None:
            self._seen.scatter_(1, latest[:, None], True)
            logits, penalty = logits.float(), self._sampling.repetition_penalty
            lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self._seen, lowered, logits)
        if self._ends is not None:
            too_early = steps <= self._sampling.min_new_tokens
            logits = logits.masked_fill(self._ends & too_early, -math.inf)
        if self._banned is not None:
            logits = logits.masked_fill(self._banned, -math.inf)
        return logits
