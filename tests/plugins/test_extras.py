"""A layer's auxiliary loss, statistics and state, on every axis."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.parallel.param_group import local
from tests.model import oracle
from tests.parallel.jobs import HYBRID, Run, boxes, join
from tests.plugins import mixture
from tests.training import runs
from tests.training.cpu_graphs import CpuGraphs

MODEL = replace(HYBRID, pattern="XXMX", plugins=[mixture.__name__])
PLUGIN = f"--plugin={mixture.__name__}", "model.pattern=XM"


def two_steps(run, replay=False):
    """With a skipped step between them. Only the state changes."""
    step = run.build(graph_backend=CpuGraphs() if replay else None)
    for index, skip in (0, 0.0), (2, 1.0), (1, 0.0):
        loss = step.forward_backward(*run.share(index, step.mesh))
        step.update_state(torch.tensor(skip))
    assert step.graph.is_recorded == replay
    gradients = boxes({name: p.grad for name, p in step.parameters.items()})
    return loss.item(), step.statistics.as_floats(), boxes(step.parameters), gradients


def test_one_process_follows_the_definition():
    run = Run(replace(MODEL, pattern="X"))
    loss, statistics, weights, gradients = two_steps(run)
    w = {name: t.double().requires_grad_() for name, (_, t) in weights.items()}

    bias = torch.zeros(3)
    for index in 0, 1:
        tokens, _ = run.batch(index)
        h = w["embedding.weight"][tokens[:, :-1]].flatten(0, 1)
        u = oracle.rms_norm(h, w["layers.0.norm.weight"])
        routed = u @ w["layers.0.mixer.router.weight"].T
        shares = (routed + bias).softmax(-1)
        bias = bias + 10 * (1 / 3 - shares.mean(0).detach())
    h = h + sum(shares[:, [e]] * (u @ w["layers.0.mixer.experts"][e].T) for e in range(3))
    logits = oracle.rms_norm(h, w["norm_f.weight"]) @ w["embedding.weight"].T
    cross_entropy = F.cross_entropy(logits, tokens[:, 1:].flatten())
    aux_loss = routed.square().sum(-1).mean()
    (cross_entropy + aux_loss).backward()

    expected = {"aux_loss": aux_loss.item(), "layers.0.top": shares.amax(-1).mean().item()}
    expected |= {f"layers.0.load.{e}": share for e, share in enumerate(shares.mean(0).tolist())}
    least, most = shares.mean(0).aminmax()
    expected |= {"layers.0.load.min": least.item(), "layers.0.load.max": most.item()}
    assert loss == pytest.approx(cross_entropy.item(), rel=1e-5)
    assert statistics == pytest.approx(expected, rel=1e-4)
    assert oracle.relative_error(w.pop("layers.0.mixer.bias"), bias) < 1e-4
    for name, weight in w.items():
        assert oracle.relative_error(gradients[name][1], weight.grad) < 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 keep_gathered=0",
        "tp=2",
        "tp=2 sp=1 tp_chunks=3",
        "cp=2 recompute=full",
        "pp=2 interleave=2",
    ],
)
@pytest.mark.parametrize("replay", [False, True])
def test_a_layout_changes_none_of_them(ranks, layout, replay):
    reports = ranks.run(2, two_steps, Run(MODEL).on(layout), replay)
    loss, statistics, *tensors = two_steps(Run(MODEL, micro_batch=8))
    for report in reports:
        assert report[0] == pytest.approx(loss, rel=1e-5)
        assert report[1] == pytest.approx(statistics, rel=1e-4)
    for place, expected in enumerate(tensors, start=2):
        found = join(MODEL, [report[place] for report in reports])
        torch.testing.assert_close(found, join(MODEL, [expected]), rtol=1e-4, atol=1e-5)


def test_the_declared_dtype_decides_how_a_weight_is_held():
    step = Run(MODEL, precision="bf16").build()
    mixer = step.model.layers[0].mixer
    assert (mixer.experts.dtype, mixer.bias.dtype) == (torch.bfloat16, torch.float32)
    assert "layers.0.mixer.experts" in [part.name for part in step.weights.layers[0][0].parts]
    assert local(step.parameters["layers.0.mixer.experts"]).dtype == torch.float32


def test_the_plain_models_loss_has_the_auxiliary_loss_too():
    run = Run(MODEL)
    step, model = run.build(), LanguageModel(MODEL)
    tokens, documents = run.batch(0)
    expected = step.forward_backward(tokens, documents) + step.statistics.values["aux_loss"]
    weights = torch.full(documents.shape, 1 / documents.numel())
    torch.testing.assert_close(
        model.loss(tokens[:, :-1], tokens[:, 1:], weights, documents), expected
    )


@pytest.mark.slow
def test_state_is_saved_and_statistics_are_logged(tmp_path):
    runs.train(tmp_path / "unbroken", *PLUGIN, ranks=2)
    runs.train(tmp_path / "resumed", *PLUGIN, "train.stop_at=3", ranks=2)
    runs.train(tmp_path / "resumed", *PLUGIN, ranks=2)
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    loads = torch.tensor(
        [runs.column(tmp_path / "resumed", f"layers.0.load.{e}") for e in range(3)]
    )
    bias = runs.tensors(tmp_path / "resumed")["layers.0.mixer.bias"]
    torch.testing.assert_close(bias, 10 * (1 / 3 - loads).sum(1))


@pytest.mark.slow
def test_deepspeed_minimises_the_same_and_refuses_state(tmp_path):
    stateless = *PLUGIN, "model.options.balances=false"
    runs.train(tmp_path / "torch", *stateless)
    runs.train(tmp_path / "zero", *stateless, "parallel.engine=deepspeed")
    for key in "loss", "aux_loss", "grad_norm", "layers.0.top":
        expected = runs.column(tmp_path / "torch", key)
        assert runs.column(tmp_path / "zero", key) == pytest.approx(expected, rel=1e-4)
    refusal = runs.train(tmp_path / "state", *PLUGIN, "parallel.engine=deepspeed", expect=2)
    assert "cannot hold the state layers.0.mixer.bias" in refusal
