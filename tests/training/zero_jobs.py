"""What ranks run to compare the two engines."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from mamba2_megatron.checkpoint.shards import Piece, ShardedTensors, write_shard
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.errors import UserError
from mamba2_megatron.optim.adamw import import_fused_adam
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.engine import TorchEngine
from mamba2_megatron.training.libraries import import_deepspeed
from tests.training.cpu_graphs import CpuGraphs

ROWS, LR = 12, 1e-3


def skip_unless_installed(backend):
    if backend != "torch":
        try:
            import_fused_adam(backend)
        except UserError:
            pytest.skip(f"needs {backend}")


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(config, seed, rows=ROWS):
    """This rank's share of some random rows, with documents if the settings ask for them."""
    generator, (rank, size) = torch.Generator().manual_seed(seed), rank_and_size()
    tokens = torch.randint(64, (rows, config.data.seq_len + 1), generator=generator)
    documents = (tokens[:, :-1] < 4).cumsum(1).int()
    mine = slice(rows * rank // size, rows * (rank + 1) // size)
    return Batch(tokens[mine], documents[mine] if config.data.reset_at_documents else None)


def build(overrides, device, graphs=None):
    config = load_config([f"train.global_batch={ROWS}", *overrides])
    config, device = config.for_ranks(rank_and_size()[1]), torch.device(device)
    if config.parallel.engine == "torch":
        engine = TorchEngine(config, Mesh(config.parallel, device.type), device)
    else:
        import_deepspeed(device)
        from mamba2_megatron.training.zero.engine import ZeroEngine

        with _thresholds_scaled_down():
            engine = ZeroEngine(config, device, graphs)
    engine.draw(0)
    return engine, config


def _thresholds_scaled_down():
    """So that a tiny model has many buckets and partitions, and ZeRO 3 keeps nothing gathered."""
    from mamba2_megatron.training.zero import engine

    def settings(*args, original=engine.deepspeed_settings):
        result = original(*args)
        result["zero_optimization"] |= {
            "reduce_bucket_size": 15_000,
            "sub_group_size": 20_000,
            "stage3_prefetch_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 100,
            "stage3_max_reuse_distance": 0,
        }
        return result

    return mock.patch.object(engine, "deepspeed_settings", settings)


def state(engine):
    """Every weight and moment, whole."""
    wholes = {}
    for name, piece in itertools.chain(*engine.tensors().values()):
        whole = piece.values.new_zeros(piece.box.whole)
        whole[piece.box.within()] = piece.values
        if rank_and_size()[1] > 1:
            dist.all_reduce(whole)
        wholes[name] = whole.cpu()
    return wholes


def outcome(result):
    return result.loss, result.grad_norm, result.skipped


def train(overrides, device="cpu", graphs=None):
    """Three steps, with validation between them on rows that do not fill every rank."""
    engine, config = build(overrides, device, graphs)
    steps = [engine.step(batch(config, seed), LR) for seed in (0, 1)]
    valid = [engine.total_loss(batch(config, 99, rows)) for rows in (1, 7)]
    steps.append(engine.step(batch(config, 2), LR))
    return SimpleNamespace(steps=list(map(outcome, steps)), valid=valid, state=state(engine))


def replay(overrides):
    """The same through imitated CUDA graphs, and how often they were recorded."""
    graphs = CpuGraphs()
    return train(overrides, graphs=graphs), graphs.recordings


def recover(overrides, folder, device="cpu"):
    """The state after two steps, reached in four ways."""
    result, path = SimpleNamespace(bad_steps=[]), folder / f"{dist.get_rank()}.safetensors"
    engine, config = build(overrides, device)
    engine.step(batch(config, 0), LR)
    write_shard(path, {name: Piece.of(tensor) for name, tensor in state(engine).items()})
    stored = ShardedTensors([path])
    checkpoint = SimpleNamespace(weights=stored, moments=stored)

    def second_step(engine):
        engine.step(batch(config, 1), LR)
        return state(engine)

    result.plain = second_step(engine)
    engine.restore(checkpoint, updates=1)
    result.rolled_back = second_step(engine)

    engine, _ = build(overrides, device)
    engine.restore(checkpoint, updates=1)
    result.resumed = second_step(engine)

    engine.restore(checkpoint, updates=1)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    for fault in _bad_gradient, _bad_loss:
        with fault(engine) if is_last else contextlib.nullcontext():
            result.bad_steps.append(outcome(engine.step(batch(config, 5), LR)))
    result.around_bad_steps = second_step(engine)
    return result


def _bad_gradient(engine):
    """In one value of one micro-batch's gradient for one matrix, on this rank alone."""
    values = iter([float("nan")])

    def spoil(gradient):
        gradient[0, 0] += next(values, 0)

    by_name = {parts[0].name: parameter for parameter, parts in engine.model.parts.items()}
    return by_name["layers.1.mixer.out_proj.weight"].register_hook(spoil)


def _bad_loss(engine):
    return engine.model.register_forward_hook(lambda _, __, losses: losses + float("inf"))


def dt_bias_after_a_small_update(overrides):
    """From -5, as the next forward pass finds it."""
    engine, config = build([*overrides, "optim.eps=1e-20"], "cpu")
    engine.load(lambda p: p.initial(0).fill_(-5) if "dt_bias" in p.name else p.initial(0))
    engine.step(batch(config, 0), 1e-4)
    engine.total_loss(batch(config, 1))
    return engine.model.model.layers[0].mixer.dt_bias.detach().clone()


def layers_left_gathered(overrides):
    """How many layers' gathered input projections are still in memory as a forward pass ends."""
    engine, config = build(overrides, "cpu")
    storages, alive = [], []

    def note(projection, _):
        storages.append(StorageWeakRef(projection.weight.untyped_storage()))

    def count(*_):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.clear()

    for layer in engine.model.model.layers:
        layer.mixer.in_proj.register_forward_pre_hook(note)
    engine.model.model.norm_f.register_forward_pre_hook(count)
    engine.step(batch(config, 0), LR)
    return alive[0]  # in later micro-batches, DeepSpeed keeps some for the backward pass


def order_of_gradients(overrides):
    """In one micro-batch: each layer's backward pass as N, and DeepSpeed's receipt as "N"."""
    engine, config = build([*overrides, "train.micro_batch=6"], "cpu")
    events = []
    by_name = {parts[0].name: parameter for parameter, parts in engine.model.parts.items()}
    for index, layer in enumerate(engine.model.model.layers):
        layer.mixer.out_proj.weight.register_hook(lambda _, n=index: events.append(n))
        given = by_name[f"layers.{index}.mixer.out_proj.weight"]
        given.register_hook(lambda _, n=index: events.append(str(n)))
    engine.step(batch(config, 0), LR)
    return events


def run_all(tasks):
    return {name: job(*args) for name, (job, *args) in tasks.items()}
