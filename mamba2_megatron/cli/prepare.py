"""Tokenise text into Megatron's .bin and .idx token files.

  m2m prepare corpus/*.jsonl.zst --output data/web --tokenizer EleutherAI/gpt-neox-20b
  m2m prepare notes/ --output data/notes --tokenizer bytes --valid-share 0.05

If it is interrupted, the same command resumes.
"""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path

from mamba2_megatron.data.prepare.options import Options, usable_cpus
from mamba2_megatron.disk import is_url
from mamba2_megatron.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help=".jsonl, .json or .txt files (plain, .gz or .zst), .parquet files, folders of them, "
        "or a hub data set's owner/name",
    )
    add("--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    add("--tokenizer", required=True, metavar="NAME", help="a hub name, a folder, or bytes")
    add("--overwrite", action="store_true", help="replace the token files at PREFIX")
    add(
        "--valid-share",
        type=float,
        default=Options.valid_share,
        metavar="FRACTION",
        help="hold out this share of the documents as PREFIX-valid, for example 0.001",
    )

    add = parser.add_argument_group("reading").add_argument
    add(
        "--text-key",
        default=Options.text_key,
        metavar="FIELD",
        help="the field or column that holds the text (default: %(default)s)",
    )
    add("--txt-lines", action="store_true", help="a document is a line of a .txt file, not a file")
    add("--subset", metavar="NAME", help="the data set's configuration, if it has several")
    add("--split", metavar="NAME", help="the data set's split (default on the hub: train)")
    add(
        "--include-held-out",
        action="store_true",
        help="take files named like val, dev or test as training text, rather than refuse them",
    )
    add(
        "--keep-special-tokens",
        action="store_true",
        help="chat markers and other special tokens in a text become those tokens, not characters",
    )
    add("--end-token", metavar="TOKEN", help="ends each document (default: the tokenizer's own)")
    add("--skip-bad-rows", action="store_true", help="report a bad row and go on, rather than stop")

    add = parser.add_argument_group("large corpora").add_argument
    add(
        "--workers",
        type=int,
        default=usable_cpus(),
        metavar="N",
        help="tokenising processes (default: one for each usable core)",
    )
    add("--parts", type=int, default=1, metavar="N", help="split the work among N jobs")
    add("--part", type=int, metavar="I", help="which job this is, from 0 to N - 1")
    add(
        "--save-every",
        type=float,
        default=Options.save_every,
        metavar="SECONDS",
        help="the most work that an interruption loses (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.data.prepare.job import prepare
    from mamba2_megatron.data.token_files import VALID, as_prefix

    if args.output.rpartition("/")[2] in ("", ".", "..", "~"):
        raise UserError(
            f"--output {args.output} is a folder. Give a prefix for the files' names, such as "
            f"{Path(args.output, 'corpus')}."
        )
    if is_url(args.output):
        raise UserError(f"--output {args.output} is a URL. Give a path on a mounted file system.")
    flags = {field.name: getattr(args, field.name) for field in fields(Options)}
    flags["output"] = as_prefix(args.output)
    options = Options(**flags)
    prepared = prepare(options)
    for prefix, record in prepared.records.items():
        print(f"{prefix}: {record.tokens:,} tokens in {record.documents:,} documents")
    overrides = [f"data.train={options.output}"]
    verb = "train"
    if options.valid_share:
        overrides.append(f"data.valid={options.output}{VALID}")
    elif prepared.is_held_out:
        overrides = [f"data.valid={options.output}"]
        verb = "validate"
    when = f"When all parts are done, {verb}" if options.parts > 1 else verb.capitalize()
    print(f"{when} with: {shlex.join(overrides)}")
