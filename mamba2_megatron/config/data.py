"""The `data` settings: which tokens a run reads."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class DataConfig:
    train: list[Any] = field(default_factory=list)
    valid: list[Any] = field(default_factory=list)
    seq_len: int = 2048
    reset_at_documents: bool = False
