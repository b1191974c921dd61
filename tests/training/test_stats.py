"""Per-layer statistics and each source's loss: their values, on any layout and either engine."""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.model.mixer import MixerOutput
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training import step as step_module
from mamba2_megatron.training.diagnosis import blame
from mamba2_megatron.training.engine import TorchEngine
from mamba2_megatron.training.layer_norms import layer_of
from mamba2_megatron.training.libraries import import_deepspeed
from mamba2_megatron.training.metrics import STATS_FILE, MetricsFile, read_rows
from mamba2_megatron.training.monitor import Monitor
from mamba2_megatron.training.stopwatch import Stopwatch
from tests.model import oracle
from tests.parallel.conftest import ranks  # noqa: F401
from tests.parallel.jobs import wake_the_state
from tests.training.cpu_graphs import CpuGraphs

ROWS, T, LR = 4, 16, 1e-2
BASE = "model=tiny_hybrid", "model.pattern=M*-M", f"data.seq_len={T}", f"train.global_batch={ROWS}"
# Adam's first update is the gradient's sign, which rounding decides wherever that is near zero.
BASE += "optim.eps=1e-4", "train.micro_batch=1"
SOURCES = torch.tensor([2, 0, 2, 2])  # of three


def build(*overrides, device="cpu"):
    size = dist.get_world_size() if dist.is_initialized() else 1
    config = load_config([*BASE, *overrides]).for_ranks(size).for_device(device)
    device = torch.device(device)
    mesh = Mesh(config.parallel, device.type)
    if config.parallel.engine == "torch":
        engine = TorchEngine(config, mesh, device)
    else:
        import_deepspeed(device)
        from mamba2_megatron.training.zero.engine import ZeroEngine

        engine = ZeroEngine(config, device)
    engine.load(wake_the_state)
    return engine, config, mesh


def batch_of(config, seed, mesh):
    shape = ROWS, config.data.seq_len + 1
    tokens = torch.randint(64, shape, generator=torch.Generator().manual_seed(seed))
    documents = (tokens[:, :-1] < 6).cumsum(1).int()
    documents -= documents[:, :1].clone()
    tokens, documents, sources = (
        t.chunk(mesh.dp_size)[mesh.dp_rank] for t in (tokens, documents, SOURCES)
    )
    return Batch(tokens, documents if config.data.reset_at_documents else None, sources, 3)


def observed_step(*overrides):
    engine, config, mesh = build(*overrides)
    batch = batch_of(config, 0, mesh)
    result, row = Monitor(engine, torch.device("cpu")).step(batch, LR, batch)
    return row | {f"source {index}": loss for index, loss in result.source_losses.items()}


def by_definition(config, weights, tokens):
    """The tensors inside each layer, of one row."""
    h, seen = weights["embedding.weight"][tokens], {}
    for index, letter in enumerate(config.pattern):
        prefix = f"layers.{index}.mixer."
        w = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        u = oracle.rms_norm(h, weights[f"layers.{index}.norm.weight"])
        mixer = {"M": oracle.mamba, "*": oracle.attention, "-": oracle.mlp}[letter]
        own = {"residual": h, "output": mixer(u, w, config) @ w["out_proj.weight"].T}
        if letter == "*":
            own |= {part: oracle.project(u, w, part) for part in "qk"}
        if letter == "M":
            dt = own["dt"] = F.softplus(oracle.project(u, w, "dt") + w["dt_bias"])
            x, B = (F.silu(oracle.project(u, w, part)) for part in "xB")
            decay = (-w["A_log"].exp() * (dt.sum(0) - dt.cumsum(0))).exp()
            x = x.view(len(x), -1, config.head_dim)
            own["state"] = torch.einsum("th,thp,tn->hpn", decay * dt, x, B)
        seen |= {(name, f"layers.{index}"): tensor for name, tensor in own.items()}
        h = h + own["output"]
    return seen


def test_an_ablated_layer_shows_its_step_sizes_and_state():
    """The norm comes after both, so in the first layer they are the plain layer's."""
    plain, ablated = observed_step(), observed_step("model.ablation.norm=false")
    for key in "dt_rms", "dt_max", "state_rms", "state_max":
        assert ablated[f"{key}/layers.0"] == pytest.approx(plain[f"{key}/layers.0"], rel=1e-5)
    assert ablated["output_rms/layers.0"] != pytest.approx(plain["output_rms/layers.0"], rel=0.1)
    others = "sequential=true", "denominator=true", "feature_map=relu"
    assert observed_step(*(f"model.ablation.{s}" for s in others))["state_max/layers.3"] > 0


def test_each_statistic_follows_its_definition():
    engine, config, mesh = build()
    model, batch = config.model, batch_of(config, 0, mesh)
    before = {name: piece.double() for name, piece in engine.own_weights()}
    result, row = Monitor(engine, torch.device("cpu")).step(batch, LR, batch)

    expected = {}
    rows = [by_definition(model, before, tokens[:-1]) for tokens in batch.tokens]
    for name, layer in rows[0]:
        values = torch.stack([seen[name, layer] for seen in rows])
        expected[f"{name}_rms/{layer}"] = values.square().mean().sqrt().item()
        expected[f"{name}_max/{layer}"] = values.abs().max().item()
    _, gradients = oracle.loss_and_gradients(model, before, batch.tokens)
    updates = {name: piece - before[name] for name, piece in engine.own_weights()}
    for layer in "embedding", "layers.0", "layers.1", "layers.2", "layers.3", "norm_f":
        for key, tensors in ("weight", before), ("grad", gradients), ("update", updates):
            own = [t.flatten() for name, t in tensors.items() if name.startswith(f"{layer}.")]
            expected[f"{key}_norm/{layer}"] = torch.cat(own).norm().item()
        ratio = expected[f"update_norm/{layer}"] / expected[f"weight_norm/{layer}"]
        expected[f"update_ratio/{layer}"] = ratio
    assert row == pytest.approx(expected, rel=1e-4)

    logits = oracle.logits(model, before, batch.tokens[:, :-1])
    losses = F.cross_entropy(logits.transpose(1, 2), batch.tokens[:, 1:], reduction="none")
    by_source = {index: losses[index == SOURCES].mean().item() for index in (0, 2)}
    assert result.source_losses == pytest.approx(by_source, rel=1e-5)


def test_an_output_is_measured_with_the_scale_that_is_still_to_come():
    engine, config, mesh = build("model.pattern=-")
    monitor, batch = Monitor(engine, torch.device("cpu")), batch_of(config, 0, mesh)
    plain = monitor._activations(batch)
    engine.language_model.blocks[0].mixer.register_forward_hook(
        lambda _mixer, _inputs, y: MixerOutput(y / 4, scale=torch.full(y.shape[:2], 4.0))
    )
    assert monitor._activations(batch) == pytest.approx(plain)


def parallel(layout):
    return [f"parallel.{setting}" for setting in layout.split()]


PACKED = ("data.reset_at_documents=true",)
EXPERTS = "model=tiny_moe", "model.pattern=ME*"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("tp=2 sp=true tp_chunks=2 cp=2", PACKED),
        ("tp=2 pp=2 interleave=2", ("model.attn_kv_heads=1", "optim.clip=null")),
        ("shard_within=2 keep_gathered=false", ("model.tie_embeddings=false",)),
        ("ep=2 tp=2", EXPERTS),
    ],
)
def test_they_are_the_same_on_any_layout(ranks, layout, model):  # noqa: F811
    expected = observed_step(*model)
    assert ("load_max/layers.1" in expected) == (model is EXPERTS)
    for row in ranks.run(4, observed_step, *model, *parallel(layout)):
        assert row == pytest.approx(expected, rel=2e-4)


@pytest.mark.slow
def test_so_is_fp8_saturation_though_ranks_share_a_group(ranks):  # noqa: F811
    model = "model.pattern=M*-", "train.precision=fp8"
    expected = observed_step(*model)
    row, _ = ranks.run(2, observed_step, *model, *parallel("tp=2 sp=true"))
    for key in (f"fp8_saturation/layers.{index}" for index in range(3)):
        assert row[key] == pytest.approx(expected[key], rel=0.02)


def at_each_zero_stage():
    return [observed_step(*parallel(f"engine=deepspeed zero_stage={n}")) for n in (1, 2, 3)]


@pytest.mark.slow
def test_and_under_deepspeed(ranks):  # noqa: F811
    pytest.importorskip("deepspeed")
    assert ranks.run(2, at_each_zero_stage)[1] == [pytest.approx(observed_step(), rel=2e-4)] * 3


def bits_after(observed_steps, *overrides, device="cpu"):
    """Of four steps, with graphs. Also gives the last statistics."""
    engine, config, mesh = build(*overrides, device=device)
    monitor, results, row = Monitor(engine, torch.device(device)), [], {}
    for number in range(4):
        batch = batch_of(config, number, mesh)
        if number in observed_steps:
            result, row = monitor.step(batch, LR, replace(batch, tokens=batch.tokens[:1]))
            monitor.diagnose(batch, result)
        else:
            result = engine.step(batch, LR)
        results.append(replace(result, gradient_norms=None))
    assert engine.model.graph.is_recorded
    return results, {name: piece.cpu().clone() for name, piece in engine.own_weights()}, row


def with_and_without(*overrides, device="cpu"):
    results, weights, row = bits_after({0, 2}, *overrides, device=device)
    plain_results, plain_weights, _ = bits_after(set(), *overrides, device=device)
    assert results == plain_results
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)
    assert all(map(math.isfinite, row.values()))
    return row


def on_imitated_graphs(*overrides):
    original = step_module.TrainStep.__init__

    def with_graphs(*args, **kwargs):
        original(*args, **kwargs, graph_backend=CpuGraphs())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_module.TrainStep, "__init__", with_graphs)
        return with_and_without(*overrides)


@pytest.mark.slow
def test_they_change_no_bit_under_graphs(ranks):  # noqa: F811
    ranks.run(2, on_imitated_graphs, "model.pattern=M*", "parallel.keep_gathered=false")


@pytest.mark.slow
def test_fp8_saturation_shows_an_outlier():
    def saturation(outlier):
        engine, config, mesh = build("model.pattern=M-", "train.precision=fp8")
        engine.model.parameters["layers.1.norm.weight"].detach()[0] *= outlier
        batch = batch_of(config, 0, mesh)
        _, row = Monitor(engine, torch.device("cpu")).step(batch, LR, batch)
        return row["fp8_saturation/layers.0"], row["fp8_saturation/layers.1"]

    (first, second), (same, higher) = saturation(1), saturation(1000)
    assert 0 < first == same < 0.5
    assert 0 < second < higher


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_they_change_no_bit_under_cuda_graphs(precision):
    model = "model.pattern=M-M", "model.d_model=128", "model.head_dim=64", "model.d_state=64"
    overrides = *model, "data.seq_len=256", f"train.precision={precision}"
    row = with_and_without(*overrides, device="cuda")
    assert ("fp8_saturation/layers.2" in row) == (precision == "fp8")
    on_cpu, on_gpu = (
        Monitor(engine, torch.device(device))._activations(batch_of(config, 0, mesh))
        for device, settings in (("cpu", overrides[:-1]), ("cuda", overrides))
        for engine, config, mesh in [build(*settings, device=device)]
    )
    for key in "state_rms/layers.0", "dt_rms/layers.0", "output_rms/layers.2":
        assert on_gpu[key] == pytest.approx(on_cpu[key], rel=0.1)


@pytest.mark.gpu
def test_a_gpus_stopwatch_samples_the_work_and_leaves_out_the_waits():
    stopwatch, seconds = Stopwatch(torch.device("cuda"), ranks=2), {}
    for work, wait in (1, 0), (1, 0), (1, 4), (4, 0):
        stopwatch.begin()
        for _ in range(100):
            stopwatch.resume()
            torch.cuda._sleep(work * 10**6)
            stopwatch.pause()
            torch.cuda._sleep(wait * 10**6)
        torch.cuda.synchronize()
        seconds[work, wait] = stopwatch.seconds()
    assert 0 < seconds[1, 4] < seconds[4, 0] / 2


@pytest.mark.gpu
def test_a_full_gpu_keeps_the_old_weights_on_the_host(monkeypatch):
    rows = []
    for free in 2**40, 0:
        engine, config, mesh = build("model.pattern=--", device="cuda")
        batch = batch_of(config, 0, mesh)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, 0))
        rows.append(Monitor(engine, torch.device("cuda")).step(batch, LR, batch)[1])
    assert rows[0] == pytest.approx(rows[1]) and rows[0]["update_norm/layers.0"] > 0


@pytest.mark.slow
def test_a_skipped_step_is_blamed_on_the_layer_that_overflowed():
    engine, config, mesh = build()
    engine.model.parameters["layers.1.mixer.out_proj.weight"].detach().fill_(3e38)
    batch = batch_of(config, 0, mesh)
    result = engine.step(batch, LR)
    assert result.skipped
    _, sentence = Monitor(engine, torch.device("cpu")).diagnose(batch, result)
    assert sentence == "The first layer that went wrong is layers.1: its output_rms is not finite."


def test_after_a_resume_or_a_rollback_sizes_are_compared_with_the_stored_ones(tmp_path):
    engine, config, mesh = build("model.pattern=--")
    batch, file = batch_of(config, 0, mesh), MetricsFile(tmp_path, STATS_FILE)
    earlier = Monitor(engine, torch.device("cpu"))
    result, row = earlier.step(batch, 0.0, batch)
    engine.model.parameters["layers.1.mixer.out_proj.weight"].detach().mul_(100)
    engine.model.weights.discard_opening()
    file.append({"step": 5} | row)
    file.append({"step": 10} | row)
    file.append({"step": 12} | earlier.diagnose(batch, result)[0])
    file.append({"step": 15} | dict.fromkeys(row, math.nan))

    monitor = Monitor(engine, torch.device("cpu"), tmp_path)
    for step in 10, 5:
        _, sentence = monitor.diagnose(batch, result)
        assert "went wrong is layers.1" in sentence and sentence.endswith(f"of step {step}.")
        file.rewind(5)
        monitor.forget()


def test_a_row_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / STATS_FILE).write_text('{"step": 1}\n{"step": 2, "lo')
    MetricsFile(tmp_path, STATS_FILE).append({"step": 2})
    assert list(read_rows(tmp_path, STATS_FILE)) == [{"step": 1}, {"step": 2}]


def layer_row(step, **by_name):
    pairs = ((name, enumerate(values)) for name, values in by_name.items())
    return {"step": step} | {f"{n}/layers.{i}": value for n, its in pairs for i, value in its}


@pytest.mark.parametrize(
    ("now", "said"),
    [
        (dict(grad_norm=[math.nan, math.inf, 1]), "layers.1: its grad_norm is not finite"),
        (dict(output_rms=[1, 1, math.nan], grad_norm=[math.nan] * 3), "layers.2: its output_rms"),
        (dict(output_rms=[4, 50, 400]), "layers.1: its output_rms is 50 times that of step 10"),
        (dict(output_rms=[1, 9, 9], q_rms=[1, 8]), "layers.1: its q_rms is 8 times"),
        (dict(output_rms=[1, 2, 1], grad_norm=[2, 7, 3]), "most in layers.1, to 7 times"),
    ],
)
def test_who_is_blamed(now, said):
    layers = [layer_of(f"layers.{index}.norm.weight") for index in range(3)]
    recorded = layer_row(10, output_rms=[1, 1, 1], q_rms=[1, 1])
    assert said in blame(layers, layer_row(20, **now), recorded, layer_row(19, grad_norm=[1] * 3))
