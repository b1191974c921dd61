"""Our model as a back end of lm-evaluation-harness."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate, utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.sampling import Sampling
from mamba2_megatron.generation.text import stream_text
from mamba2_megatron.model.language_model import LanguageModel


def find_tasks(names: Sequence[str], folder: Path | None) -> TaskManager:
    """Indexing the harness's own tasks is slow, so it is done only if `folder` lacks one."""
    if folder and not folder.is_dir():
        raise UserError(f"--include-path {folder} is not a folder.")
    for include_defaults in (False, True):
        manager = TaskManager(include_path=folder, include_defaults=include_defaults)
        if not (unknown := [name for name in names if name not in manager.all_tasks]):
            return manager
    raise UserError(
        f"The harness has no task {unknown[0]}. `lm-eval ls tasks` lists its own, and "
        "--include-path names a folder of yours."
    )


def run_tasks(
    backend: "Harness",
    manager: TaskManager,
    names: Sequence[str],
    shots: int | None,
    limit: int | None,
) -> dict[str, Any]:
    try:
        return simple_evaluate(
            backend,
            tasks=list(names),
            task_manager=manager,
            num_fewshot=shots,
            limit=limit,
            log_samples=False,
        )
    except OSError as error:
        raise UserError(f"The harness could not get a task's data: {error}") from error


class Harness(TemplateLM):
    """Cuts and pads text as the harness's Hugging Face back end does, for the same scores."""

    def __init__(
        self, model: LanguageModel, tokenizer: TokenizerRecord, max_length: int, batch_size: int
    ) -> None:
        super().__init__()
        self.model, self.record = model, tokenizer
        self.max_length, self.batch_size = max_length, batch_size

    @property
    def eot_token_id(self) -> int:
        return self.record.end_token

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return self.record.encode(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        rows = [(context + answer)[-self.max_length - 1 :] for _, context, answer in requests]
        lengths = [len(answer) for _, _, answer in requests]
        if max(lengths, default=0) > self.max_length:
            raise UserError(
                f"An answer has {max(lengths)} tokens. Raise --seq-len to that or more."
            )
        # Longest first: batches need little padding, and a lack of memory shows at once.
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        scores: dict[int, tuple[float, bool]] = {}
        for batch in self._batches(order):
            found = self._score([rows[i] for i in batch], [lengths[i] for i in batch])
            scores.update(zip(batch, found, strict=True))
        return [scores[i] for i in range(len(rows))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(
                tokens, self.eot_token_id, self.max_length, 1
            ):
                owners.append(index)
                context, answer = utils.make_disjoint_window(window)
                windows.append((None, context, answer))
        totals = [0.0] * len(requests)
        for index, (score, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(index)
        texts: dict[int, str] = {}
        for settings, indices in alike.items():
            for batch in self._batches(indices):
                prompts = [requests[i].args[0] for i in batch]
                found = self._complete(prompts, json.loads(settings), seed=batch[0])
                texts.update(zip(batch, found, strict=True))
        return [texts[i] for i in range(len(requests))]

    def _batches(self, indices: list[int]) -> Iterator[list[int]]:
        for start in tqdm(range(0, len(indices), self.batch_size), disable=None, leave=False):
            yield indices[start : start + self.batch_size]

    @torch.no_grad()
    def _score(self, rows: list[list[int]], lengths: list[int]) -> list[tuple[float, bool]]:
        """Of each row's last `length` tokens: the log-probability, and if all are the likeliest."""
        width = max(map(len, rows)) // 32 * 32 + 33  # few shapes, as attention plans for each
        padded = [row + [0] * (width - len(row)) for row in rows]  # no earlier token sees these
        tokens = torch.tensor(padded, device=self.model.head_weight.device)
        all_logits, scores = self.model(tokens[:, :-1]), []
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            answer = slice(len(row) - 1 - length, len(row) - 1)
            logits, targets = all_logits[index, answer].float(), tokens[index, 1:][answer]
            total = logits.log_softmax(-1).gather(1, targets[:, None]).sum()
            scores.append(torch.stack([total, (logits.argmax(-1) == targets).all()]))
        return [(total, bool(greedy)) for total, greedy in torch.stack(scores).tolist()]

    def _complete(self, prompts: list[str], settings: dict[str, Any], seed: int) -> list[str]:
        settings = dict(normalize_gen_kwargs(settings))
        stops, new_tokens = [s for s in settings.pop("until") if s], settings.pop("max_gen_toks")
        temperature = settings.pop("temperature", 1.0) * settings.pop("do_sample")
        sampling = Sampling(temperature, settings.pop("top_k", 0), settings.pop("top_p", 1), seed)
        if settings:
            raise UserError(f"The task generates with {min(settings)}, which this package lacks.")
        if (room := self.max_length - new_tokens) < 1:
            raise UserError(f"The task generates {new_tokens} tokens. Raise --seq-len above that.")
        texts, running = [""] * len(prompts), set(range(len(prompts)))
        for row, piece in stream_text(self.model, self.record, prompts, new_tokens, sampling, room):
            texts[row] += piece or ""
            if piece is None or any(stop in texts[row] for stop in stops):
                running.discard(row)
            if not running:
                break
        return [postprocess_generated_text(text, stops, None) for text in texts]
