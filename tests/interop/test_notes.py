"""Frozen copies of mamba2_megatron.json, from exports of one run. They are never modified."""

import shutil
from pathlib import Path

import pytest

from mamba2_megatron import load_model
from mamba2_megatron.interop.load import data_settings, open_source
from mamba2_megatron.interop.pretrained import NOTE
from mamba2_megatron.training.data_order import final_mixture
from tests.interop.models import assert_same_model, scrambled


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_an_exports_note_is_read(exported, version):
    model = scrambled(pattern="M*", attn_kv_heads=4)
    folder = exported(model, check=False, model_class="Bamba")  # as those exports were
    shutil.copy(Path(__file__).parent / f"notes/version_{version}.json", folder / NOTE)
    assert_same_model(load_model(folder), model)  # without the fillers
    source = open_source(folder)
    assert data_settings(source).seq_len == 32
    mixture = final_mixture(source)
    assert mixture is None if version == 1 else mixture.cursors[0].position == 8
