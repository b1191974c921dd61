"""What `m2m prepare` was asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path

from mamba2_megatron.errors import UserError


@dataclass(frozen=True)
class Options:
    """The command's flags, which its --help explains."""

    inputs: list[str]
    output: Path
    tokenizer: str
    end_token: str | None = None
    text_key: str = "text"
    txt_lines: bool = False
    subset: str | None = None
    split: str | None = None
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
        if self.workers < 1 or self.parts < 1:
            raise UserError("--workers and --parts must be 1 or more.")
        if self.part not in range(self.parts) and (self.part, self.parts) != (None, 1):
            raise UserError(
                f"With --parts {self.parts}, give each job a --part from 0 to {self.parts - 1}."
            )
        if self.end_token and self.tokenizer == "bytes":
            raise UserError("The end token of bytes is always id 256. Leave out --end-token.")


def usable_cpus() -> int:
    """The cores that this process may use, which under SLURM are fewer than the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
