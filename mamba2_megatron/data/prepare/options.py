"""What `m2m prepare` was asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path

from mamba2_megatron.errors import UserError

MOST_WORKERS = 1024
MOST_PARTS = 99_999  # a part's number has five digits
LONGEST_SAVE_SECONDS = 86_400


@dataclass(frozen=True)
class Options:
    """The command's flags, which its --help explains."""

    inputs: list[str]
    output: Path
    tokenizer: str
    end_token: str | None = None
    keep_special_tokens: bool = False
    text_key: str = "text"
    txt_lines: bool = False
    subset: str | None = None
    split: str | None = None
    include_held_out: bool = False
    valid_share: float = 0.0
    parts: int = 1
    part: int | None = None
    workers: int = 1
    skip_bad_rows: bool = False
    overwrite: bool = False
    save_every: float = 30.0

    def __post_init__(self) -> None:
        if not 0 <= self.valid_share < 1:
            raise UserError(
                f"--valid-share is {self.valid_share}. Give a fraction below 1, such as 0.001."
            )
        for flag, count, most in (
            ("--workers", self.workers, MOST_WORKERS),
            ("--parts", self.parts, MOST_PARTS),
        ):
            if not 1 <= count <= most:
                raise UserError(f"{flag} is {count:,}. It must be 1 or more, and at most {most:,}.")
        if not 0 <= self.save_every <= LONGEST_SAVE_SECONDS:
            raise UserError(
                f"--save-every is {self.save_every:g}. Give from 0 to {LONGEST_SAVE_SECONDS:,} "
                "seconds."
            )
        # As when a shell variable is unset. An empty INPUT would mean the current folder.
        if "" in self.inputs:
            raise UserError("An INPUT is empty. Name a file, a folder or a data set.")
        for name in ("tokenizer", "end_token", "text_key", "subset", "split"):
            if getattr(self, name) == "":
                raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value.")
        if self.part not in range(self.parts) and (self.part, self.parts) != (None, 1):
            raise UserError(
                f"With --parts {self.parts}, give each job a --part from 0 to {self.parts - 1}."
            )
        if self.end_token and self.tokenizer == "bytes":
            raise UserError("The end token of bytes is always id 256. Leave out --end-token.")


def usable_cpus() -> int:
    """The cores that this process may use, which under SLURM are fewer than the node has."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, MOST_WORKERS)
