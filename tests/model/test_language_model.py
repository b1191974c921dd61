import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.model.language_model import LanguageModel
from tests.model import oracle
from tests.parallel.jobs import HYBRID, Run, wake_the_state


def woken(config):
    model = LanguageModel(config)
    model.load_stored(wake_the_state)
    return model


@pytest.mark.parametrize("seed", range(10))
def test_a_random_hybrid_is_its_definition(seed):
    choose = random.Random(seed).choice
    config = replace(
        HYBRID,
        pattern="".join(random.Random(seed).sample("MM*-", 4)),
        n_groups=choose([1, 2, 8]),
        d_conv=choose([2, 4]),
        attn_kv_heads=choose([1, 2, 4]),
        attn_conv=choose([0, 4]),
        rotary_fraction=[0, 0.5, 1][seed % 3],
        mlp=choose(["swiglu", "relu2"]),
        tie_embeddings=choose([True, False]),
    )
    tokens, documents = Run(seq_len=choose([5, 70]), global_batch=5, packed=seed % 2).batch(seed)
    model = woken(config).double()
    expected = oracle.logits(config, model.stored_views(), tokens[:, :-1], documents)
    assert oracle.relative_error(model(tokens[:, :-1], documents), expected) < 1e-10


def test_changing_one_document_does_not_move_the_next():
    model, documents = woken(HYBRID), torch.tensor([[0] * 13 + [1] * 51])
    tokens = Run(seq_len=64).batch(0)[0][:1, :-1]
    changed = torch.where(documents == 0, (tokens + 1) % HYBRID.vocab_size, tokens)
    assert torch.equal(model(tokens, documents)[:, 13:], model(changed, documents)[:, 13:])
    assert not torch.allclose(model(tokens)[:, 13:], model(changed)[:, 13:], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 4])
def test_transformers_computes_the_same_logits_from_our_state_dict(groups):
    transformers = pytest.importorskip("transformers", minversion="5.23")
    config = replace(HYBRID, pattern="MM", n_groups=groups, tie_embeddings=False)
    ours = woken(config)
    theirs = transformers.Mamba2ForCausalLM(
        transformers.Mamba2Config(
            vocab_size=config.vocab_size,
            hidden_size=config.d_model,
            num_hidden_layers=2,
            num_heads=config.ssd_heads,
            head_dim=config.head_dim,
            state_size=config.d_state,
            n_groups=groups,
            chunk_size=16,
        )
    )
    state = {
        name if name.startswith("lm_head") else f"backbone.{name}": tensor
        for name, tensor in ours.state_dict().items()
    }
    state["backbone.embeddings.weight"] = state.pop("backbone.embedding.weight")
    theirs.load_state_dict(state)
    tokens = Run(seq_len=70).batch(0)[0]
    torch.testing.assert_close(ours(tokens), theirs.eval()(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_it_compiles_as_one_graph_at_two_lengths(device):
    model = woken(replace(HYBRID, pattern="M*", d_model=128, head_dim=64, d_state=128)).to(device)
    in_bf16 = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
    # This back end traces both passes as the default one does, and needs no C++ compiler.
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (128, 192):
        tokens = Run(seq_len=length).batch(0)[0][:2].to(device)

        def gradients(module, tokens=tokens):
            with in_bf16:
                logits = module(tokens[:, :-1])
            loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
            return torch.autograd.grad(loss, list(model.parameters()))

        for ours, eager in zip(gradients(compiled), gradients(model), strict=True):
            assert oracle.relative_error(ours, eager) < (0.1 if device == "cuda" else 1e-4)


def test_initial_weights_are_in_the_papers_ranges():
    config = replace(HYBRID, pattern="MMMM", d_model=256, head_dim=2, vocab_size=512)
    weights = LanguageModel(config).stored_views()
    mixer = {name.partition("0.mixer.")[2]: t for name, t in weights.items()}
    rates, steps = mixer["A_log"].exp(), F.softplus(mixer["dt_bias"])
    assert 1 <= rates.min() < 1.5 and 15.5 < rates.max() <= 16 and 7.5 < rates.median() < 9.5
    assert 0.001 <= steps.min() < 0.0012 and 0.09 < steps.max() <= 0.1
    assert 0.007 < steps.median() < 0.014
    assert (mixer["D"] == 1).all() and (mixer["norm.weight"] == 1).all()
    assert weights["embedding.weight"].std() == pytest.approx(0.02, rel=0.01)
    assert mixer["in_proj.weight.z"].max() == pytest.approx(256**-0.5, rel=0.001)
    assert mixer["out_proj.weight"].max() == pytest.approx(512**-0.5 / 2, rel=0.001)
    assert mixer["conv1d.weight.x"].max() == pytest.approx(0.5, rel=0.01)


def test_each_tensor_has_its_own_random_stream_which_only_the_seed_changes():
    torch.manual_seed(1)
    first = LanguageModel(HYBRID, seed=3).stored_views()
    torch.manual_seed(2)
    torch.testing.assert_close(LanguageModel(HYBRID, seed=3).stored_views(), first, rtol=0, atol=0)
    z = "layers.0.mixer.in_proj.weight.z"
    assert not torch.equal(first[z], LanguageModel(HYBRID, seed=4).stored_views()[z])
    assert not torch.equal(first[z], first["layers.0.mixer.in_proj.weight.x"])
    assert not torch.equal(first[z], first["layers.3.mixer.in_proj.weight.z"])
