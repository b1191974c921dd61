"""Against the library itself, wherever it is installed."""

import sys

import pytest
import torch

from mamba2_megatron import load_model
from mamba2_megatron.interop.export import export
from tests.interop.models import random_tokens, scrambled

mamba_ssm = pytest.importorskip("mamba_ssm")


def test_what_it_saved_comes_in_and_goes_back(tmp_path):
    attention = dict(num_heads=4, num_heads_kv=2, d_conv=4, causal=True)
    config = mamba_ssm.models.config_mamba.MambaConfig(
        d_model=32,
        d_intermediate=100,
        n_layer=2,
        vocab_size=257,
        ssm_cfg=dict(layer="Mamba2", headdim=8, d_state=8, ngroups=2),
        attn_layer_idx=[1],
        attn_cfg=attention | dict(qkv_proj_bias=False, out_proj_bias=False),
    )
    theirs = mamba_ssm.MambaLMHeadModel(config)
    theirs.save_pretrained(tmp_path / "in")
    ours = load_model(tmp_path / "in")
    assert (ours.config.pattern, ours.config.vocab_size, ours.config.d_mlp) == ("M-*-", 264, 128)
    export(tmp_path / "in", tmp_path / "out", library="mamba_ssm")
    again = mamba_ssm.MambaLMHeadModel.from_pretrained(str(tmp_path / "out"))
    torch.testing.assert_close(again.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@torch.no_grad()
def test_it_computes_the_same_function_from_our_export(exported, monkeypatch):
    from triton.runtime import Autotuner

    # Tuning its kernels would take a minute.
    for name in [name for name in sys.modules if name.startswith("mamba_ssm.ops.triton.")]:
        for kernel in vars(sys.modules[name]).values():
            if isinstance(kernel, Autotuner) and "mamba3" not in name:
                monkeypatch.setattr(kernel, "configs", kernel.configs[-1:])
    sizes = dict(d_model=256, head_dim=64, d_state=128, attn_head_dim=64, n_groups=2)
    # Its rotary positions need flash-attn.
    ours = scrambled(pattern="M-*-", attn_conv=4, rotary_fraction=0.0, **sizes).bfloat16().float()
    folder, tokens = exported(ours, library="mamba_ssm"), random_tokens(2, 600)
    theirs = mamba_ssm.MambaLMHeadModel.from_pretrained(str(folder), "cuda", torch.bfloat16)
    found, expected = theirs(tokens.cuda()).logits.cpu(), ours(tokens)
    assert (found - expected).norm() / expected.norm() < 0.03
