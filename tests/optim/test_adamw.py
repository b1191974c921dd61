import itertools

import pytest
import torch

from mamba2_megatron.optim.adamw import FUSED_ADAMS
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.parallel.param_spec import Role
from tests.optim.helpers import optim, spec
from tests.training.zero_jobs import skip_unless_installed

BACKENDS = [
    ("torch", "cpu"),
    *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("torch", *FUSED_ADAMS)),
]


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("clip", [1.0, None])
def test_updates_match_plain_adamw_that_never_sees_the_skipped_steps(backend, device, clip):
    skip_unless_installed(backend)
    generator = torch.Generator().manual_seed(0)
    shapes = {"matrix": (5, 7), "dt_bias": (3,), "empty": (0, 4)}
    theirs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    ours = {name: t.to(device, copy=True).requires_grad_() for name, t in theirs.items()}
    specs = {name: spec(name, shape) for name, shape in shapes.items()}
    specs["dt_bias"] = spec("dt_bias", (3,), Role.RECURRENCE)
    optimizer = Optimizer(ours, specs, optim(clip=clip, backend=backend))
    groups = [{"params": [theirs["matrix"]]}, {"params": [theirs["dt_bias"]], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, 1e-2, (0.9, 0.95), weight_decay=0.1, foreach=False)

    for scale in (float("nan"), 10, 0.01, float("inf"), 1, 3):
        for name, shape in shapes.items():
            theirs[name].grad = scale * torch.randn(shape, generator=generator)
            ours[name].grad = theirs[name].grad.to(device, copy=True)
        norm = torch.nn.utils.clip_grad_norm_([theirs["matrix"], theirs["dt_bias"]], clip or 1e9)
        optimizer.step(1e-2, norm.to(device), (~norm.isfinite()).float().to(device))
        if norm.isfinite():
            reference.step()
        torch.testing.assert_close(ours, theirs, check_device=False)
    # Adam's update hides a wrong scale of the gradient. Its moments do not.
    for name, moment in itertools.product(("matrix", "dt_bias"), ("exp_avg", "exp_avg_sq")):
        expected = reference.state[theirs[name]][moment]
        torch.testing.assert_close(optimizer.state[f"{name}/{moment}"].values.cpu(), expected)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_a_restored_count_of_updates_sets_the_bias_correction(backend, device):
    skip_unless_installed(backend)
    weight, one = torch.zeros(3, device=device), torch.ones((), device=device)
    weight.grad = torch.ones_like(weight)
    optimizer = Optimizer(
        {"w": weight}, {"w": spec("w", (3,), Role.RECURRENCE)}, optim(clip=None, backend=backend)
    )
    optimizer.set_updates(6)
    optimizer.step(1.0, grad_norm=one, skip=0 * one)
    expected = -(0.1 / (1 - 0.9**7)) / (0.05 / (1 - 0.95**7)) ** 0.5
    assert weight.tolist() == pytest.approx([expected] * 3, rel=1e-5)


def test_torchs_update_never_waits_for_the_device():
    class Unreadable(torch.Tensor):
        def __bool__(self):
            raise AssertionError("the host read a value on the device")

        item = __float__ = __int__ = __bool__

    weight = torch.zeros(3)
    weight.grad = torch.ones(3)
    optimizer = Optimizer({"w": weight}, {"w": spec("w", (3,))}, optim())
    optimizer.step(1.0, *(torch.tensor(value).as_subclass(Unreadable) for value in (1.0, 0.0)))
    assert weight.tolist() == pytest.approx([-1] * 3)
