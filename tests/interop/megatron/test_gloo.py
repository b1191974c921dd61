"""Our spec in Megatron's own training step, on CPU ranks, against the fp64 oracle."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from tests.interop.megatron import host, refusals
from tests.interop.megatron.cases import Case, assert_trains_exactly, exact, logits
from tests.ranks import Ranks

slow = pytest.mark.slow
# At four context ranks, two of these come in pieces of one token. The rest of the row is padding.
PACKED = Case(documents=(8, 16, 8))


@pytest.fixture(scope="module")
def run():
    with Ranks(env=host.ENV | {"CUDA_VISIBLE_DEVICES": ""}) as ranks:
        yield lambda job, case, *args: ranks.run(case.ranks, host.in_megatron, job, case, *args)


@pytest.mark.parametrize(
    "layout",
    [
        "tp=2",
        "cp=2",
        pytest.param("tp=1", marks=slow),
        pytest.param("cp=3", marks=slow),  # which divides neither the heads nor the groups
        pytest.param("cp=4", marks=slow),
        pytest.param("tp=2 cp=2 heads=6", marks=slow),
        pytest.param("tp=2 sp=1 cp=2", marks=slow),
        pytest.param("cp=2 contiguous=1", marks=slow),
    ],
)
@pytest.mark.slow
def test_a_layout_trains_exactly(run, layout):
    case = Case().on(layout)
    assert_trains_exactly(case, run(host.train, case))


@slow
@pytest.mark.parametrize(
    "layout", ["cp=1", "cp=4", "tp=2 sp=1 cp=2", "cp=4 contiguous=1", "dp=2 dynamic=1"]
)
def test_packed_documents_train_exactly(run, layout):
    case = PACKED.on(layout)
    assert_trains_exactly(case, run(host.train, case))


@slow
@pytest.mark.parametrize("seed", range(4))
def test_documents_of_any_lengths_cross_context_ranks(run, seed):
    generator = torch.Generator().manual_seed(seed)
    edges = torch.randint(9, (5,), generator=generator).sort().values * 6
    lengths = [n for n in edges.diff(prepend=torch.zeros(1, dtype=torch.int64)).tolist() if n]
    case = Case("M", documents=tuple(lengths), cp=3, contiguous=seed == 0)
    assert_trains_exactly(case, run(host.train, case))


@slow
@pytest.mark.parametrize("layout", ["tp=2 sp=1 dp=2 sharded=1 bf16=1", "pp=2 dp=2 sharded=1"])
def test_a_hybrid_trains_under_the_pipeline_and_the_distributed_optimizer(run, layout):
    case = Case("M*-M", steps=3).on(layout)
    assert_trains_exactly(case, run(host.train, case))


@slow
def test_a_checkpoint_loads_at_another_tp_size(run, tmp_path):
    case = Case("M*-M", steps=2, tp=2, dp=2, sharded=True)
    run(host.save_after_one_step, case, tmp_path)
    (alone,) = run(host.resume, Case("M*-M", steps=2), tmp_path, False)
    assert alone == pytest.approx(exact(case)["losses"][1:], abs=1e-4)


@slow
def test_the_distributed_optimizer_over_torchs_adam_gets_a_warning(run):
    ((distributed, plain),) = run(host.checkpoint_warnings, Case("M"))
    assert "restores Adam's count of steps wrongly" in distributed
    assert "Adam" not in plain


def test_every_parameter_is_waited_for_before_it_is_read(run):
    assert run(host.owners_not_called, Case()) == [[]]


@slow
def test_initial_weights_differ_between_tensor_ranks_and_agree_between_replicas(run):
    first, second, replica, _ = run(host.describe, Case("M", tp=2, cp=2, bf16=True))
    for name, found in first.items():
        if ".mixer." not in name or "_proj." in name:
            continue
        values, short = found["values"], name.split("mixer.")[1]
        assert (found["tensor_model_parallel"], found["partition_dim"]) == (True, 0)
        assert values.dtype == (torch.float32 if short in ("A_log", "D") else torch.bfloat16)
        assert torch.equal(values, replica[name]["values"])
        if short in ("D", "norm.weight"):
            assert (values == 1).all()
            continue
        assert not torch.equal(values, second[name]["values"])
        low, high = {"A_log": (0, 2.78), "dt_bias": (-6.95, -2.2)}.get(short, (-0.5, 0.5))
        assert low <= values.min() <= values.max() <= high


@slow
@pytest.mark.skipif(not importlib.util.find_spec("mamba_ssm"), reason="the stock mixer needs it")
def test_parameters_have_the_stock_mixers_names_order_types_and_marks(run):
    case = Case("M", tp=2, sp=True, bf16=True)
    (ours, _), (stock, _) = (run(host.describe, replace(case, stock=s)) for s in (False, True))
    assert list(ours) == list(stock)
    for name, expected in stock.items():
        values, our_values = expected.pop("values"), ours[name].pop("values")
        assert (values.shape, values.dtype) == (our_values.shape, our_values.dtype)
        assert expected.items() <= ours[name].items()


@slow
def test_static_inference_equals_one_pass(run):
    case = Case(length=12, tp=2)
    weights = {name: t.double() for name, t in case.weights().items()}
    expected = logits(case, weights, case.tokens(0)[:, :-1]).float()
    for found in run(host.generate, case, [2, 1, 1, 7, 1]):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("mistake", "layout", "message"),
    [
        (refusals.one_group, "tp=2", "mamba_num_groups (1) must be a multiple of tensor_model_"),
        (refusals.odd_heads, "tp=1", "mamba_head_dim x mamba_num_groups (24 x 2)"),
        (refusals.another_backend, "tp=1", "does not support mamba_kernel_backend=cudnn"),
        (refusals.mixer_options, "tp=1", "does not support D_has_hdim=True, headdim=4."),
        (refusals.another_mixer, "tp=1", "holds IdentityOp, not Megatron's MambaMixer"),
        (
            refusals.unaligned_fp8,
            "tp=1",
            "multiple of 16 rows in each rank's in_proj, which has 168",
        ),
        (refusals.experts, "tp=1", "asks for a moe_layer, which needs Transformer Engine"),
        (refusals.short_pieces, "cp=2", "holds 4 tokens, but needs a multiple of 2 and at least 6"),
        (
            refusals.unpadded_documents,
            "cp=2",
            "multiple of 4 tokens, but cu_seqlens holds one of 6",
        ),
        (refusals.packed_rows, "tp=1", "one row, but the micro-batch has 2"),
        (refusals.numbers_without_offsets, "tp=1", "needs cu_seqlens_q, not seq_idx alone"),
        (refusals.dynamic_batching, "tp=1", "does not support dynamic batching"),
        (refusals.static_batching, "cp=2", "inference needs context_parallel_size=1"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(run, mistake, layout, message):
    for found in run(refusals.message_of, Case("M").on(layout), mistake):
        assert message in found


@slow
def test_swapping_the_mixer_changes_nothing_else_in_a_spec(run):
    change = "spec.submodules.mamba_layer.submodules.mixer.module", "MambaMixer", "Mixer"
    assert run(host.swap_in_the_stock_spec, Case()) == [[change]]


@slow
def test_the_plain_norm_follows_the_hosts_settings(run):
    x, weight, bias = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    standard = (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()
    (found,) = run(host.centred_layer_norm, Case("M"), x, weight, bias)
    torch.testing.assert_close(found, (standard * (1 + weight) + bias, standard))
