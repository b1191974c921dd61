"""The generation loop. On a GPU each token is one replay of a CUDA graph, sampling included."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.decoder import Decoder
from mamba2_megatron.generation.limits import check_kv_cache
from mamba2_megatron.generation.sampling import GREEDY, Penalties, Sampling
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.transfer import start_reading

DRAWS = 256  # steps' worth of random numbers sent to the device at once
AHEAD = 3  # steps queued before the host waits for the first, so that the GPU never idles


def stream_tokens(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    *,
    end_token: int | Collection[int] | None = None,
    vocab_size: int | None = None,
    missing_ids: Collection[int] = (),
) -> Iterator[dict[int, int]]:
    """Yield each step's new tokens by row. A row leaves when it chooses an `end_token`.

    Args:
        vocab_size: the tokenizer's. Ids beyond it only pad the model, and are never chosen.
        missing_ids: gaps in the tokenizer's numbering, which are never chosen either.
    """
    _check_prompts(prompts, model.config.vocab_size)
    like = model.head_weight
    ends = [end_token] if isinstance(end_token, int) else end_token or ()
    capacity = max(map(len, prompts)) + max_new_tokens
    check_kv_cache(model.config, len(prompts), capacity, like.device, like.dtype)
    shape = len(prompts), model.config.vocab_size
    penalties = Penalties(sampling, ends, missing_ids, shape, like.device)
    running = list(range(len(prompts)))
    for tokens in _all_rows(model, prompts, max_new_tokens, sampling, penalties, vocab_size):
        running = [row for row in running if tokens[row] not in ends]
        if not running:
            return
        yield {row: tokens[row] for row in running}


def generate(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    **limits: Any,
) -> list[list[int]]:
    """All of `stream_tokens` at once: the new tokens of each prompt."""
    steps = list(stream_tokens(model, prompts, max_new_tokens, sampling, **limits))
    return [[step[row] for step in steps if row in step] for row in range(len(prompts))]


def _check_prompts(prompts: Sequence[Sequence[int]], vocab_size: int) -> None:
    if not prompts or not all(prompts):
        raise UserError("Give at least one prompt, and at least one token in each.")
    for prompt in prompts:
        if not 0 <= min(prompt) <= max(prompt) < vocab_size:
            raise UserError(f"A prompt has a token outside the model's vocabulary of {vocab_size}.")


def _all_rows(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    steps: int,
    sampling: Sampling,
    penalties: Penalties,
    vocab_size: int | None,
) -> Iterator[list[int]]:
    rows, device = len(prompts), model.head_weight.device
    decoder = Decoder(model, rows, max(map(len, prompts)) + steps)
    tokens = torch.zeros(rows, dtype=torch.int64, device=device)
    draws = torch.zeros(rows, DRAWS, device=device)
    random = torch.Generator().manual_seed(sampling.seed)  # on the CPU: the same for every device

    def step() -> None:
        draw = draws if sampling.is_greedy else draws.index_select(1, decoder.steps[None] % DRAWS)
        logits = penalties.apply(decoder.step(tokens), tokens, decoder.steps)
        tokens.copy_(sampling.choose(logits[:, :vocab_size], draw))

    advance = _recorded(step, device) if device.type == "cuda" else step
    # Each prompt's last token is the first step, so every new token is chosen in the same way.
    decoder.prefill([prompt[:-1] for prompt in prompts])
    penalties.restart(prompts)
    tokens.copy_(torch.tensor([prompt[-1] for prompt in prompts]))

    arriving: deque[Callable[[], list[int]]] = deque()
    for index in range(steps):
        if not sampling.is_greedy and index % DRAWS == 0:
            draws.copy_(torch.rand(rows, DRAWS, generator=random))
        advance()
        arriving.append(start_reading(tokens))
        if len(arriving) >= AHEAD or device.type != "cuda":
            yield arriving.popleft()()
    for receive in arriving:
        yield receive()


def _recorded(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`step` as a CUDA graph. It also runs once, to compile its kernels."""
    with torch.cuda.device(device):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            step()
        torch.cuda.current_stream().wait_stream(side)
    return graph.replay
