"""The terms in which a kind of layer gives its cost to the planner.

A kind counts only what lies between its linear layers. The planner adds the norm, a matmul for
each weight of the compute dtype but for stacks of experts, and the tensor-parallel collectives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

FP32 = 4  # bytes


class Collective(Enum):
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_REDUCE = auto()
    ALL_TO_ALL = auto()
    SEND = auto()  # to one peer
    RELAY = auto()  # the same, but each rank first waits for the one before


class Transfer(NamedTuple):
    axis: str  # tp, cp, pp, ep, or the two halves of dp: shards and replicas
    collective: Collective
    size: int  # of the whole tensor, in bytes


class Kernels(NamedTuple):
    """Some work on the GPU. Its time is that of its bytes, its FLOPs and its launches, added."""

    bytes: float = 0  # read and written
    launches: float = 1
    flops: float = 0
    efficiency: float = 1  # the share of the card's peak rate that those FLOPs reach


class Op(NamedTuple):
    forward: Kernels
    backward: Kernels


@dataclass(frozen=True)
class LocalShape:
    """One micro-batch in one layer, as a rank sees it."""

    micro_batch: int
    seq_len: int
    d_model: int
    tp: int
    cp: int
    sp: bool
    itemsize: int  # of activations and matrices, in bytes
    fp8: bool
    recompute: str
    # With packed documents, the length of the one around the average token.
    document_length: float | None
    matrices: list[tuple[int, ...]]  # the layer's weights of the compute dtype, as they are padded
    ep: int = 1

    @property
    def segment(self) -> int:
        """This rank's tokens of each sequence."""
        return self.seq_len // self.cp

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.segment

    @property
    def column(self) -> int:
        """The bytes of one activation for each token."""
        return self.itemsize * self.tokens

    @property
    def residual(self) -> int:
        """In elements."""
        return self.tokens // (self.tp if self.sp else 1) * self.d_model

    def linear_input(self, width: int) -> int:
        """The bytes that a linear layer saves of its input."""
        return (1 if self.fp8 else self.itemsize) * self.tokens * width

    def elementwise(self, forward: float, backward: float) -> Op:
        """An op that reads and writes that many activations for each token."""
        return Op(Kernels(self.column * forward), Kernels(self.column * backward, launches=2))

    def halo(self, taps: int, width: int) -> Transfer:
        """What a convolution takes from the context-parallel rank before."""
        size = self.itemsize * self.micro_batch * (taps - 1) * width
        return Transfer("cp", Collective.SEND, size)


@dataclass(frozen=True)
class LayerCost:
    saved: int  # bytes, from the forward to the backward pass, the last linear layer's input too
    scratch: int  # the most bytes that either pass needs on top of that
    ops: Sequence[Op]
    # Seconds that Python takes to launch the whole layer, forward and backward.
    launching: tuple[float, float] = (1e-3, 1.5e-3)
    transfers: Sequence[Transfer] = ()  # that it waits for, the same in each direction
    flops_beside_ep: tuple[float, float] = (0, 0)  # forward and backward: they hide ep's transfers
    recomputed: Sequence[Kernels] = ()  # under selective recomputation
    launching_recomputed: float = 0
    recasts_inputs: bool = False  # its linear layers have `recast_input`
    sums_scalars: bool = False  # its output goes through `forward_and_sum`
