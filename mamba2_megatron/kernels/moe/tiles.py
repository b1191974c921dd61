"""How the experts' matmuls are cut into tiles, and the pieces that their kernels share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mamba2_megatron.kernels.annotations import Block, Int, Pointer, Tiles
from mamba2_megatron.kernels.ssd import tiles as cards


class Tiling(NamedTuple):
    """Of a product: one program's share of it, and how much of the summed side it takes a step."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # at most, for a thread

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# For bf16 on Hopper. The weights' gradients have short sums and much to store, so two programs
# share a multiprocessor: one multiplies while the other stores.
FOR_ROWS = Tiling(128, 256, 64, 8, 4)
FOR_WEIGHTS = Tiling(128, 128, 64, 8, 3, registers=128)
PORTABLE = Tiling(128, 128, 32, 8, 3)
SMALL = Tiling(32, 64, 64, 4, 3)


def tiles_for(rows: Tensor, experts: int, tuned: Tiling = FOR_ROWS) -> Tiling:
    """For experts that have these `rows` among them. Generation gives each only a few."""
    if rows.dtype == torch.float32 or len(rows) <= SMALL.rows * experts:
        return SMALL
    return tuned if cards.is_tuned(rows) else PORTABLE


def stack_of(matrices: Tensor, block: tuple[int, int, int]) -> TensorDescriptor | Tensor:
    """For `load_block`: a descriptor of a contiguous stack, if the card and its alignment allow."""
    is_aligned = matrices.data_ptr() % 16 == matrices.shape[2] * matrices.element_size() % 16 == 0
    if cards.capability(matrices.device) >= 90 and is_aligned:
        _, rows, columns = shape = [*matrices.shape]
        return TensorDescriptor(matrices, shape, [rows * columns, columns, 1], [*block])
    return matrices


@triton.jit
def load_block(
    stack: Tiles, first: Int, row: Int, column: Int, rows: Int, COLUMNS: tl.constexpr,
    COUNT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> Block:  # fmt: skip
    """The same tile of COUNT matrices, each below the last. What lies outside a matrix is zero."""
    if isinstance(stack, tl.tensor_descriptor):
        block = stack.load([first, row, column]).reshape(COUNT * BLOCK_R, BLOCK_C)
    else:
        line = tl.arange(0, COUNT * BLOCK_R)[:, None]
        r = row + line % BLOCK_R
        c = column + tl.arange(0, BLOCK_C)[None, :]
        at = ((first + line // BLOCK_R).to(tl.int64) * rows + r) * COLUMNS + c
        block = tl.load(stack + at, (r >= 0) & (r < rows) & (c < COLUMNS), 0.0)
    return block


@triton.jit
def load_rows(starts: Block, column: Int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    """BLOCK columns of the rows that begin at the addresses `starts` (n, 1)."""
    columns = column + tl.arange(0, BLOCK)[None, :]
    if WIDTH % BLOCK == 0:
        block = tl.load(starts + columns)
    else:
        block = tl.load(starts + columns, columns < WIDTH, 0.0)
    return block


@triton.jit
def find_tile(
    Ends: Pointer, E: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[Int, Int, Int, Int]:  # fmt: skip
    """This program's expert, its first row, the end of the expert's rows, and its first column.

    No tile spans two experts. The grid allows for any routing, and a spare program gets no row.
    """
    across = tl.cdiv(WIDTH, BLOCK_C)
    tile = tl.program_id(0) // across
    experts = tl.arange(0, triton.next_power_of_2(E))
    ends = tl.load(Ends + experts, experts < E, 0)
    starts = tl.load(Ends + experts - 1, (experts > 0) & (experts < E), 0)
    tiles = tl.cdiv(ends - starts, BLOCK_R)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_ours = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(is_ours, experts, 0))
    first = tl.sum(tl.where(is_ours, starts + within * BLOCK_R, 0))
    return expert, first, tl.sum(tl.where(is_ours, ends, 0)), tl.program_id(0) % across * BLOCK_C


@triton.jit
def find_tokens(
    Tokens: Pointer, ChoiceOfRow: Pointer, first: Int, end: Int, K: tl.constexpr, D: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tuple[Block, Block, Block]:  # fmt: skip
    """A tile's rows (BLOCK_R, 1), their choices, and their tokens' addresses in `Tokens` (T, D)."""
    row = first + tl.arange(0, BLOCK_R)[:, None]
    choice = tl.load(ChoiceOfRow + row, row < end, 0)
    return row, choice, Tokens + (choice // K).to(tl.int64) * D


@triton.jit
def halves(tile: Block) -> tuple[Block, Block]:
    """The left and the right. On the tensor cores' layout, no value changes its thread."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def dot(a: Block, b: Block, accumulator: Block) -> Block:
    # Three tf32 products make one of fp32 accuracy. 16-bit operands ignore the setting.
    return tl.dot(a, b, accumulator, input_precision="tf32x3")
