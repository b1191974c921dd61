"""The mixture-of-experts layer on one process. transformers' layers are the oracles."""

from dataclasses import replace

import pytest
import torch

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.decoder import Decoder
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.sequence import SequenceContext

D, EXPERTS, K, WIDTH, SHARED = 24, 6, 3, 10, 14


def layer(mlp, **settings):
    moe = MoeConfig(EXPERTS, K, WIDTH, SHARED, **settings)
    model = LanguageModel(ModelConfig(pattern="E", d_model=D, mlp=mlp, moe=moe))
    return model.layers[0].mixer


def inputs():
    return torch.randn(3, 17, D, generator=torch.Generator().manual_seed(0), requires_grad=True)


def assert_same_function(ours, theirs):
    """`theirs` computes with the very parameters of `ours`."""
    u = inputs()
    leaves = [u, *ours.parameters()]
    results = []
    for y in ours(u, SequenceContext()).update, theirs(u):
        results.append([y, *torch.autograd.grad(y.sin().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("latent", [None, 8])
def test_the_sigmoid_router_and_squared_relu_experts_are_nemotrons(latent):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHMoE

    ours = layer("relu2", routed_scale=2.5, latent_width=latent)
    ours.router.expert_bias.copy_(torch.linspace(-0.2, 0.2, EXPERTS))
    config = NemotronHConfig(
        hidden_size=D,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=K,
        moe_intermediate_size=WIDTH,
        moe_shared_expert_intermediate_size=SHARED,
        moe_latent_size=latent,
        routed_scaling_factor=2.5,
    )
    theirs = NemotronHMoE(config)
    weights = {
        "gate.weight": ours.router.weight,
        "gate.e_score_correction_bias": ours.router.expert_bias,
        "experts.up_proj": ours.experts.in_proj,
        "experts.down_proj": ours.experts.out_proj,
        "shared_experts.up_proj.weight": ours.shared.in_proj.weight,
        "shared_experts.down_proj.weight": ours.shared.out_proj.weight,
    }
    if latent:
        weights["fc1_latent_proj.weight"] = ours.latent_in.weight
        weights["fc2_latent_proj.weight"] = ours.latent_out.weight
    assert_same_function(
        ours, lambda u: torch.func.functional_call(theirs, weights, u, strict=True)
    )


@pytest.mark.slow
def test_the_softmax_router_swiglu_experts_and_balance_loss_are_granites():
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite

    ours = layer("swiglu", router="softmax", aux_loss_coeff=0.5)
    config = granite.GraniteMoeHybridConfig(
        hidden_size=D,
        num_local_experts=EXPERTS,
        num_experts_per_tok=K,
        intermediate_size=WIDTH,
        mamba_n_heads=2,
    )
    routed = granite.GraniteMoeHybridMoE(config)
    weights = {
        "router.weight": ours.router.weight,
        "experts.gate_up_proj": ours.experts.in_proj.flatten(1, 2),
        "experts.down_proj": ours.experts.out_proj,
    }
    assert_same_function(
        ours,
        lambda u: (
            torch.func.functional_call(routed, weights, u, strict=True) + ours.shared(u, None)
        ),
    )

    # Theirs is of one batch, with an f that sums to k. Ours is of each sequence, and sums to 1.
    u = inputs()
    by_sequence = [
        granite.load_balancing_loss_func((row @ ours.router.weight.T,), EXPERTS, K) for row in u
    ]
    results = []
    for loss in ours(u, SequenceContext()).aux_loss.mean(), 0.5 * sum(by_sequence) / len(u) / K:
        results.append([loss, *torch.autograd.grad(loss, [u, ours.router.weight])])
    torch.testing.assert_close(*results)


def test_the_bias_moves_towards_an_even_load_and_the_load_counts_the_choices():
    ours = layer("relu2", bias_update_rate=0.25)
    ours.router.expert_bias.copy_(torch.tensor([9.0, 9, 0, 0, 0, -9]))
    load = ours(inputs(), SequenceContext()).statistics["load"] / (3 * 17)
    assert load[[0, 1, 5]].tolist() == [2, 2, 0] and load.mean() == pytest.approx(1)
    moved = ours.update_state({"load": torch.tensor([2, 1.001, 1 + 2e-7, 1 - 2e-7, 0.999, 0])})
    assert moved["router.expert_bias"].tolist() == [8.75, 8.75, 0, 0, 0.25, -8.75]


def test_the_multiply_adds_are_those_of_the_chosen_experts():
    moe = MoeConfig(EXPERTS, EXPERTS, WIDTH, SHARED, latent_width=8)
    config = ModelConfig(pattern="E", d_model=D, moe=moe)
    weights = sum(p.numel() for p in LanguageModel(config).layers[0].mixer.parameters())
    assert config.kinds["E"].multiply_adds(1) == weights
    fewer = replace(config, moe=replace(moe, top_k=EXPERTS - 1))
    assert fewer.kinds["E"].multiply_adds(1) == weights - 3 * WIDTH * 8


def test_decoding_gives_the_logits_of_the_whole_sequence():
    model = LanguageModel(load_config(["model=tiny_moe"]).model)
    tokens = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))
    decoder = Decoder(model, 2, 16)
    decoder.prefill(tokens[:, :-1].tolist())
    torch.testing.assert_close(decoder.step(tokens[:, -1]), model(tokens)[:, -1].detach())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"router": "Sigmoid"}, "Choose sigmoid or softmax"),
        ({"top_k": 9}, "experts is only 8"),
        ({"top_k": 1}, "would learn nothing"),
        ({"expert_width": 0}, "expert_width is 0. It must be above zero"),
        ({"aux_loss_coeff": float("nan")}, "zero or more"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(pattern="E", moe=MoeConfig(**settings)).check()
