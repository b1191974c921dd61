"""Score a model: perplexity on token files, and lm-evaluation-harness tasks.

  m2m eval runs/first --data data/web-valid
  m2m eval runs/first --tasks piqa hellaswag --output scores.json
  m2m eval runs/first           the paper's seven zero-shot tasks
  m2m eval runs/first --watch --data data/web-valid       each checkpoint, as the run goes on

Tasks need the `eval` extra, and the harness downloads their data.
"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mamba2_megatron.cli import options
from mamba2_megatron.config.extras import require_extra
from mamba2_megatron.errors import UserError

if TYPE_CHECKING:
    from mamba2_megatron.interop.load import Source

PERPLEXITY_LINE = (
    "perplexity {perplexity:.4f}, loss {loss:.4f}, {tokens:,} tokens in rows of {seq_len}"
)
PAPER_TASKS = [
    "lambada_openai",
    "hellaswag",
    "piqa",
    "arc_easy",
    "arc_challenge",
    "winogrande",
    "openbookqa",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would show SOURCE last, where --data or --tasks would take it for one of theirs.
    parser.usage = "%(prog)s SOURCE [--data PREFIX ...] [--tasks [TASK ...]] [options]"
    options.add_source(parser)
    add, count = parser.add_argument, options.positive(int)
    add("--data", nargs="+", action="extend", default=[], metavar="PREFIX", help="token files")
    add(
        "--tasks",
        nargs="*",
        action="extend",
        metavar="TASK",
        help="with no names, or no --data: the paper's seven",
    )
    add("--include-path", type=Path, metavar="DIR", help="a folder of your own tasks")
    add("--num-fewshot", type=int, metavar="N", help="examples in a prompt (default: the task's)")
    add("--chat", action="store_true", help="put the tasks' prompts in the chat template")
    add("--limit", type=count, metavar="N", help="score only N samples of each file or task")
    add("--seq-len", type=count, metavar="T", help="the longest input (default: the model's)")
    add("--batch-size", type=count, default=8, metavar="N", help="rows in one pass (default: 8)")
    add("--output", type=Path, metavar="FILE", help="also write the scores to a new JSON file")
    add("--watch", action="store_true", help="score each checkpoint of a run, until its last step")
    options.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    tasks = _task_names(args)
    if args.watch:
        _watch(args, tasks)
        return
    if args.output:
        _check_output(args.output)

    from mamba2_megatron.interop.load import open_source

    scores = _Scorer(args, tasks).score(open_source(args.source))
    if args.output:
        try:
            with args.output.open("x") as file:
                file.write(json.dumps(scores, indent=2, default=float) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write the scores above to {args.output}: {error}") from error


def _watch(args: argparse.Namespace, tasks: list[str]) -> None:
    if args.output:
        raise UserError("--watch writes to scores.jsonl in the run folder. Leave out --output.")

    from mamba2_megatron.data.token_files import open_corpus
    from mamba2_megatron.evaluation.watch import watch

    scorer = _Scorer(args, tasks)
    # A mistake must show now, and not at the first checkpoint.
    data = [str(Path(open_corpus(prefix).name).absolute()) for prefix in args.data]
    if tasks:
        scorer.task_manager()
    settings = {key: getattr(args, key) for key in ("num_fewshot", "chat", "limit", "seq_len")}
    watch(Path(args.source).expanduser(), scorer.score, {"data": data, "tasks": tasks} | settings)


class _Scorer:
    def __init__(self, args: argparse.Namespace, tasks: list[str]) -> None:
        self._args = args
        self._tasks = tasks
        self._device, self._dtype = options.placement(args)
        self._manager: Any = None

    def task_manager(self) -> Any:
        """Made once, since indexing the tasks is slow."""
        # Or datasets would report to a server even when a task's files are local.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        from mamba2_megatron.evaluation.harness import find_tasks

        self._manager = self._manager or find_tasks(self._tasks, self._args.include_path)
        return self._manager

    def score(self, source: "Source") -> dict[str, Any]:
        """It prints the scores too."""
        from mamba2_megatron.evaluation.perplexity import open_samples, perplexity
        from mamba2_megatron.generation.chat import ChatTemplate
        from mamba2_megatron.generation.limits import check_residual
        from mamba2_megatron.interop import load

        # Everything that can be refused comes before the weights.
        args, tasks, device = self._args, self._tasks, self._device
        config = source.model_config
        known = load.find_tokenizer(source, args.tokenizer)
        context_length = load.context_length(source)
        settings = load.data_settings(source)
        settings = replace(settings, seq_len=args.seq_len or min(settings.seq_len, context_length))
        files = {name: open_samples(name, settings, config.vocab_size, known) for name in args.data}
        for samples in files.values():
            rows = min(args.batch_size, len(samples), args.limit or len(samples))
            check_residual(config, rows, samples.config.seq_len, device)
        if tasks:
            tokenizer = known or options.needed_tokenizer(args, source)
            template = ChatTemplate(tokenizer) if args.chat else None
            manager = self.task_manager()
        model = load.load_model(source, device=device, dtype=self._dtype)
        del source  # which has kept retention from removing its checkpoint

        scores: dict[str, Any] = {"source": args.source, "data": {}, "tasks": {}}
        for prefix, samples in files.items():
            found = scores["data"][prefix] = perplexity(model, samples, args.batch_size, args.limit)
            print(f"{prefix}: {PERPLEXITY_LINE.format(**found)}", flush=True)
        if tasks:
            from mamba2_megatron.evaluation import harness

            max_length = args.seq_len or context_length
            backend = harness.Harness(model, tokenizer, max_length, args.batch_size, template)
            results = harness.run_tasks(backend, manager, tasks, args.num_fewshot, args.limit)
            scores["tasks"] = results["results"]
            print(harness.utils.make_table(results), flush=True)
        return scores


def _check_output(path: Path) -> None:
    if path.exists() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"--output {path} must be a new file in a folder that you can write to.")
    from mamba2_megatron.interop.destination import check_place

    check_place(path)


def _task_names(args: argparse.Namespace) -> list[str]:
    if args.tasks is None and args.data:
        for key in ("include_path", "num_fewshot", "chat"):
            if getattr(args, key) is not None and getattr(args, key) is not False:
                option = key.replace("_", "-")
                raise UserError(f"--{option} is for tasks. Add --tasks, or leave it out.")
        return []
    require_extra("eval", "Scoring tasks", "For perplexity alone, give --data.")
    if (args.num_fewshot or 0) < 0:
        raise UserError(f"--num-fewshot is {args.num_fewshot}. It must be 0 or more.")
    # The harness's own command line separates them with commas.
    names = [name for text in args.tasks or PAPER_TASKS for name in text.split(",") if name]
    if not names:
        raise UserError("--tasks has only empty names. With none at all, it runs the paper's.")
    return names
