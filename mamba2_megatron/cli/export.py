"""Convert a model for Hugging Face transformers or mamba_ssm.

  m2m export runs/first exports/first
  m2m export runs/first/checkpoints/step_004000 exports/small --dtype bf16
  m2m export runs/first exports/for-mamba-ssm --format mamba_ssm

It runs on the CPU, and checks that the result is the same function before OUT appears.
"""

import argparse
from pathlib import Path

from mamba2_megatron.cli import options
from mamba2_megatron.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["hf", "mamba_ssm"],
        default="hf",
        help="the library to write for (default: hf)",
    )
    parser.add_argument(
        "--class",
        dest="model_class",
        metavar="NAME",
        help="Mamba2, Llama, GraniteMoeHybrid, NemotronH, Bamba or wrapper (default: the first "
        "of these that is exact, or the source's own)",
    )
    options.add_dtype(parser, default="fp32")
    parser.add_argument(
        "--shard-size",
        type=options.positive(float),
        metavar="GB",
        help="the largest safetensors file, and so about the memory needed (default: 2)",
    )
    parser.add_argument("--no-check", action="store_true", help="do not check the result")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")


def run(args: argparse.Namespace) -> None:
    from mamba2_megatron.interop.export import export

    if args.shard_size and args.format == "mamba_ssm":
        raise UserError("mamba_ssm reads its weights from one file. Leave out --shard-size.")
    export(
        args.source,
        args.out,
        library=args.format,
        model_class=args.model_class,
        dtype=options.torch_dtype(args.dtype or "fp32"),
        tokenizer=args.tokenizer,
        shard_bytes=int((args.shard_size or 2) * 1e9),
        check=not args.no_check,
        overwrite=args.overwrite,
    )
