"""Other libraries' files are read by the piece, and their work grows only with the layers."""

import os
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mamba2_megatron import save_model
from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.export import export
from mamba2_megatron.interop.pretrained import Pretrained
from mamba2_megatron.model import init
from tests.checkpoint.test_shards import cut
from tests.interop.models import scrambled


@pytest.mark.parametrize(("library", "dtype"), [("hf", torch.bfloat16), ("mamba_ssm", torch.float)])
def test_any_piece_of_any_weight_is_read(tmp_path, library, dtype):
    model, rng = scrambled(pattern="MM").to(dtype), random.Random(0)
    export(model, tmp_path / "out", library=library, dtype=dtype, shard_bytes=20_000, check=False)
    source = Pretrained(tmp_path / "out")
    for name, whole in model.stored_views().items():
        for expected in cut(whole.float(), rng):
            piece = Piece(expected.box, torch.full_like(expected.values, torch.nan))
            source.fill({name: piece})
            assert torch.equal(piece.values, expected.values)
    with pytest.raises(UserError, match=r"needs norm_f.weight with shape \(3,\)"):
        source.fill({"norm_f.weight": Piece.of(torch.ones(3))})


def test_integer_weights_are_refused(tmp_path):
    export(scrambled(pattern="M"), tmp_path / "out", check=False)
    path = tmp_path / "out/model.safetensors"
    save_file({name: t.to(torch.int8) for name, t in load_file(path).items()}, path)
    with pytest.raises(UserError, match="in I8, as a quantized model"):
        Pretrained(path.parent)


@pytest.mark.slow
def test_a_deeper_export_opens_no_more_files_and_walks_the_weights_no_more_often(tmp_path):
    def count(layers):
        model = scrambled(pattern="M" * layers)
        source = save_model(model, tmp_path / f"source{layers}")
        with (
            mock.patch.object(os, "open", wraps=os.open) as opens,
            mock.patch.object(init, "by_parameter", wraps=init.by_parameter) as visits,
        ):
            export(source, tmp_path / f"out{layers}")
        files = sum(str(call.args[0]).endswith(".safetensors") for call in opens.mock_calls)
        return files, sum(len(call.args[0]) for call in visits.mock_calls)

    (files, visits), (deeper_files, deeper_visits) = count(layers=1), count(layers=10)
    assert deeper_files == files > 0
    assert deeper_visits <= 10 * visits
