"""What a layer is told about the tokens that it is given."""

import operator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from mamba2_megatron.kernels.conv import causal_conv
from mamba2_megatron.kernels.ssd import ssd
from mamba2_megatron.kernels.ssd.relay import StateRelay
from mamba2_megatron.model.decoding import Decoding
from mamba2_megatron.model.observer import Observer
from mamba2_megatron.parallel.context import ContextParallel
from mamba2_megatron.parallel.documents import PackedDocuments
from mamba2_megatron.parallel.transfer import RunEagerly


@dataclass(frozen=True)
class SequenceContext:
    """By default they are whole sequences, of one document each.

    It is also a `Past`: a convolution or a recurrence goes on from the rank before.
    """

    documents: PackedDocuments | None = None
    cp: ContextParallel = field(default_factory=ContextParallel)
    decoding: Decoding | None = None  # while generating
    run_eagerly: RunEagerly = operator.call  # for launches that no CUDA graph may hold
    observer: Observer | None = None  # in the passes that find per-layer statistics

    @classmethod
    def of(
        cls,
        documents: Tensor | None,
        device: torch.device,
        cp: ContextParallel | None = None,
    ) -> Self:
        """From the document numbers (b, T) of whole sequences."""
        cp = cp or ContextParallel()  # not a default argument, which torch.compile cannot trace
        packed = None
        if documents is not None:
            packed = PackedDocuments.of(documents, cp.segment(documents.shape[1]), device)
        return cls(packed, cp, run_eagerly=cp.run_eagerly)

    @property
    def seq_idx(self) -> Tensor | None:
        return None if self.documents is None else self.documents.seq_idx

    @property
    def relay(self) -> StateRelay | None:
        return None if self.cp.group is None else self.cp.relay_state

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        history = None
        if self.cp.group is not None:
            reach = weight.shape[1] - 1
            x, history = self.cp.halo(x, reach)
            if self.documents is not None and self.documents.carried is not None:
                age = torch.arange(reach, 0, -1, device=x.device)
                same_document = age <= self.documents.carried[:, None]
                history = torch.where(same_document[..., None], history, 0)
        return causal_conv(x, weight, bias, history=history, seq_idx=self.seq_idx, silu=silu)

    def scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        return ssd(*inputs, seq_idx=self.seq_idx, relay=self.relay, **options)
