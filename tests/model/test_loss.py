"""The fused loss against torch's cross-entropy, under any weights and any factor."""

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.model import loss
from mamba2_megatron.model.language_model import LanguageModel
from tests.model.oracle import relative_error
from tests.parallel.jobs import HYBRID, Run


def by_torch(model, tokens, documents, weights):
    logits = model(tokens[:, :-1], documents).flatten(0, 1)
    return F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none") @ weights.flatten()


@pytest.fixture
def batch(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_TOKENS", 50)
    tokens, documents = Run(global_batch=4).batch(0)
    return tokens, documents, torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).relu()


@pytest.mark.parametrize("outer", [lambda x: x, lambda x: -0.3 * x, lambda x: 0 * x, torch.log])
def test_the_gradient_is_right_under_any_factor(batch, outer):
    tokens, documents, weights = batch
    model = LanguageModel(HYBRID).double()
    ours = model.loss(tokens[:, :-1], tokens[:, 1:], weights.double(), documents)
    assert all(p.grad is None for p in model.parameters())
    exact = by_torch(model, tokens, documents, weights.double())
    torch.testing.assert_close(ours, exact)
    found, expected = (torch.autograd.grad(outer(x), [*model.parameters()]) for x in (ours, exact))
    torch.testing.assert_close(found, expected)


def test_it_runs_under_autocast(batch):
    tokens, documents, weights = batch
    model = LanguageModel(HYBRID)
    with torch.autocast("cpu", torch.bfloat16):
        ours = model.loss(tokens[:, :-1], tokens[:, 1:], weights, documents)
    exact = by_torch(model, tokens, documents, weights)
    found, expected = (torch.autograd.grad(x, model.head_weight)[0] for x in (ours, exact))
    assert relative_error(ours, exact) < 1e-2 and relative_error(found, expected) < 5e-2


def test_a_loss_scale_saves_fp16s_small_gradients(batch):
    tokens, documents, weights = batch
    model, weights = LanguageModel(HYBRID), weights * 2**-19
    with torch.autocast("cpu", torch.float16):
        ours = model.loss(tokens[:, :-1], tokens[:, 1:], weights, documents, z_loss=1e-9)
    exact = by_torch(model, tokens, documents, weights)
    found, expected = (torch.autograd.grad(x * 2**16, model.head_weight)[0] for x in (ours, exact))
    assert relative_error(ours, exact) < 1e-3 and relative_error(found, expected) < 1e-2


def test_a_target_of_minus_100_is_ignored_as_in_torch(batch):
    tokens, _, weights = batch
    model, inputs, targets = LanguageModel(HYBRID), tokens[:, :-1], tokens[:, 1:].clone()
    targets[:, ::2] = -100
    ours = model.loss(inputs, targets, weights)
    exact = (F.cross_entropy(model(inputs).mT, targets, reduction="none") * weights).sum()
    found, expected = (torch.autograd.grad(x, model.head_weight)[0] for x in (ours, exact))
    assert relative_error(ours, exact) < 1e-6 and relative_error(found, expected) < 1e-5
    for wrong in -1, HYBRID.vocab_size:
        targets[0, 0] = wrong
        assert model.loss(inputs, targets, torch.ones_like(weights)).isnan()


def test_the_train_step_takes_the_weights_too(batch):
    tokens, documents, weights = batch
    step, model = Run().build(), LanguageModel(HYBRID)
    exact = by_torch(model, tokens, documents, weights / weights.numel())
    exact.backward()
    assert relative_error(step.forward_backward(*batch), exact) < 1e-6
    for name in "embedding.weight", "layers.0.mixer.A_log", "layers.2.mixer.out_proj.weight":
        assert relative_error(step.parameters[name].grad, model.get_parameter(name).grad) < 1e-5


def test_the_z_loss_is_minimised_and_reported_apart(batch):
    tokens, documents, weights = batch
    step, model = Run().build(z_loss=0.1), LanguageModel(HYBRID)
    shares = weights / weights.numel()
    plain = by_torch(model, tokens, documents, shares)
    z_loss = (0.1 * model(tokens[:, :-1], documents).logsumexp(2).square() * shares).sum()
    ours = model.loss(tokens[:, :-1], tokens[:, 1:], shares, documents, z_loss=0.1)
    assert relative_error(ours, plain + z_loss) < 1e-6
    assert relative_error(step.forward_backward(*batch), plain) < 1e-6
    assert step.statistics.as_floats() == {"z_loss": pytest.approx(z_loss.item())}
    found, exact = (torch.autograd.grad(x, model.head_weight)[0] for x in (ours, plain + z_loss))
    assert relative_error(found, exact) < 1e-5
    assert relative_error(step.parameters["embedding.weight"].grad, exact) < 1e-5
    assert step.total_loss(tokens, documents) == Run().build().total_loss(tokens, documents)
