"""Against the library itself, wherever it is installed."""

import inspect

import pytest
import torch

from mamba2_megatron import Mamba2, load_model
from mamba2_megatron.interop.export import export
from tests.interop.models import random_tokens, scrambled
from tests.interop.untuned import untuned_mamba_ssm
from tests.model.oracle import relative_error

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
@untuned_mamba_ssm()
def test_it_computes_the_same_function_from_our_export(exported):
    sizes = dict(d_model=256, head_dim=64, d_state=128, attn_head_dim=64, n_groups=2)
    # Its rotary positions need flash-attn.
    ours = scrambled(pattern="M-*-", attn_conv=4, rotary_fraction=0.0, **sizes).bfloat16().float()
    folder, tokens = exported(ours, library="mamba_ssm"), random_tokens(2, 600)
    theirs = mamba_ssm.MambaLMHeadModel.from_pretrained(str(folder), "cuda", torch.bfloat16)
    found, expected = theirs(tokens.cuda()).logits.cpu(), ours(tokens)
    assert (found - expected).norm() / expected.norm() < 0.03


def test_the_drop_in_takes_its_arguments_in_its_order_with_its_defaults():
    for method in "__init__", "forward", "step", "allocate_inference_cache":
        ours, theirs = (
            [
                (p.name, p.default)
                for p in inspect.signature(getattr(layer, method)).parameters.values()
                if p.kind == p.POSITIONAL_OR_KEYWORD
            ]
            for layer in (Mamba2, mamba_ssm.Mamba2)
        )
        assert ours == theirs


@pytest.mark.parametrize("options", [{}, dict(bias=True, conv_bias=False, ngroups=2)])
def test_the_drop_in_has_its_parameters_in_its_order(options):
    ours, theirs = (
        [
            (name, p.shape, p.dtype, hasattr(p, "_no_weight_decay"))
            for name, p in layer(64, dtype=torch.bfloat16, **options).named_parameters()
        ]
        for layer in (Mamba2, mamba_ssm.Mamba2)
    )
    assert ours == theirs


@pytest.mark.gpu
@untuned_mamba_ssm()
@pytest.mark.parametrize("packed", [False, True])
def test_the_drop_in_gives_its_outputs_and_gradients(packed):
    """Both are in bf16, so each is measured against the fp64 result."""
    torch.manual_seed(0)
    theirs = mamba_ssm.Mamba2(256, ngroups=2, device="cuda", dtype=torch.bfloat16)
    ours, exact = Mamba2(256, ngroups=2).to("cuda", torch.bfloat16), Mamba2(256, ngroups=2).double()
    u, dy = torch.randn(2, 2, 600, 256).bfloat16()
    seq_idx = (torch.arange(600) // 170).int().repeat(2, 1)

    def results(layer):
        layer.load_state_dict(theirs.state_dict())
        like = layer.in_proj.weight
        x = u.to(like).requires_grad_()
        y = layer(x, seq_idx=seq_idx.to(like.device) if packed else None)
        return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy.to(like))]

    for our, their, truth in zip(*map(results, (ours, theirs, exact)), strict=True):
        assert relative_error(their, truth) < 0.05
        assert relative_error(our, truth) < max(2 * relative_error(their, truth), 0.01)


@pytest.mark.gpu
@untuned_mamba_ssm()
@pytest.mark.parametrize("graphs", [False, True])
def test_its_model_generates_the_same_with_the_drop_in(graphs):
    torch.manual_seed(0)
    settings = dict(layer="Mamba2", ngroups=2)
    config = mamba_ssm.models.config_mamba.MambaConfig(256, 0, 2, 256, ssm_cfg=settings)
    model = mamba_ssm.MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16)
    tokens = random_tokens(2, 160).cuda() % 256
    with torch.no_grad():
        expected = model(tokens).logits[:, 139:-1]
    for index, block in enumerate(model.backbone.layers):
        ours = Mamba2(256, ngroups=2, layer_idx=index, device="cuda", dtype=torch.bfloat16)
        ours.load_state_dict(block.mixer.state_dict())
        block.mixer = ours
    forced = dict(teacher_outputs=tokens, return_dict_in_generate=True, output_scores=True)
    found = model.generate(tokens[:, :140], max_length=160, cg=graphs, **forced).scores
    assert relative_error(torch.stack(found, dim=1), expected.cpu().double()) < 0.03
