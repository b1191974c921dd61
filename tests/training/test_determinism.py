import logging

import pytest

from mamba2_megatron.config.load import load_config
from mamba2_megatron.training.determinism import wants_determinism

LONG = "model=hybrid_8b", "data.seq_len=131072"


@pytest.mark.parametrize(
    ("overrides", "device", "expected", "is_told"),
    [
        (["model=mamba2_130m"], "cuda", False, False),  # it repeats in any case
        (["model=mamba2_mlp_attn_2_7b"], "cuda", True, False),
        (["model=mamba2_mlp_attn_2_7b", "train.deterministic=false"], "cuda", False, False),
        (LONG, "cuda", False, True),
        (LONG, "cpu", False, False),
        ([*LONG, "train.deterministic=true"], "cuda", True, False),
    ],
)
def test_a_run_repeats_by_default_where_that_is_cheap_and_says_so_where_not(
    caplog, overrides, device, expected, is_told
):
    config = load_config(list(overrides))
    with caplog.at_level(logging.INFO, "mamba2_megatron"):
        assert wants_determinism(config, device) == expected
    assert ("train.deterministic=true" in caplog.text) == is_told
