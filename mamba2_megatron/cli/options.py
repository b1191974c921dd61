"""The arguments that export, generate and eval share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from mamba2_megatron.errors import UserError

if TYPE_CHECKING:
    import torch

    from mamba2_megatron.data.tokenizer import TokenizerRecord
    from mamba2_megatron.interop.load import Source

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a run folder, one checkpoint, or a Hugging Face or mamba_ssm folder or hub name",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a hub name, a folder or bytes (default: the one that SOURCE has)",
    )


def add_dtype(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--dtype", choices=[*DTYPES, *DTYPES.values()], help=f"of the weights (default: {default})"
    )


def add_placement(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_dtype(parser, default="bf16 on a GPU, fp32 on the CPU")


def positive(kind: Callable[[str], float], most: int = 10**9) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {most:,}")
        return value

    return number


def torch_dtype(name: str) -> "torch.dtype":
    import torch

    return getattr(torch, DTYPES.get(name, name))


def placement(args: argparse.Namespace) -> tuple[str, "torch.dtype"]:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    device = args.device or devices[0]
    if device not in devices:
        raise UserError(f"--device is {device}. This machine has: {', '.join(devices)}.")
    return device, torch_dtype(args.dtype or ("fp32" if device == "cpu" else "bf16"))


def needed_tokenizer(args: argparse.Namespace, source: "Source") -> "TokenizerRecord":
    from mamba2_megatron.interop.load import find_tokenizer

    if (tokenizer := find_tokenizer(source, args.tokenizer)) is None:
        raise UserError(
            f"{args.source} has no tokenizer. Name the one that it learnt with --tokenizer. For "
            "the released Mamba-2 models that is EleutherAI/gpt-neox-20b."
        )
    return tokenizer
