"""Granite's multipliers, and an inner width that is no multiple of the model's."""

from dataclasses import replace

import pytest
import torch

from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import param_specs
from tests.generation.test_decoder import decoded_and_expected
from tests.interop.models import random_tokens, scrambled
from tests.model import oracle
from tests.model.test_step import Operations
from tests.parallel.jobs import HYBRID, Run, join, train, wake_the_state

MULTIPLIERS = dict(
    embedding_multiplier=0.3, residual_multiplier=0.22, attention_multiplier=0.9, logits_scaling=6.0
)
SETTINGS = dict(MULTIPLIERS, mamba_heads=6)


@pytest.mark.slow
def test_a_training_step_follows_the_definition():
    """The embedding is small enough here that the norms' epsilon matters."""
    run = Run(replace(HYBRID, **SETTINGS), seq_len=8, global_batch=4)
    weights = {part.name: wake_the_state(part) for part in param_specs(run.model)}
    loss, gradients = oracle.loss_and_gradients(run.model, weights, *run.batch(0))
    report = train(run)
    assert report["loss"][0] == pytest.approx(loss.item(), rel=1e-6)
    for name, gradient in join(run.model, [report["gradients"]]).items():
        assert oracle.relative_error(gradient, gradients[name]) < 1e-4, name


@pytest.mark.parametrize("tied", [True, False])
def test_logits_and_decoding_follow_the_definition(tied):
    model = scrambled(pattern="M*-", tie_embeddings=tied, **SETTINGS).double()

    def definition(tokens):
        return oracle.logits(model.config, model.stored_views(), tokens)

    torch.testing.assert_close(model(random_tokens(1, 5)), definition(random_tokens(1, 5)))
    torch.testing.assert_close(*decoded_and_expected(model, [4], 3, oracle=definition))


def test_the_multipliers_add_no_pass_over_an_activation():
    def passes(config):
        model, tokens = LanguageModel(config).bfloat16(), random_tokens(3, 7, vocab_size=99)
        with Operations() as operations:
            model.loss(tokens, tokens, torch.ones(3, 7)).backward()
        seen = operations.seen.items()
        return sum(n for (op, shape), n in seen if shape[:2] == (3, 7) and "empty" not in op)

    assert passes(replace(HYBRID, **MULTIPLIERS)) == passes(HYBRID)


@pytest.mark.slow
def test_expand_is_refused_beside_mamba_heads():
    assert load_config(["model.mamba_heads=6"]).model.d_inner == 6 * 16
    with pytest.raises(UserError, match=r"model\.expand has no effect, because model\.mamba_heads"):
        load_config(["model.mamba_heads=6", "model.expand=3"])
