"""Our model as a back end of lm-evaluation-harness."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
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
from mamba2_megatron.generation.chat import ChatTemplate
from mamba2_megatron.generation.limits import check_logits
from mamba2_megatron.generation.settings import KNOWN, GenerationSettings
from mamba2_megatron.generation.text import stream_until
from mamba2_megatron.model.language_model import LanguageModel

logger = logging.getLogger(__name__)

ROW_TOKENS = 2048  # a batch of longer rows holds fewer of them, so that its logits still fit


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
        results = simple_evaluate(
            backend,
            tasks=list(names),
            task_manager=manager,
            num_fewshot=shots,
            limit=limit,
            log_samples=False,
            apply_chat_template=backend.template is not None,
            fewshot_as_multiturn=backend.template is not None,
        )
    except OSError as error:
        raise UserError(f"The harness could not get a task's data: {error}") from error
    except (ValueError, AssertionError) as error:
        if not shots or backend.has_begun:
            raise
        raise UserError(
            f"The harness could not build prompts with --num-fewshot {shots} ({error}). The limit "
            "is the number of examples that each task has."
        ) from error
    for name, used in results["n-shot"].items():
        if shots is not None and used != shots:
            logger.warning("%s fixes its own number of examples: %s, not %d.", name, used, shots)
    return results


class Harness(TemplateLM):
    """Cuts and pads text as the harness's Hugging Face back end does, for the same scores."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: TokenizerRecord,
        max_length: int,
        batch_size: int,
        template: ChatTemplate | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.record = tokenizer
        self.max_length = max_length
        self.batch_size = batch_size
        self.template = template
        self.has_begun = False  # to answer requests, so the harness has built all its prompts

    @property
    def eot_token_id(self) -> int:
        return self.record.end_token

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows."""
        bos = self.record.full_config["bos_token"]
        found = self.record.backend.token_to_id(bos) if bos else None
        return self.record.end_token if found is None else found

    @property
    def tokenizer_name(self) -> str:
        return self.record.name

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        assert self.template is not None
        return self.template.render(chat_history, new_turn=add_generation_prompt)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        self.has_begun = True
        record = self.record
        encode = record.encode if add_special_tokens is False else record.encode_with_start
        try:
            return encode(string, record.chat_markers)
        except ValueError as error:
            raise UserError(f"A task's text, {string!r:.60}, {error}.") from None

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(None, *self._context_and_answer(*request.args)) for request in requests]
        return self._loglikelihood_tokens(pairs)

    def _context_and_answer(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        """The answer's tokens begin where those of the whole text depart from the context's.

        So a token that spans both, as "station" does "sta" and "tion", is scored. The harness's
        own rule would skip it. In every other case the two agree.
        """
        if context:
            whole = self.tok_encode(context + answer)
            # Spaces at the end of the context belong to the answer's first word.
            alone = self.tok_encode(context.rstrip())
            shared = len(list(takewhile(bool, map(eq, whole, alone))))
        else:
            whole = self.tok_encode(answer, add_special_tokens=False)
            shared = int(whole[:1] == [self.prefix_token_id])
        if shared == len(whole):
            raise UserError(
                f"The answer {answer!r:.60} to {context[-60:]!r} has no tokens, so it has no "
                "score. Mend the task's data."
            )
        return whole[:shared] or [self.prefix_token_id], whole[shared:]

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
        for batch in self._batches(order, [len(row) - 1 for row in rows]):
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
                tokens, self.prefix_token_id, self.max_length, 1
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

    def _batches(self, indices: list[int], widths: Sequence[int] = ()) -> Iterator[list[int]]:
        """If `widths` are given, `indices` must run from the widest row to the narrowest."""
        start = 0
        with tqdm(total=len(indices), disable=None, leave=False) as progress:
            while start < len(indices):
                width = max(widths[indices[start]] if widths else 0, ROW_TOKENS)
                batch = indices[start : start + max(1, self.batch_size * ROW_TOKENS // width)]
                yield batch
                start += len(batch)
                progress.update(len(batch))

    @torch.no_grad()
    def _score(self, rows: list[list[int]], lengths: list[int]) -> list[tuple[float, bool]]:
        """Of each row's last `length` tokens: the log-probability, and if all are the likeliest."""
        width = max(map(len, rows)) // 32 * 32 + 33  # few shapes, as attention plans for each
        like = self.model.head_weight
        check_logits(self.model.config, len(rows), width - 1, like.device, like.dtype)
        padded = [row + [0] * (width - len(row)) for row in rows]  # no earlier token sees these
        tokens = torch.tensor(padded, device=like.device)
        all_logits, scores = self.model(tokens[:, :-1]), []
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            answer = slice(len(row) - 1 - length, len(row) - 1)
            logits, targets = all_logits[index, answer].float(), tokens[index, 1:][answer]
            total = logits.log_softmax(-1).gather(1, targets[:, None]).sum()
            scores.append(torch.stack([total, (logits.argmax(-1) == targets).all()]))
        return [(total, bool(greedy)) for total, greedy in torch.stack(scores).tolist()]

    def _complete(self, prompts: list[str], task: dict[str, Any], seed: int) -> list[str]:
        task = dict(normalize_gen_kwargs(task))
        stops = [stop for stop in task.pop("until") if stop]
        new_tokens = task.pop("max_gen_toks")
        if unknown := task.keys() - KNOWN:
            raise UserError(f"The task generates with {min(unknown)}, which this package lacks.")
        # As in the harness's own back end, the model's settings hold where the task has none.
        settings = GenerationSettings(self.record.generation | task)
        try:
            sampling = settings.sampling(seed)
        except UserError as error:
            raise UserError(f"The task or the model cannot generate here. {error}") from None
        if (room := self.max_length - new_tokens) < 1:
            raise UserError(f"The task generates {new_tokens} tokens. Raise --seq-len above that.")
        encoded = [(self.tok_encode(text) or [self.eot_token_id])[-room:] for text in prompts]
        written: list[list[int]] = [[] for _ in prompts]
        until = stops + settings.stop_strings
        for row, token in stream_until(
            self.model, self.record, encoded, new_tokens, sampling, until
        ):
            if token is not None:
                written[row].append(token)
        texts = [self.record.clean_up(self.record.decode(ids)) for ids in written]
        return [postprocess_generated_text(text, stops, None) for text in texts]
