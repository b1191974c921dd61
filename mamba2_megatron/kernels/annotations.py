"""Names for what Triton kernels take. To the compiler they are all one type."""

from typing import TypeAlias

import triton.language as tl

Pointer: TypeAlias = tl.tensor  # None if the tensor is optional and absent
Pointers: TypeAlias = tl.tensor  # a tuple of them
Tiles: TypeAlias = tl.tensor  # a tensor that is read or written in whole tiles
Shared: TypeAlias = tl.tensor  # a buffer in shared memory, which only Gluon can name
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor  # values held by the program
