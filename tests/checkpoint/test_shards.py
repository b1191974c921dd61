import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

from mamba2_megatron.checkpoint.shards import Box, Piece, ShardedTensors, write_shard
from mamba2_megatron.errors import UserError


def cut(whole, rng):
    """A random grid of pieces, some of them empty."""
    spans = []
    for size in whole.shape:
        edges = sorted([0, size, *(rng.randint(0, size) for _ in range(rng.randint(0, 3)))])
        spans.append(list(itertools.pairwise(edges)))
    for cell in itertools.product(*spans):
        values = whole[tuple(slice(*span) for span in cell)].contiguous()
        offset = tuple(start for start, _ in cell)
        yield Piece(Box(tuple(whole.shape), offset, tuple(values.shape)), values)


def write(folder, pieces):
    pieces = [piece for piece in pieces if piece.values.numel()]
    for number, piece in enumerate(pieces):
        write_shard(folder / str(number), {"w": piece})
    return [folder / str(number) for number in range(len(pieces))]


@pytest.mark.parametrize("seed", range(20))
def test_any_cut_loads_into_any_other(tmp_path, seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    stored = ShardedTensors(write(tmp_path, cut(whole, rng)))
    assert torch.equal(stored.read("w"), whole)
    for expected in cut(whole, rng):
        piece = Piece(expected.box, torch.full_like(expected.values, torch.nan))
        stored.fill({"w": piece})
        assert torch.equal(piece.values, expected.values)


def test_safetensors_itself_reads_a_shard(tmp_path):
    tensors = {"a": torch.arange(6.0).view(2, 3), "b/é": torch.tensor([-0.5])}
    write_shard(tmp_path / "shard", {name: Piece.of(t) for name, t in tensors.items()})
    torch.testing.assert_close(load_file(tmp_path / "shard"), tensors, rtol=0, atol=0)


def test_a_hole_or_another_shape_is_refused(tmp_path):
    stored = ShardedTensors(write(tmp_path, [Piece(Box((4,), (0,), (3,)), torch.ones(3))]))
    with pytest.raises(UserError, match="each value of w"):
        stored.read("w")
    with pytest.raises(UserError, match=r"w with shape \(3,\), and the checkpoint has \(4,\)"):
        stored.fill({"w": Piece.of(torch.ones(3))})
