"""Show the samples that a step of a run trained on.

  m2m inspect runs/first --step 4200
  m2m inspect runs/first --step 4200 --json > batch.jsonl

The run may be training. It needs the token files, but no checkpoint.
"""

import argparse
import json
import logging
import re
from dataclasses import asdict
from pathlib import Path

logger = logging.getLogger(__name__)

# Control characters but for the tab and the line end. A corpus must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder, or one of its checkpoints")
    add("--step", type=int, required=True, metavar="N", help="as in metrics.jsonl, from 1")
    add("--json", action="store_true", help="print a JSON line for each sample")
    add(
        "--rollbacks",
        type=int,
        metavar="N",
        help="for a step that a rollback undid: `rollbacks` in its row of metrics.abandoned.jsonl",
    )
    add(
        "--data",
        action="append",
        default=[],
        metavar="PREFIX",
        help="token files that have moved since the run read them; may be repeated",
    )
    add("--tokenizer", metavar="NAME", help="to decode token files that record none")
    add(
        "--assume-unchanged",
        action="store_true",
        help="for a run folder of format 1: trust that the seed, mix and files never changed",
    )


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.data.tokenizer import load_tokenizer
    from mamba2_megatron.training.inspection import samples_of_step

    samples = samples_of_step(
        args.run.expanduser(),
        args.step,
        rollbacks=args.rollbacks,
        prefixes=args.data,
        tokenizer=load_tokenizer(args.tokenizer) if args.tokenizer else None,
        assume_unchanged=args.assume_unchanged,
    )
    undecoded = set()
    for sample in samples:
        if sample.text is None:
            undecoded.add(sample.source)
        if args.json:
            print(json.dumps(asdict(sample)))
            continue
        print(
            f"--- step {sample.step}, row {sample.row}: {sample.source}, sample {sample.sample} "
            f"({len(sample.tokens):,} tokens from {sample.start:,})"
        )
        print(sample.tokens if sample.text is None else _printable(sample.text))
    if undecoded:
        names = ", ".join(sorted(undecoded))
        logger.warning("No tokenizer is on record for %s. For text, add --tokenizer NAME.", names)


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
