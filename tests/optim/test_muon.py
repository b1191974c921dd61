"""Muon on one process: torch's update, its choice of weights, and its settings."""

import math
import re
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.optim.groups import assign_groups
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.optim.selfcheck import check_optimizer
from tests.optim.helpers import optim, spec
from tests.parallel.jobs import HYBRID, Run

SHAPES = {"wide": (24, 40), "twin": (24, 40), "tall": (72, 16), "row": (1, 9), "stack": (3, 16, 24)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("clip", "momentum"), [(1.0, 0.95), (None, 0.8)])
def test_muon_is_torchs_that_never_sees_the_skipped_steps(device, clip, momentum):
    generator = torch.Generator().manual_seed(0)

    def draw():
        return {n: torch.randn(s, generator=generator).to(device) for n, s in SHAPES.items()}

    def matrices(tensors):
        return [m for t in tensors.values() for m in t.view(-1, *t.shape[-2:])]

    start = draw()
    ours = {name: weight.clone() for name, weight in start.items()}
    theirs = [matrix.clone() for matrix in matrices(start)]
    config = optim(name="muon", clip=clip, options={"momentum": momentum})
    optimizer = Optimizer(ours, {n: spec(n, s) for n, s in SHAPES.items()}, config)
    reference = torch.optim.Muon(theirs, 0.1, 0.1, momentum, adjust_lr_fn="match_rms_adamw")

    for scale in (math.nan, 0, 10, 0.01, math.inf, 1):
        gradients = draw()
        for name, gradient in gradients.items():
            ours[name].grad = gradient.mul_(scale).clone()
        for matrix, gradient in zip(theirs, matrices(gradients), strict=True):
            matrix.grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(theirs, clip or 1e9)
        optimizer.step(0.1, norm, (~norm.isfinite()).float())
        if norm.isfinite():
            reference.step()

    momenta = matrices({name: optimizer.state[f"{name}/momentum"].values for name in SHAPES})
    for was, now, expected, kept in zip(
        matrices(start), matrices(ours), theirs, momenta, strict=True
    ):
        torch.testing.assert_close(kept, reference.state[expected]["momentum_buffer"])
        # In bf16, one value that rounds the other way moves the whole update a little.
        assert (now - expected).norm() < (0.02 if device == "cpu" else 0.08) * (
            expected - was
        ).norm()


def test_muons_update_never_reads_a_value_on_the_host():
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    weight = torch.zeros(3, 4)
    weight.grad = torch.eye(3, 4)
    optimizer = Optimizer({"w": weight}, {"w": spec("w", (3, 4))}, optim(name="muon"))
    with NoReading():
        optimizer.step(1.0, torch.ones(()), torch.zeros(()))
    assert (weight.diagonal() < -0.2).all()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.pattern=M*-", "z x B C q k v up gate out_proj"),
        ("model.pattern=M model.ablation.sequential=true", "z x B C out_proj"),
        ("model.pattern=M model.ablation.norm=false", "z x B C out_proj"),
    ],
)
def test_muon_takes_the_layers_matrices_but_not_the_step_sizes(overrides, expected):
    config = load_config(["optim=muon", "model.tie_embeddings=false", *overrides.split()])
    check_optimizer(config, torch.device("cpu"))
    specs = param_specs(config.model)
    groups = assign_groups(specs, config.optim)
    taken = [part for part in specs if groups[part.name].kind.name == "muon"]
    assert {part.part or part.name.split(".")[-2] for part in taken} == set(expected.split())
    assert all("_proj" in part.name for part in taken)
    assert [groups[part.name].weight_decay for part in specs if part.part == "dt"] == [0.1]


@pytest.mark.slow
def test_muon_learns_as_well_in_fp8():
    def losses(precision):
        run = Run(replace(HYBRID, pattern="M-"), global_batch=4, micro_batch=4, precision=precision)
        step = run.build()
        optimizer = Optimizer(step.parameters, step.weights.parts, optim(name="muon"))
        for _ in range(4):
            yield step.forward_backward(*run.batch(0)).item()
            optimizer.step(0.01, step.gradient_norm(), torch.zeros(()))

    exact = list(losses("fp32"))
    assert exact[-1] < exact[0] - 0.2
    assert list(losses("fp8")) == pytest.approx(exact, abs=0.03)


def test_choosing_muon_changes_no_other_setting():
    muon, adamw = (vars(load_config([f"optim={name}"]).optim) for name in ("muon", "adamw"))
    assert muon == adamw | {"name": "muon", "options": {"momentum": 0.95}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.engine=deepspeed", "does not support DeepSpeed's ZeRO. Use parallel.engine="),
        ("optim.options.momentum=1", "optim.options.momentum must be in [0, 1)"),
        ("optim.options.momentum=nan", "optim.options.momentum must be in [0, 1)"),
    ],
)
def test_what_muon_cannot_do_is_refused(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(["optim=muon", override]).for_ranks(1)
