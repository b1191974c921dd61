"""Split a projection's output by columns, with no concatenation in the backward pass.

`torch.split` joins the pieces' gradients by copying, which is a seventh of the memory traffic
between a Mamba-2 layer's matmuls. Here each piece has a slot in one gradient buffer, and the op
that consumes the piece writes there. A gradient that arrives any other way is copied in.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Shapes = Sequence[tuple[int, ...]]

# In the metadata of an autograd node: its outputs' slots, by number. Only this file uses it.
_SLOTS = "mamba2_megatron.gradient_slots"


def split_columns(t: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    """Views (..., *shape) of consecutive columns of `t`. Any columns left over are padding."""
    if torch.compiler.is_compiling() or not (t.requires_grad and torch.is_grad_enabled()):
        return _views(t, shapes)[:-1]
    buffer = _Buffer(t, shapes)
    pieces = _Split.apply(t, shapes, buffer)
    starts = (piece.storage_offset() - t.storage_offset() for piece in pieces)
    _metadata(pieces[0])[_SLOTS] = {
        i: Slot(buffer, i) for i, start in enumerate(starts) if start % 8 == t.shape[-1] % 8 == 0
    }
    return pieces


def slot_of(t: Tensor) -> "Slot | None":
    """Where the gradient of `t` belongs, if `t` came straight from `split_columns`."""
    if torch.compiler.is_compiling() or t.grad_fn is None:
        return None
    return _metadata(t).get(_SLOTS, {}).get(t.output_nr)


def pass_slot_on(source: Tensor, result: Tensor) -> None:
    """For an op whose backward pass returns the gradient of `result` itself as that of `source`."""
    if slot := slot_of(source):
        _metadata(result)[_SLOTS] = {result.output_nr: slot}


def _metadata(t: Tensor) -> dict[str, Any]:
    node: Any = t.grad_fn
    return node.metadata


def new_gradient(slot: "Slot | None", like: Tensor) -> Tensor:
    """Memory for the gradient of `like`. Its rows may be apart, by a multiple of 16 bytes."""
    if slot is None or slot.piece in slot.buffer.claimed:
        return like.new_empty(like.shape)
    slot.buffer.claimed.add(slot.piece)
    return slot.buffer.pieces()[slot.piece]


def _views(t: Tensor, shapes: Shapes) -> tuple[Tensor, ...]:
    """The pieces, then the padding."""
    widths = [math.prod(shape) for shape in shapes]
    *pieces, padding = t.split([*widths, t.shape[-1] - sum(widths)], dim=-1)
    return *(p.unflatten(-1, s) for p, s in zip(pieces, shapes, strict=True)), padding


class _Buffer:
    """The whole gradient. It exists from the first claim to the split's own backward pass."""

    def __init__(self, t: Tensor, shapes: Shapes) -> None:
        self._like = t.shape, t.dtype, t.device
        self._shapes = shapes
        self._tensors: tuple[Tensor, tuple[Tensor, ...]] | None = None
        self.claimed: set[int] = set()

    def pieces(self) -> tuple[Tensor, ...]:
        if self._tensors is None:
            shape, dtype, device = self._like
            whole = torch.empty(shape, dtype=dtype, device=device)
            self._tensors = whole, _views(whole, self._shapes)
        return self._tensors[1]

    def complete(self, gradients: Sequence[Tensor]) -> Tensor:
        arrived = zip(gradients, self.pieces(), strict=False)
        elsewhere = {i for i, (got, slot) in enumerate(arrived) if not got.is_set_to(slot)}
        if elsewhere & self.claimed:  # someone else may still hold that slot's contents
            self._tensors, elsewhere = None, set(range(len(gradients)))
        *slots, padding = self.pieces()
        for i in elsewhere:
            slots[i].copy_(gradients[i])
        padding.zero_()
        assert self._tensors is not None
        whole, self._tensors, self.claimed = self._tensors[0], None, set()
        return whole


class Slot(NamedTuple):
    buffer: _Buffer
    piece: int


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, shapes: Shapes, buffer: _Buffer) -> tuple[Tensor, ...]:
        ctx.buffer = buffer
        return _views(t, shapes)[:-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.buffer.complete(gradients), None, None
