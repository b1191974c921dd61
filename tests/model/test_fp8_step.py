"""FP8 projections in the train step. On a CPU, torch emulates their matmuls."""

from dataclasses import replace

import pytest
import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.model import init
from mamba2_megatron.parallel.compute import ComputeConfig
from mamba2_megatron.parallel.linear import ColumnParallelLinear
from tests.kernels.oracle import DEVICE
from tests.parallel.jobs import HYBRID, Run, errors, train
from tests.training import runs

RUN = Run(replace(HYBRID, attn_kv_heads=4, mlp_width=64), global_batch=4, precision="fp8")


def test_products_are_exact_on_values_that_fp8_holds():
    torch.manual_seed(0)
    shapes = (3, 7, 32), (48, 32), (3, 7, 48)
    x, w, dy = (torch.randint(-2, 3, shape, device=DEVICE).bfloat16() for shape in shapes)
    x, dy = (x * 2**9).requires_grad_(), dy * 2**-20
    compute = ComputeConfig(gradient_accumulation_fusion=True, fp8=True)
    linear = ColumnParallelLinear(init.input_projection({"y": 48}, 32), compute)
    w = linear.weight = torch.nn.Parameter(w)
    w.grad_dtype = torch.float32
    w.grad = torch.full(w.shape, 2.0**-11, device=DEVICE)
    linear.cast_weight({})

    y = linear(x)
    y.backward(dy)
    assert torch.equal(y.double(), x.double() @ w.double().T)
    assert torch.equal(x.grad.double(), dy.double() @ w.double())
    expected = 2.0**-11 + torch.einsum("btn,btk->nk", dy.double(), x.double())
    assert torch.equal(w.grad.double(), expected)


@pytest.mark.slow
def test_gradients_stray_as_far_as_four_or_five_fewer_bits_explain():
    exact = train(replace(RUN, precision="fp32"))
    fp8, bf16 = (
        errors(RUN.model, [train(replace(RUN, precision=precision))], exact)
        for precision in ("fp8", "bf16")
    )
    assert fp8["loss"] < 0.01
    for name in fp8:
        if "gradients" in name and "proj" in name:
            assert 2**2 < fp8[name] / bf16[name] < 2**5, name


def test_a_changed_weight_is_quantised_again():
    step = RUN.build()
    before = step.forward_backward(*RUN.batch(0))
    step.load(lambda part: part.initial(1))
    after = step.forward_backward(*RUN.batch(0))
    assert after == RUN.build(seed=1).forward_backward(*RUN.batch(0)) != before


def test_widths_that_fp8_cannot_take_are_refused():
    with pytest.raises(UserError, match="multiple of 16 on every rank, and one is 32 x 40"):
        replace(RUN, model=replace(RUN.model, mlp_width=40)).build()


@pytest.mark.slow
def test_the_trainer_refuses_it_without_a_card_that_has_it(tmp_path):
    output = runs.train(tmp_path / "run", "train.precision=fp8", expect=2)
    assert "needs a GPU of compute capability 8.9" in output
