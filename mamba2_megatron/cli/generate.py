"""Continue one or more prompts, printing the text as it comes.

  m2m generate runs/first --prompt 'The state of'
  m2m generate runs/first --prompt One --prompt 'And another' --top-p 0.9 --seed 1
  m2m generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt 'What is a state?'

The options override the model's own generation settings. If neither asks for sampling, it always
takes the likeliest token.
"""

import argparse
import json
import logging
import os
import secrets
from collections.abc import Iterable
from typing import Any

from mamba2_megatron.cli import options
from mamba2_megatron.errors import UserError

logger = logging.getLogger(__name__)
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "seed")
Pieces = Iterable[tuple[int, str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        required=True,
        type=lambda text: os.fsencode(text).decode(errors="replace"),  # `head -c` cuts characters
        metavar="TEXT",
        help="repeat it for a batch",
    )
    add("--chat", action="store_true", help="each prompt is a user's message, in the chat template")
    add(
        "--max-new-tokens",
        type=options.positive(int),
        metavar="N",
        help="for each prompt; the end token also stops it (default: the model's, or 128)",
    )
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 1 when sampling)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="sample among those P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, discourage earlier tokens")
    add(
        "--ignore-model-settings",
        action="store_true",
        help="of the model's generation settings, use only its end tokens",
    )
    add("--seed", type=int, help="for sampling (default: a new one, which is printed)")
    add("--json", action="store_true", help="print one line for each prompt, with its completion")
    options.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.generation.chat import ChatTemplate
    from mamba2_megatron.generation.limits import check_kv_cache
    from mamba2_megatron.generation.settings import GenerationSettings
    from mamba2_megatron.generation.text import encode_prompt, stream_text
    from mamba2_megatron.interop.load import load_model, open_source

    # Everything that can be refused comes before the weights.
    seed = secrets.randbits(32) if args.seed is None else args.seed
    GenerationSettings(_with_options({}, args)).sampling(seed)
    device, dtype = options.placement(args)
    source = open_source(args.source)
    tokenizer = options.needed_tokenizer(args, source)
    own = {} if args.ignore_model_settings else tokenizer.generation
    settings = GenerationSettings(_with_options(own, args))
    try:
        sampling = settings.sampling(seed)
    except UserError as error:
        raise UserError(
            f"The generation config of {args.source} cannot be followed. {error} Add "
            "--ignore-model-settings, or generate in transformers."
        ) from None
    texts = args.prompt
    if args.chat:
        template = ChatTemplate(tokenizer)
        texts = [template.render([{"role": "user", "content": text}]) for text in texts]
    try:
        if args.chat:
            prompts = [tokenizer.encode(text, tokenizer.special_tokens) for text in texts]
        else:
            prompts = [encode_prompt(tokenizer, text) for text in texts]
    except ValueError as error:
        raise UserError(f"A prompt {error}.") from None
    longest = max(map(len, prompts))
    new_tokens = args.max_new_tokens or settings.max_new_tokens(longest)
    check_kv_cache(source.model_config, len(prompts), longest + new_tokens, device, dtype)
    model = load_model(source, device=device, dtype=dtype)
    del source  # which has kept retention from removing its checkpoint

    if sampling.is_greedy:
        _name_idle_options(args)
    elif args.seed is None:
        logger.info("Sampling with --seed %d.", sampling.seed)
    pieces = stream_text(
        model, tokenizer, prompts, new_tokens, sampling, stop_strings=settings.stop_strings
    )
    if args.json:
        _print_json(args.prompt, pieces)
    else:
        _print_text([""] * len(prompts) if args.chat else args.prompt, pieces)


def _with_options(own: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """The model's `own` generation settings, overridden by the options."""
    keys = (*SAMPLING_OPTIONS, "repetition_penalty")
    given = {key: value for key in keys if (value := getattr(args, key)) is not None}
    if given.keys().isdisjoint(SAMPLING_OPTIONS) or own.get("do_sample"):
        return own | given
    return {"top_k": 0} | own | given | {"do_sample": True}


def _name_idle_options(args: argparse.Namespace) -> None:
    cause = "top_k" if args.top_k == 1 and args.temperature != 0 else "temperature"
    for key in SAMPLING_OPTIONS:
        if key != cause and getattr(args, key) is not None:
            option = key.replace("_", "-")
            logger.warning("--%s changes nothing at a temperature of 0 or a top-k of 1.", option)


def _print_text(prompts: list[str], pieces: Pieces) -> None:
    """Each prompt's text in turn. The first unfinished one streams, and the others wait."""
    rules = ["\n---\n"] * (len(prompts) - 1) + ["\n"]
    waiting, finished, current = list(prompts), set(), 0
    for row, piece in pieces:
        waiting[row] += rules[row] if piece is None else piece
        if piece is None:
            finished.add(row)
        while current < len(prompts):
            print(waiting[current], end="", flush=True)
            waiting[current] = ""
            if current not in finished:
                break
            current += 1


def _print_json(prompts: list[str], pieces: Pieces) -> None:
    completions = [""] * len(prompts)
    for row, piece in pieces:
        completions[row] += piece or ""
    for prompt, completion in zip(prompts, completions, strict=True):
        print(json.dumps({"prompt": prompt, "completion": completion}))
