"""The norms of one rank's pieces of some weights, or of their gradients."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class PieceNorms(NamedTuple):
    names: list[str]
    norms: Tensor  # one for each name, on the device
    counts: bool = True  # false for copies of pieces that another rank counts

    @classmethod
    def of_each(cls, pieces: Iterable[tuple[str, Tensor]]) -> list["PieceNorms"]:
        """One piece at a time, so that each can be freed before the next is made."""
        names, norms = [], []
        for name, piece in pieces:
            names.append(name)
            norms.append(torch.linalg.vector_norm(piece, dtype=summing_dtype(piece.device)))
        return [cls(names, torch.stack(norms))] if names else []


def summing_dtype(device: torch.device) -> torch.dtype:
    """The CPU adds in sequence, which in fp32 loses digits on a large matrix."""
    return torch.float64 if device.type == "cpu" else torch.float32
