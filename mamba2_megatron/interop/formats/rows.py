"""Each tensor of another library is a stack of rows of our weights."""

from typing import NamedTuple, Self

from mamba2_megatron.checkpoint.shards import Box
from mamba2_megatron.parallel.param_spec import ParamSpec


class Rows(NamedTuple):
    """A run of the first dimension of one of our weights."""

    part: ParamSpec
    box: Box
    shape: tuple[int, ...]  # of the same values, in the same order, in their tensor

    @classmethod
    def of(cls, part: ParamSpec, rows: range | None = None) -> Self:
        rows = range(part.shape[0]) if rows is None else rows
        shape = len(rows), *part.shape[1:]
        return cls(part, Box(part.shape, (rows.start, *(0 for _ in shape[1:])), shape), shape)


def stacked_shape(stack: list[Rows]) -> tuple[int, ...]:
    return sum(rows.shape[0] for rows in stack), *stack[0].shape[1:]
