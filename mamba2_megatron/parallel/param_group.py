"""Some fp32 master weights, and the working copies that the layers compute with.

Masters are what the optimizer and checkpoints see: one tensor for each stored part, a DTensor if
it is sharded. Working copies are the model's own parameters: plain tensors, with their parts
stacked and in the compute dtype. Each has an fp32 `.grad`, in which micro-batches accumulate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from mamba2_megatron.kernels.fp8 import Fp8
from mamba2_megatron.parallel.linear import ParallelLinear
from mamba2_megatron.parallel.mesh import axis_size
from mamba2_megatron.parallel.param_spec import ParamSpec, by_parameter, padded_shape
from mamba2_megatron.torch_internals import free_storage, restore_storage


def local(tensor: Tensor) -> Tensor:
    """This rank's piece, outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not torch.is_grad_enabled():  # a step asks a thousand times, and the context is slow
        return tensor.to_local()
    with torch.no_grad():
        return tensor.to_local()


class ParamGroup(nn.Module):
    """Weights of one dtype that are gathered, cast and reduced together."""

    def __init__(
        self,
        model: nn.Module,
        parts: list[ParamSpec],
        dtype: torch.dtype,
        device: torch.device,
        pieces: DeviceMesh | None,
        fsdp: DeviceMesh | None,
    ) -> None:
        """Replace those parameters of `model`, which is on the meta device, by working copies.

        Args:
            pieces: the ranks that compute with different pieces of them: tp, and for experts ep.
            fsdp: the ranks that will shard and replicate this rank's piece.
        """
        super().__init__()
        self.parts = parts
        self.dtype = dtype
        self.pieces = pieces
        self.fsdp = fsdp
        self._axes = () if pieces is None else pieces.mesh_dim_names or ()
        ranks = [axis_size(pieces, axis) for axis in ("tp", "ep")]
        empty = [torch.empty(part.local_shape(*ranks), device="meta") for part in parts]
        self.masters = nn.ParameterList(self.as_masters(empty))

        self.copies: list[tuple[nn.Parameter, list[int]]] = []  # with each part's rows
        self._linears: list[ParallelLinear] = []
        self._fp8_copies: dict[torch.UntypedStorage, Fp8] = {}
        for name, its_parts in by_parameter(parts).items():
            shape = padded_shape(its_parts, *ranks)
            copy = nn.Parameter(
                torch.empty(shape, dtype=dtype, device=device), its_parts[0].trainable
            )
            free_storage(copy)  # until the first refresh, as it may come to share
            copy.grad_dtype = torch.float32
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            setattr(owner, attribute, copy)
            if isinstance(owner, ParallelLinear):
                self._linears.append(owner)
            self.copies.append((copy, [part.local_shape(*ranks)[0] for part in its_parts]))

    def as_masters(self, pieces: list[Tensor]) -> list[Tensor]:
        """Declare each as this rank's piece of its part. Nothing is sent."""
        if self.pieces is None:
            return pieces

        def placements(part: ParamSpec) -> list[Placement]:
            splits = (0 if axis == "ep" else part.split for axis in self._axes)
            return [Replicate() if split is None else Shard(split) for split in splits]

        return [
            DTensor.from_local(piece, self.pieces, placements(part))
            for piece, part in zip(pieces, self.parts, strict=True)
        ]

    @torch.no_grad()
    def refresh(self) -> list[nn.Parameter]:
        """Copy the masters, which FSDP must have gathered, into the working copies. Return them."""
        masters = list(self.masters)
        torch._foreach_copy_(self._copy_pieces, [local(master) for master in masters])
        for linear in self._linears:
            linear.cast_weight(self._fp8_copies)
        return masters

    @cached_property
    def _copy_pieces(self) -> list[Tensor]:
        """Each master's place in the working copies, which get their memory now."""
        pieces: list[Tensor] = []
        for copy, rows in self.copies:
            if restore_storage(copy):
                copy.data[sum(rows) :] = 0
            # Through `.data`, as autograd may have saved a weight that is now gathered again.
            pieces += copy.data[: sum(rows)].split(rows)
        return pieces

    @property
    def fp8_matrices(self) -> list[Tensor]:
        return [linear.weight for linear in self._linears if linear.compute.fp8]

    @property
    def size(self) -> int:
        """Of the working copies, in elements."""
        return sum(copy.numel() for copy, _ in self.copies)

    @property
    def shapes(self) -> tuple[object, ...]:
        return tuple((copy.shape, *rows) for copy, rows in self.copies)

    def share_memory_of(self, other: "ParamGroup") -> None:
        """Take turns in the working copies and gradients of a group with the same `shapes`.

        That group comes first, with itself as `other`.
        """
        if other is self:
            zero_gradients([self])  # which allocates them
        self._fp8_copies = other._fp8_copies
        for (copy, _), (theirs, _) in zip(self.copies, other.copies, strict=True):
            copy.data, copy.grad = theirs.data, theirs.grad

    @cached_property
    def copy_gradients(self) -> list[Tensor]:
        """The working copies' gradients, which get their memory now, and never move."""
        for copy, _ in self.copies:
            if copy.grad is None:
                copy.grad = torch.empty(copy.shape, dtype=torch.float32, device=copy.device)
        return [copy.grad for copy, _ in self.copies if copy.grad is not None]

    @contextmanager
    def adding_at_once(self) -> Iterator[None]:
        """Around a backward pass: one kernel adds the gradients of all the copies it reaches."""
        totals: list[Any] = [copy.grad for copy, _ in self.copies]
        for copy, _ in self.copies:
            copy.grad = None  # so autograd only stores each, with no kernel
        try:
            yield
            terms: list[Any] = [copy.grad for copy, _ in self.copies]
            reached = [index for index, term in enumerate(terms) if term is not None]
            torch._foreach_add_([totals[i] for i in reached], [terms[i] for i in reached])
        finally:
            for (copy, _), total in zip(self.copies, totals, strict=True):
                copy.grad = total

    @cached_property
    def gradients(self) -> list[Tensor]:
        """Each master's gradient on this rank, as a view of its working copy's."""
        pieces: list[Tensor] = []
        for gradient, (_, rows) in zip(self.copy_gradients, self.copies, strict=True):
            pieces += gradient[: sum(rows)].split(rows)
        return self.as_masters(pieces)


def zero_gradients(groups: list[ParamGroup]) -> None:
    """In one call, since the GPU may be waiting for it."""
    if gradients := [gradient for group in groups for gradient in group.copy_gradients]:
        torch._foreach_zero_(gradients)
