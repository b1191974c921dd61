"""What ranks run to compare the two engines."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from mamba2_megatron.checkpoint.shards import Piece, ShardedTensors, write_shard
from mamba2_megatron.config.load import load_config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.training.engine import TorchEngine
from mamba2_megatron.training.libraries import import_deepspeed

ROWS, LR = 12, 1e-3


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(config, seed, rows=ROWS):
    """This rank's share of some random rows, with documents if the settings ask for them."""
    generator, (rank, size) = torch.Generator().manual_seed(seed), rank_and_size()
    tokens = torch.randint(64, (rows, config.data.seq_len + 1), generator=generator)
    documents = (tokens[:, :-1] < 4).cumsum(1).int()
    mine = slice(rows * rank // size, rows * (rank + 1) // size)
    return Batch(tokens[mine], documents[mine] if config.data.reset_at_documents else None)


def build(overrides, device):
    config = load_config([f"train.global_batch={ROWS}", *overrides])
    config, device = config.for_ranks(rank_and_size()[1]), torch.device(device)
    if config.parallel.engine == "torch":
        engine = TorchEngine(config, Mesh(config.parallel, device.type), device)
    else:
        import_deepspeed(device)
        from mamba2_megatron.training.zero.engine import ZeroEngine

        with _thresholds_scaled_down():
            engine = ZeroEngine(config, device)
    engine.load(lambda part: part.initial(0))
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
    groups = engine.tensors().values()
    return {name: piece.values.to("cpu", copy=True) for group in groups for name, piece in group}


def train(overrides, device="cpu", steps=3):
    """Each step's loss and norm, a validation loss on fewer rows than ranks, and the state."""
    engine, config = build(overrides, device)
    rows = [engine.step(batch(config, step), LR) for step in range(steps - 1)]
    valid = [engine.total_loss(batch(config, 99, rows=count)) for count in (1, 7)]
    rows.append(engine.step(batch(config, steps), LR))
    return rows, valid, state(engine)


def skip_and_restore(overrides, folder, device="cpu"):
    """The states that two steps reach: plainly, around two bad ones, and through a checkpoint."""
    engine, config = build(overrides, device)
    engine.step(batch(config, 0), LR)
    path = Path(folder, f"{rank_and_size()[0]}.safetensors")
    write_shard(path, {name: Piece.of(tensor) for name, tensor in state(engine).items()})
    engine.step(batch(config, 1), LR)
    plain = state(engine)

    engine, _ = build(overrides, device)
    engine.step(batch(config, 0), LR)
    skipped = []
    for fault in _bad_gradient, _bad_loss:
        with fault(engine) if dist.get_rank() == 1 else contextlib.nullcontext():
            skipped.append(engine.step(batch(config, 5), LR))
    engine.step(batch(config, 1), LR)
    around_skips = state(engine)

    restored = []
    stored = ShardedTensors([path])
    for target in engine, build(overrides, device)[0]:  # a rollback, and a resume
        target.restore(mock.Mock(weights=stored, moments=stored), updates=1)
        target.step(batch(config, 1), LR)
        restored.append(state(target))
    return skipped, plain, [around_skips, *restored]


def _bad_gradient(engine):
    """In one value of one micro-batch's gradient for one matrix, on this rank alone."""
    values = iter([float("nan")])

    def spoil(gradient):
        gradient[0, 0] += next(values, 0)

    return engine.model.model.layers[1].mixer.out_proj.weight.register_hook(spoil)


def _bad_loss(engine):
    return engine.model.register_forward_hook(lambda _, __, losses: losses + float("inf"))


def what_a_layer_sees(overrides):
    """A dt_bias of -5 after one step of 1e-4, as the next forward pass finds it."""
    engine, config = build([*overrides, "optim.eps=1e-20"], "cpu")
    engine.load(lambda p: p.initial(0).fill_(-5) if "dt_bias" in p.name else p.initial(0))
    engine.step(batch(config, 0), 1e-4)
    engine.total_loss(batch(config, 1))
    mixer = engine.model.model.layers[0].mixer
    return {name: getattr(mixer, name).detach() for name in ("dt_bias", "A_log", "D")}


def gathered_layers_alive(overrides):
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
    return alive


def each(job, cases, *args):
    """DeepSpeed keeps its process group in a global, so one group must serve every case."""
    return [job(case, *args) for case in cases]
