import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mamba2_megatron.config.ablation import FEATURE_MAPS, HEAD_PATTERNS, AblationConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.model import init
from mamba2_megatron.model.feature_maps import FeatureMap
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.layers.ablated import AblatedMixer
from mamba2_megatron.model.sequence import SequenceContext
from mamba2_megatron.model.size import layer_flops
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.param_spec import by_parameter
from mamba2_megatron.parallel.tensor import NO_TENSOR_PARALLEL
from tests.model.ablation import oracle
from tests.model.oracle import relative_error
from tests.parallel.jobs import wake_the_state

DOCUMENTS = [9, 71]  # the second crosses a chunk's edge
SMALL = ModelConfig("M", vocab_size=16, d_model=16, d_state=16, head_dim=8)


def variant(n_groups=1, base=SMALL, **settings):
    return replace(base, n_groups=n_groups, ablation=AblationConfig(horizon=300, **settings))


def build(config, recompute=False):
    """The layer, and its weights under their stored names."""
    layer, generator = (
        AblatedMixer(config, ComputeConfig(recompute="selective" if recompute else "none")),
        torch.Generator().manual_seed(0),
    )
    weights = {part.name: wake_the_state(part) for part in layer.param_specs}
    for name in weights.keys() & {"features.weight", "features.bias"}:
        weights[name] += 0.3 * torch.randn(weights[name].shape, generator=generator)
    init.assemble(layer, layer.param_specs, NO_TENSOR_PARALLEL, lambda part: weights[part.name])
    return layer, weights


def errors(config, recompute=False):
    """Against the quadratic form: of the output, and of every gradient."""
    layer, weights = build(config, recompute)
    weights = {name: t.double().requires_grad_() for name, t in weights.items()}
    shape = 2, 1, sum(DOCUMENTS), config.d_model
    u, dy = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    given = u.clone().requires_grad_()
    u.requires_grad_()
    exact = torch.cat([oracle.mixer(piece, weights, config) for piece in u[0].split(DOCUMENTS)])
    exact.backward(dy[0])

    numbers = torch.arange(len(DOCUMENTS)).repeat_interleave(torch.tensor(DOCUMENTS))[None]
    y = layer.double()(given, SequenceContext.of(numbers, u.device))
    y.backward(dy)
    found = {"y": relative_error(y[0], exact), "u": relative_error(given.grad, u.grad)}
    for name, parts in by_parameter(layer.param_specs).items():
        gradient = layer.get_parameter(name).grad
        if name == "features.directions":
            assert gradient is None
            continue
        for part, piece in zip(parts, gradient.split([p.shape[0] for p in parts]), strict=True):
            found[part.name] = relative_error(piece, weights[part.name].grad)
    return found


def assert_quadratic_form(config, tolerance=1e-8, **options):
    wrong = {name: e for name, e in errors(config, **options).items() if not e < tolerance}
    assert not wrong, (config.ablation, wrong)


@pytest.mark.parametrize(("sequential", "norm"), list(product([False, True], repeat=2)))
def test_a_block_is_its_quadratic_form(sequential, norm):
    assert_quadratic_form(variant(sequential=sequential, norm=norm))


@pytest.mark.parametrize(("heads", "groups"), list(product(HEAD_PATTERNS, [1, 2])))
def test_a_head_pattern_is_its_quadratic_form(heads, groups):
    assert_quadratic_form(variant(groups, heads=heads))


@pytest.mark.parametrize(("name", "denominator"), list(product(FEATURE_MAPS, [False, True])))
def test_a_map_is_its_quadratic_form(name, denominator):
    assert_quadratic_form(variant(feature_map=name, denominator=denominator))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_mixture_is_its_quadratic_form(seed):
    choose = random.Random(seed).choice
    switches = {name: choose([False, True]) for name in ("sequential", "norm", "denominator")}
    names = {"heads": choose([*HEAD_PATTERNS]), "feature_map": choose(FEATURE_MAPS)}
    config = variant(choose([1, 2, 4]), **switches, **names)
    assert_quadratic_form(config, 1e-6, recompute=choose([False, True]))


def test_with_no_change_it_is_the_production_layer():
    config = replace(SMALL, n_groups=2)
    production = LanguageModel(config).layers[0].mixer
    twin = LanguageModel(variant(2)).layers[0].mixer  # a horizon alone changes nothing
    assert (type(production).__name__, type(twin).__name__) == ("Mamba2", "AblatedMixer")
    torch.testing.assert_close(twin.state_dict(), production.state_dict(), rtol=0, atol=0)
    u = torch.randn(2, 70, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(twin(u, SequenceContext()), production(u))


@pytest.mark.parametrize("name", ["random_features", "performer"])
def test_random_features_estimate_the_exponential_kernel(name):
    generator, K = torch.Generator().manual_seed(0), 4
    features = FeatureMap(AblationConfig(feature_map=name), K, 1e-5)
    features.directions.data = torch.randn(20000, 1, K, generator=generator)
    B, C = 0.4 * torch.randn(2, 1, 5, 1, K, generator=generator)
    keys, queries = features(B, C, start=0)
    cosines = torch.cosine_similarity(B, C, dim=-1)
    exact = ((B * C).sum(-1) / K**0.5).exp() if name == "performer" else (cosines - 1).exp()
    torch.testing.assert_close((keys * queries).sum(-1), exact, rtol=0.05, atol=0.02)


def test_cosformer_refuses_a_text_past_its_horizon():
    layer, _ = build(variant(feature_map="cosformer"))
    with pytest.raises(UserError, match="horizon=300, and sequences have 301"):
        layer(torch.zeros(1, 301, 16), SequenceContext())


def test_flops_count_the_variants_own_projections_and_state():
    config = variant(sequential=True, heads="multi_key", feature_map="based")
    layer, _ = build(config)
    with FlopCounterMode(display=False) as counter:
        layer(torch.zeros(1, 1, 16), SequenceContext())
    projections = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    state = 32 * (1 + 4 + 16)  # is updated and read, each with a multiply and an add
    assert layer_flops(config, 1)[0] == 3 * (projections + 4 * state)
