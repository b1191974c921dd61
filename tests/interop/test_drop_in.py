"""`Mamba2` as a mamba_ssm user calls it. test_mamba_ssm.py compares it with that library."""

import copy
import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize, prune

from mamba2_megatron import Mamba2
from mamba2_megatron.errors import UserError
from tests.model import oracle

SIZES = dict(d_state=8, headdim=16, ngroups=2)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = Mamba2(32, layer_idx=3, dtype=torch.float64, **SIZES)
    layer.A_log.detach().sub_(3)  # a slow decay, so that a lost state shows
    return layer


@pytest.fixture
def u():
    return torch.randn(2, 20, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def inference_params():
    return SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})


def test_arguments_that_choose_an_implementation_change_nothing(layer, u):
    choices = dict(chunk_size=64, use_mem_eff_path=False, sequence_parallel=False)
    other = Mamba2(32, 8, 4, None, 2, 16, 64, 2, dtype=torch.float64, **choices)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(u, None, None, None, None), layer(u))


@pytest.mark.parametrize(
    "argument",
    [
        dict(d_ssm=32),
        dict(D_has_hdim=True),
        dict(rmsnorm=False),
        dict(norm_before_gate=True),
        dict(process_group=object()),
    ],
)
def test_an_unsupported_argument_is_refused_by_name(argument):
    with pytest.raises(UserError, match=f"does not support {next(iter(argument))}"):
        Mamba2(32, **argument)


def test_biases_on_the_projections_and_none_on_the_convolution(u):
    layer = Mamba2(32, bias=True, conv_bias=False, dtype=torch.float64, **SIZES)
    layer.reset_parameters()
    w = layer.state_dict()
    assert "conv1d.bias" not in w and w["in_proj.bias"].any() and w["out_proj.bias"].any()
    # For the oracle, the bias is the weight of one more input, which is always 1.
    in_proj = torch.cat([w["in_proj.weight"], w["in_proj.bias"][:, None]], dim=1)
    for part, rows in zip([*"zxBC", "dt"], in_proj.split([64, 64, 16, 16, 4]), strict=True):
        w[f"in_proj.weight.{part}"] = rows
    for part, taps in zip("xBC", w["conv1d.weight"].split([64, 16, 16]), strict=True):
        w |= {f"conv1d.weight.{part}": taps, f"conv1d.bias.{part}": None}
    config = SimpleNamespace(n_groups=2, head_dim=16, d_state=8)
    y = oracle.mamba(F.pad(u[0], (0, 1), value=1), w, config)
    torch.testing.assert_close(layer(u)[0], F.linear(y, w["out_proj.weight"], w["out_proj.bias"]))


def reloaded(layer):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    return layer


@pytest.mark.parametrize(
    "remake",
    [copy.copy, copy.deepcopy, reloaded, lambda old: old.to("meta").to_empty(device="cpu")],
)
def test_optimizers_can_tell_which_parameters_do_not_decay(layer, remake):
    layer = remake(layer)
    marked = [name for name, p in layer.named_parameters() if getattr(p, "_no_weight_decay", False)]
    assert marked == ["dt_bias", "A_log", "D"]


def test_rows_may_be_laid_end_to_end(layer, u):
    assert torch.equal(layer(u.flatten(0, 1), seqlen=20), layer(u).flatten(0, 1))


@pytest.mark.parametrize("pieces", [[17, 1, 1, 1], [1, 1, 2, 16], [2, 9, 9]])
def test_generating_through_inference_params_equals_one_pass(layer, u, pieces):
    params = inference_params()
    for prompt in u, u.flip(1):  # the second starts again, in the same cache
        params.seqlen_offset, found = 0, []
        for piece in prompt.split(pieces, dim=1):
            found.append(layer(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
        torch.testing.assert_close(torch.cat(found, dim=1), layer(prompt))
    assert not any(state.requires_grad for state in params.key_value_memory_dict[3])


@pytest.mark.parametrize(
    "options", [{}, dict(d_conv=3, norm_eps=0.1), dict(conv_bias=False), dict(dt_limit=(0, 0.01))]
)
def test_step_updates_the_states_that_it_is_given(u, options):
    layer = Mamba2(32, dtype=torch.float64, **SIZES, **options)
    layer.norm.weight.detach().uniform_()
    conv_state, ssm_state = layer.allocate_inference_cache(2, 20)
    assert (conv_state.shape, ssm_state.shape) == ((2, 96, layer.d_conv), (2, 4, 16, 8))
    found = [layer.step(token, conv_state, ssm_state)[0] for token in u.split(1, dim=1)]
    torch.testing.assert_close(torch.cat(found, dim=1), layer(u))


def packed(texts, padding=0):
    lengths = [text.shape[1] for text in texts]
    numbers = torch.tensor([*range(len(texts)), -1], dtype=torch.int32)
    return dict(
        u=torch.cat([*texts, texts[0].new_ones(1, padding, 32)], dim=1),
        seq_idx=numbers.repeat_interleave(torch.tensor([*lengths, padding]))[None],
        cu_seqlens=torch.tensor([0, *accumulate(lengths)]),
    )


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_packed_prompts_each_get_a_state_of_their_own(layer, seed):
    """Prompts, then further packed pieces, and then single steps, against each text alone."""
    choose = random.Random(seed)
    prompts = [150, 45, 80] if seed < 2 else choose.choices([0, 1, 2, 3, 5, 8, 9, 70], k=6)
    pieces = [choose.randrange(6) for _ in prompts]
    texts = [torch.randn(1, a + b + 2, 32).double() for a, b in zip(prompts, pieces, strict=True)]
    parts = [t.split([a, b, 1, 1], dim=1) for t, a, b in zip(texts, prompts, pieces, strict=True)]
    params, found = inference_params(), [[] for _ in texts]
    layer(torch.ones(len(texts), 4, 32).double(), inference_params=params)  # must leave nothing

    padding = 37 * (seed % 2)
    for turn, lengths in enumerate((prompts, pieces)):
        params.seqlen_offset = turn
        out = layer(**packed([p[turn] for p in parts], padding), inference_params=params)
        assert out.isfinite().all()
        for outputs, piece in zip(found, out.split([*lengths, padding], dim=1), strict=False):
            outputs.append(piece)
    for turn in 2, 3:
        out = layer(torch.cat([p[turn] for p in parts]), inference_params=params)
        for outputs, row in zip(found, out, strict=True):
            outputs.append(row[None])
    for text, outputs in zip(texts, found, strict=True):
        torch.testing.assert_close(torch.cat(outputs, dim=1), layer(text))


def with_lora(layer, **options):
    peft = pytest.importorskip("peft")
    return peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False, **options), layer)


@pytest.mark.slow
def test_adapters_on_the_projections_and_copies_of_the_rest_train(layer, u):
    before = layer(u)
    with_lora(layer, target_modules=["in_proj", "out_proj"], modules_to_save=["conv1d", "norm"])
    y = layer(u)
    y.square().sum().backward()
    trained = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    assert {name.split(".")[0] for name in trained} == {"in_proj", "out_proj", "conv1d", "norm"}
    assert all(p.grad.any() for p in trained.values()) and not torch.allclose(y, before)
    torch.testing.assert_close(layer(u, inference_params=inference_params()), y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_lora_on_the_convolution_is_refused(layer, u):
    with_lora(layer, target_modules=["conv1d"], r=96)
    for arguments in {}, dict(inference_params=inference_params()):
        with pytest.raises(UserError, match="conv1d is a Conv1d with an adapter"):
            layer(u, **arguments)


@pytest.mark.parametrize("name", ["conv1d", "norm"])
def test_other_changes_to_a_fused_submodule_take_effect_or_are_refused(layer, u, name):
    wrapped, pruned = copy.deepcopy(layer), copy.deepcopy(layer)
    setattr(wrapped, name, torch.nn.Sequential(getattr(wrapped, name)))
    prune.random_unstructured(getattr(pruned, name), "weight", 0.5)  # works by a forward hook
    for changed in wrapped, pruned:
        with pytest.raises(UserError, match=f"{name} is a .* no effect"):
            changed(u)

    adapter = torch.nn.PReLU(dtype=torch.float64)
    getattr(layer, name).weight.detach().sub_(1.5)
    parametrize.register_parametrization(getattr(layer, name), "weight", adapter)
    layer(u).square().sum().backward()
    assert adapter.weight.grad.any()


def test_the_state_of_a_bf16_layer_is_fp32(layer):
    assert layer.bfloat16().allocate_inference_cache(1, 8, torch.bfloat16)[1].dtype == torch.float32


def test_calls_that_would_go_wrong_are_refused(layer, u):
    params, offsets = inference_params(), torch.tensor([0, 5, 20])
    with pytest.raises(UserError, match="has no gradients"):
        layer(u, inference_params=params).sum().backward()
    with pytest.raises(UserError, match="holds 2 sequences, but the input has 1"):
        layer(u[:1], inference_params=params)
    with pytest.raises(UserError, match="does not read cu_seqlens"):
        layer(u[:1], cu_seqlens=offsets)
    with pytest.raises(UserError, match="packed prompts need cu_seqlens"):
        layer(u, seq_idx=torch.zeros(2, 20, dtype=torch.int32), inference_params=params)
    with pytest.raises(UserError, match="must rise from 0 to at most the row's 19"):
        layer(u[:1, :19], cu_seqlens=offsets, inference_params=params)
    with pytest.raises(UserError, match="seq_idx changes at token 7"):
        seq_idx = (torch.arange(20) >= 7).int()[None]
        layer(u[:1], seq_idx=seq_idx, cu_seqlens=offsets, inference_params=params)
    with pytest.raises(UserError, match="needs a layer_idx"):
        Mamba2(32)(u, inference_params=params)
