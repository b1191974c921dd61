"""What the trainer does for any kind of optimizer, and what it refuses."""

import math
import re
from dataclasses import replace

import pytest
import torch

from mamba2_megatron.checkpoint.shards import ShardedTensors, write_shard
from mamba2_megatron.config.load import load_config
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.optim import OptimizerKind
from mamba2_megatron.optim.costs import optimizer_costs
from mamba2_megatron.optim.muon import Muon
from mamba2_megatron.optim.optimizer import Optimizer
from mamba2_megatron.optim.selfcheck import check_optimizer
from mamba2_megatron.parallel.param_spec import Role
from tests.optim.helpers import optim, spec
from tests.optim.lion import Lion

CPU = torch.device("cpu")


class RowNormalised(OptimizerKind):
    """It declares nothing, and its state has a shape of its own."""

    name = "rows"

    def state_shapes(self, shape):
        return {"norms": shape[:1]}

    def update(self, slots, lr, weight_decay):
        for slot in slots:
            gradient = slot.gradient.view(len(slot.weight), -1)
            slot.state["norms"].add_(gradient.norm(dim=1))
            slot.weight.sub_((gradient / slot.state["norms"][:, None]).view_as(slot.weight) * lr)


class FalselyElementwise(OptimizerKind):
    name = "unit"
    elementwise = True

    def update(self, slots, lr, weight_decay):
        for slot in slots:
            slot.weight.sub_(lr * slot.gradient / slot.gradient.norm())


class CountsByItself(OptimizerKind):
    name = "counts"
    count = 0

    def update(self, slots, lr, weight_decay):
        self.count += 1
        for slot in slots:
            slot.weight.sub_(lr * slot.gradient / self.count)


class ForUntiedHeads(Lion):
    name = "heads"

    def claims(self, spec):
        return spec.role == Role.LM_HEAD


class MuonForAll(Muon):
    name = "all"

    def claims(self, spec):
        return True


class Drifts(OptimizerKind):
    name = "drifts"

    def update(self, slots, lr, weight_decay):
        for slot in slots:
            slot.weight.add_(slot.updates + 1)


OPTIMIZERS = [
    Lion,
    RowNormalised,
    FalselyElementwise,
    CountsByItself,
    ForUntiedHeads,
    MuonForAll,
    Drifts,
]


def settings(overrides, ranks=1):
    return load_config(overrides.split(), plugins=[__name__]).for_ranks(ranks)


def optimizer_of(name, weights, specs):
    return Optimizer(weights, specs, optim(name=name, plugins=[__name__]))


@pytest.mark.parametrize("name", ["adamw", "muon", "lion", "rows", "drifts"])
def test_a_skipped_step_leaves_no_trace_under_any_kind(name):
    def after(gradient_scales):
        weight = torch.ones(3, 4)
        optimizer = optimizer_of(name, {"w": weight}, {"w": spec("w", (3, 4))})
        for scale in gradient_scales:
            weight.grad = scale * torch.arange(12.0).view(3, 4)
            optimizer.step(0.1, weight.grad.norm(), torch.tensor(float(not math.isfinite(scale))))
        return weight, {key: piece.values for key, piece in optimizer.state.items()}

    torch.testing.assert_close(after([math.nan, 1, math.inf, -2]), after([1, -2]), rtol=0, atol=0)
    assert not after([1, -2])[0].equal(after([1])[0])


def test_no_kind_moves_a_constant():
    weights = {"trained": torch.zeros(2), "constant": torch.zeros(2)}
    specs = {"trained": spec("trained", (2,)), "constant": spec("constant", (2,), Role.CONSTANT)}
    for weight in weights.values():
        weight.grad = torch.zeros(2)
    optimizer_of("drifts", weights, specs).step(0.1, torch.zeros(()), torch.zeros(()))
    assert (weights["trained"].tolist(), weights["constant"].tolist()) == ([1, 1], [0, 0])


def test_state_of_another_shape_passes_through_a_checkpoint(tmp_path):
    weights, specs = {"w": torch.ones(3, 4)}, {"w": spec("w", (3, 4))}
    weights["w"].grad = torch.full((3, 4), 0.25)
    first, second = (optimizer_of("rows", weights, specs) for _ in range(2))
    first.step(0.1, torch.ones(()), torch.zeros(()))
    write_shard(tmp_path / "state", first.state)
    ShardedTensors([tmp_path / "state"]).fill(second.state)
    assert second.state["w/norms"].values.tolist() == [0.5] * 3


def test_state_cannot_be_replaced_by_a_tensor_that_would_not_be_saved():
    with pytest.raises(TypeError):
        Lion(optim()).new_state(torch.ones(2))["momentum"] = torch.ones(2)


@pytest.mark.parametrize(
    ("overrides", "ranks", "message"),
    [
        ("optim=unit parallel.engine=deepspeed", 1, "optim=unit does not support DeepSpeed"),
        (
            "optim=lion parallel.engine=deepspeed parallel.offload_optimizer=true",
            1,
            "optim=lion does not support parallel.offload_optimizer",
        ),
        ("optim=lion optim.options.beta=0.9", 1, "Its options are: beta1, beta2, lr_scale"),
        ("optim=lion optim.options.beta1=high", 1, "optim.options.beta1: Value 'high'"),
        ("optim.options.beta1=0.9", 1, "optim=adamw has no option optim.options.beta1"),
        ("optim=rows optim.eps=1e-6", 1, "optim.eps has no effect, because optim=rows does not"),
        ("optim=loin", 1, "--plugin"),
        ("optim.name=loin", 1, "Choose from: adamw, muon, lion"),
        ("optim=unit", 1, "updates the shards of a weight differently"),
        ("optim=counts", 1, "a resumed run would differ"),
        ("optim=all", 1, "updates matrices, and claims layers.0."),
        ("optim=heads", 1, "claims none of this model's weights"),
    ],
)
def test_what_an_optimizer_cannot_do_is_refused_by_name(overrides, ranks, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_optimizer(settings(overrides, ranks), CPU)


@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.tp=2", "parallel.cp=2"])
def test_an_optimizer_that_needs_whole_weights_takes_any_layout(layout):
    config = settings(f"optim=rows {layout}", ranks=2)
    check_optimizer(config, CPU)
    assert (config.optim.name, config.optim.plugins) == ("rows", [__name__])


def test_settings_name_a_plugin_and_never_import_it():
    with pytest.raises(UserError, match="Add --plugin not_imported"):
        replace(optim(), name="lion", plugins=["not_imported"]).kind()


def test_the_planner_is_told_each_kinds_bytes():
    specs = param_specs(load_config().model)
    assert optimizer_costs(specs, optim()) == (8, 32)
    sizes = [(math.prod(part.shape), "_proj" in part.name) for part in specs]
    share = sum(size for size, linear in sizes if linear) / sum(size for size, _ in sizes)
    costs = optimizer_costs(specs, optim(name="lion", plugins=[__name__]))
    assert costs == pytest.approx((8 - 4 * share, 32 - 8 * share))
