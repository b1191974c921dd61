"""Launches that were done once, kept so that they can be done again on other tensors."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

SCRATCH_ALIGNMENT = 512  # bytes, as from torch's allocator


class Launch:
    """`kernel[(programs,)](*arguments, **options)`, yet to be done."""

    def __init__(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        named = [options.pop(name) for name in kernel.arg_names[len(arguments) :]]
        self.kernel = kernel
        self.grid = programs, 1, 1
        self.arguments = *arguments, *named  # a compiled kernel takes them only by position
        # Triton 3.9 warns that 3.10 will stop fusing multiplies and adds unless it is asked to.
        self.options = {"enable_fp_fusion": True, **options}


class UnknownTensorError(Exception):
    """A kernel was given a tensor that a later call could not find."""


class _View(NamedTuple):
    """A kernel's tensor, by where it lies in one of a call's tensors."""

    within: int  # which of them. All the scratch is one more, at the end.
    offset: int  # in bytes
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        whole = tensors[self.within]
        start = whole.storage_offset() * whole.element_size() + self.offset
        view = whole.new_empty(0, dtype=self.dtype)
        storage = whole.untyped_storage()
        return view.set_(storage, start // self.dtype.itemsize, self.shape, self.strides)


class _Address(int):
    """All that a compiled kernel needs of a tensor, as a pointer or as a descriptor's base."""

    data_ptr = int.__int__


class _Arguments:
    """A kernel's arguments, with numbered gaps where its tensors go."""

    def __init__(self, values: Sequence[Any], number: Callable[[Tensor], int]) -> None:
        self.fixed: list[Any] = [None] * len(values)
        self.pointers: list[tuple[int, int]] = []
        self.descriptors: list[tuple[int, int, type, dict[str, Any]]] = []
        self.tuples: list[tuple[int, type, _Arguments]] = []
        for position, value in enumerate(values):
            if isinstance(value, Tensor):
                self.pointers.append((position, number(value)))
            elif isinstance(value, tuple):
                self.tuples.append((position, type(value), _Arguments(value, number)))
            elif is_dataclass(value):  # Triton's TensorDescriptor
                fields = dict(vars(value))
                self.descriptors.append((position, number(fields.pop("base")), type(value), fields))
            else:
                self.fixed[position] = value

    def fill(self, views: Sequence[Tensor | _Address]) -> list[Any]:
        values = self.fixed.copy()
        for position, number in self.pointers:
            values[position] = views[number]
        for position, number, kind, fields in self.descriptors:
            # Not through __init__, whose slow checks this layout has passed.
            descriptor: Any = object.__new__(kind)
            descriptor.__dict__ = {"base": views[number], **fields}
            values[position] = descriptor
        for position, kind, members in self.tuples:
            values[position] = tuple.__new__(kind, members.fill(views))
        return values


class Plan:
    """Launches that were done once, ready for other tensors. It keeps none of them alive."""

    def __init__(
        self, done: Sequence[tuple[Launch, Any]], tensors: list[Tensor], scratch: list[Tensor]
    ) -> None:
        """`done` pairs each launch with its binary, or with None in Triton's interpreter."""
        places = [(t, within, 0) for within, t in enumerate(tensors)]
        self._scratch_bytes = 0
        for t in scratch:
            places.append((t, len(tensors), self._scratch_bytes))
            self._scratch_bytes += t.nbytes + -t.nbytes % SCRATCH_ALIGNMENT

        numbers: dict[_View, int] = {}

        def number(t: Tensor) -> int:
            return numbers.setdefault(_find(t, places), len(numbers))

        self._compiled = tensors[0].is_cuda and all(binary is not None for _, binary in done)
        self._launches = [
            (
                binary[launch.grid]
                if self._compiled
                else partial(launch.kernel[launch.grid], **launch.options),
                _Arguments(launch.arguments, number),
            )
            for launch, binary in done
        ]
        self._views = list(numbers)
        if self._compiled:
            from triton.runtime import driver  # a CPU's install may lack Triton

            self._current_stream = driver.active.get_current_stream

    def launch(self, tensors: list[Tensor]) -> None:
        if self._scratch_bytes:
            tensors = [*tensors, tensors[0].new_empty(self._scratch_bytes, dtype=torch.uint8)]
        if self._compiled:
            stream = self._current_stream(tensors[0].get_device())  # or each launch would ask
            for start, values in _at_addresses(self, tuple(map(Tensor.data_ptr, tensors))):
                start(*values, stream=stream)
        else:
            for start, values in self._filled([view.of(tensors) for view in self._views]):
                start(*values)

    def _filled(self, views: Sequence[Tensor | _Address]) -> list[tuple[Any, list[Any]]]:
        return [(start, arguments.fill(views)) for start, arguments in self._launches]


@lru_cache(maxsize=1024)
def _at_addresses(plan: Plan, starts: tuple[int, ...]) -> list[tuple[Any, list[Any]]]:
    """Cached, because torch's allocator gives a loop's tensors the same addresses at each turn."""
    return plan._filled([_Address(starts[view.within] + view.offset) for view in plan._views])


def _find(t: Tensor, places: Sequence[tuple[Tensor, int, int]]) -> _View:
    """A view of memory that several arguments share could belong to any of them next time."""
    found = [place for place in places if place[0] is t]
    found = found or [p for p in places if p[0].untyped_storage() is t.untyped_storage()]
    if len(found) != 1:
        raise UnknownTensorError
    whole, within, start = found[0]
    return _View(within, start + t.data_ptr() - whole.data_ptr(), t.dtype, t.shape, t.stride())
