"""The one declaration of each weight: its shape, initial values, role, dtype and sharding."""

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from typing import Literal

import torch
from torch import Tensor

Fill = Callable[[Tensor, torch.Generator | None], Tensor]

ROW_ALIGNMENT = 64  # so that each row of a projection's output starts on a cache line


class Role(StrEnum):
    """What a weight does. Optimizers choose their weights by this, and never by shape."""

    EMBEDDING = "embedding"
    LM_HEAD = "lm_head"
    LINEAR = "linear"  # the matrix of a linear layer inside a block
    CONVOLUTION = "convolution"
    BIAS = "bias"
    NORM = "norm"
    RECURRENCE = "recurrence"  # a state-space layer's decay rates, step sizes and skip
    CONSTANT = "constant"  # drawn once and saved, but never trained
    STATE = "state"  # saved, and changed only by its layer's `update_state`


@dataclass(frozen=True)
class ParamSpec:
    """One tensor of a checkpoint. Its name and shape are the same on every layout.

    A layer's parameter is its stored parts stacked by rows, such as z, x, B, C and dt in
    `in_proj.weight`. Each part is divided among tensor-parallel ranks by itself.
    """

    parameter: str
    shape: tuple[int, ...]
    fill: Fill  # writes the initial values
    _: KW_ONLY
    role: Role
    # What the layer computes with; the master is always fp32. "compute" follows train.precision,
    # and FSDP gathers it layer by layer. "fp32" is for small weights, which stay gathered.
    dtype: Literal["compute", "fp32"]
    part: str = ""
    split: int | None = 0  # the dimension that tensor parallelism divides, if any
    partial_gradient: bool = False  # not divided, but each rank sees only some of its uses
    may_pad: bool = False  # the layer ignores any rows that follow its parameter's own
    # Each row gives a number of its own, such as a head's step size or an expert's score. An
    # optimizer that mixes a matrix's rows should leave these alone.
    scalar_outputs: bool = False
    per_expert: bool = False  # its first dimension is the experts, which expert parallelism divides

    @property
    def name(self) -> str:
        return f"{self.parameter}.{self.part}" if self.part else self.parameter

    @property
    def trainable(self) -> bool:
        return self.role not in (Role.CONSTANT, Role.STATE)

    def under(self, module: str) -> "ParamSpec":
        return replace(self, parameter=f"{module}.{self.parameter}")

    def local_shape(self, ranks: int, ep: int = 1) -> tuple[int, ...]:
        """On one of that many tensor-parallel ranks, and of `ep` expert-parallel ones."""
        rows, *rest = (n // ranks if dim == self.split else n for dim, n in enumerate(self.shape))
        return rows // ep if self.per_expert else rows, *rest

    def piece(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """What one tensor-parallel rank holds of the whole tensor."""
        return whole if self.split is None else whole.chunk(ranks, self.split)[rank]

    def initial(self, seed: int | None, device: torch.device | str = "cpu") -> Tensor:
        """The whole tensor, from the seed and the name alone. With no seed, torch's own is used."""
        generator = None
        if seed is not None:
            digest = hashlib.sha256(f"{seed} {self.name}".encode()).digest()
            generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:8]))
        return self.fill(torch.empty(self.shape, dtype=torch.float32, device=device), generator)


def by_parameter(specs: list[ParamSpec]) -> dict[str, list[ParamSpec]]:
    """The parts of each parameter, in row order."""
    parts: dict[str, list[ParamSpec]] = {}
    for part in specs:
        parts.setdefault(part.parameter, []).append(part)
    return parts


def local_shape(parts: list[ParamSpec], ranks: int = 1, ep: int = 1) -> tuple[int, ...]:
    """Of a tensor-parallel rank's share of the parameter that has these parts."""
    rows = sum(part.local_shape(ranks, ep)[0] for part in parts)
    return rows, *parts[0].local_shape(ranks)[1:]


def padded_shape(parts: list[ParamSpec], ranks: int = 1, ep: int = 1) -> tuple[int, ...]:
    """The same, with the rows that training adds."""
    rows, *rest = local_shape(parts, ranks, ep)
    return rows + (-rows % ROW_ALIGNMENT if parts[0].may_pad else 0), *rest
