"""Reading parts of the tensors in a safetensors file.

safetensors' own reader maps the file. All that was read then counts as the process's memory until
the file is closed, and a fault of the file system is a SIGBUS, which cannot be retried.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.open_folder import OpenFolder

LENGTH_BYTES = 8  # the file starts with its header's length


class StoredTensor(NamedTuple):
    folder: OpenFolder
    file: str
    start: int  # in bytes
    dtype: torch.dtype
    shape: Sequence[int]

    def read_into(self, offset: Sequence[int], target: Tensor) -> None:
        """Overwrite `target` with the part that starts at `offset`, and has the target's shape."""
        if target.numel() == 0:
            return
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        first = sum(index * stride for index, stride in zip(offset, strides, strict=True))
        # The values from the part's first to its last, with any other columns between its rows.
        span = 1 + sum((n - 1) * stride for n, stride in zip(target.shape, strides, strict=True))
        is_direct = (
            span == target.numel()
            and target.is_cpu
            and target.dtype == self.dtype
            and target.is_contiguous()
        )
        values = target.view(-1) if is_direct else torch.empty(span, dtype=self.dtype, device="cpu")
        start = self.start + first * self.dtype.itemsize
        self.folder.read_into(self.file, start, values.view(torch.uint8).numpy().data)
        if not is_direct:
            target.copy_(values.as_strided(target.shape, strides))


def read_header(folder: OpenFolder, file: str) -> tuple[dict[str, Any], int]:
    """The header, and the byte from which its `data_offsets` count."""
    length = int.from_bytes(folder.read(file, 0, LENGTH_BYTES), "little")
    return json.loads(folder.read(file, LENGTH_BYTES, length)), LENGTH_BYTES + length
