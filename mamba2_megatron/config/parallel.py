"""The `parallel` settings: how one run is spread over the ranks."""

from dataclasses import dataclass


@dataclass
class ParallelConfig:
    tp: int = 1
    cp: int = 1
    pp: int = 1
    sp: bool = False
