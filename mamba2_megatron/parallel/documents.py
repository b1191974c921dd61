"""Packed sequences: where the documents of a batch begin and end."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba2_megatron.parallel.transfer import to_device


@dataclass
class PackedDocuments:
    """Recurrent layers read the first two fields, and attention the last two."""

    # (b, T) this rank's document numbers. The token just before its segment is in document 0.
    seq_idx: Tensor
    carried: Tensor | None = None  # (b,) how many tokens of document 0 lie before the segment
    # Of the documents of the whole sequences, with the rows laid end to end.
    lengths: list[int] | None = None
    cu_seqlens: Tensor | None = None  # (documents + 1,) int32, on the device

    @classmethod
    def of(cls, numbers: Tensor, segment: slice, device: torch.device) -> Self:
        """From the document numbers (b, T) of whole sequences. On the CPU they cost no wait."""
        numbers = numbers.cpu()
        starts = F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True)
        offsets = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
        numbers = starts.cumsum(1, dtype=torch.int32)
        numbers = numbers - numbers[:, max(segment.start - 1, 0), None]
        return cls(
            seq_idx=to_device(numbers[:, segment].contiguous(), device),
            carried=to_device((numbers[:, : segment.start] == 0).sum(1), device),
            lengths=offsets.diff().tolist(),
            cu_seqlens=to_device(offsets.int(), device),
        )

    def clone(self) -> Self:
        assert self.carried is not None
        return replace(self, seq_idx=self.seq_idx.clone(), carried=self.carried.clone())

    def copy_(self, other: Self) -> None:
        """Graphs read the first two fields at fixed addresses. Only eager code reads the rest."""
        assert self.carried is not None and other.carried is not None
        self.seq_idx.copy_(other.seq_idx)
        self.carried.copy_(other.carried)
        self.lengths = other.lengths
        self.cu_seqlens = other.cu_seqlens
