"""Continue one or more prompts, printing the text as it comes.

  m2m generate runs/first --prompt 'The state of'
  m2m generate runs/first --prompt One --prompt 'And another' --top-p 0.9 --seed 1

With none of --temperature, --top-k, --top-p and --seed, it always takes the likeliest token.
"""

import argparse
import json
import logging
import os
import secrets
from collections.abc import Iterable
from typing import Any

from mamba2_megatron.cli import options

logger = logging.getLogger(__name__)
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
    add(
        "--max-new-tokens",
        type=options.positive(int),
        default=128,
        metavar="N",
        help="for each prompt; the end token also stops it (default: 128)",
    )
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 1 when sampling)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, help="for sampling (default: a new one, which is printed)")
    add("--json", action="store_true", help="print one line for each prompt, with its completion")
    options.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.generation.sampling import GREEDY, Sampling
    from mamba2_megatron.generation.text import stream_text
    from mamba2_megatron.interop.load import load_model, open_source

    keys = ("temperature", "top_k", "top_p", "seed")
    given = {key: value for key in keys if (value := getattr(args, key)) is not None}
    defaults: dict[str, Any] = {"temperature": 1.0, "seed": secrets.randbits(32)}
    sampling = Sampling(**defaults | given) if given else GREEDY
    device, dtype = options.placement(args)
    source = open_source(args.source)
    tokenizer = options.needed_tokenizer(args, source)
    model = load_model(source, device=device, dtype=dtype)
    if args.seed is None and not sampling.is_greedy:
        logger.info("Sampling with --seed %d.", sampling.seed)
    pieces = stream_text(model, tokenizer, args.prompt, args.max_new_tokens, sampling)
    (_print_json if args.json else _print_text)(args.prompt, pieces)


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
