"""A small training run that any layout can do, and the means to compare two of them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec, Role

# Every built-in kind of layer, with the head and state sizes of real models.
SETTINGS = (
    "model.pattern='M*-M'",
    "model.d_model=128",
    "model.d_state=128",
    "model.head_dim=64",
    "model.attn_head_dim=64",
    "model.attn_heads=4",
    "model.attn_kv_heads=2",
    "model.attn_conv=4",
    "model.mlp_width=256",
    "data.reset_at_documents=true",
    "train.global_batch=4",
    "train.micro_batch=1",
)
# On a GPU, a context-parallel rank has a whole chunk of the SSD kernels and part of another.
SEQ_LEN = {"cuda": 320, "cpu": 32}

Values = dict[str, Piece]  # this rank's part of some tensors, on the CPU


def trial_config(device: torch.device) -> Config:
    """For one process, in the precision that training would choose on `device`."""
    config = load_config([*SETTINGS, f"data.seq_len={SEQ_LEN[device.type]}"])
    return config.for_ranks(1).for_device(device.type)


def on_layout(config: Config, layout: ParallelConfig, ranks: int) -> Config:
    return replace(config, parallel=layout).for_ranks(ranks)


def initial_weight(spec: ParamSpec) -> Tensor:
    """With slow decays and long steps, so that a fault in the carried state shows."""
    whole = spec.initial(0)
    if spec.name.endswith("A_log"):
        return whole - 4
    if spec.name.endswith("dt_bias"):
        return whole + 3
    if spec.role == Role.NORM or spec.name.endswith(".D"):
        return whole * torch.linspace(0.5, 1.5, len(whole))
    return whole * 2 if spec.part in ("B", "C") else whole


def own_batch(config: Config, mesh: Mesh, step: int) -> Batch:
    """Documents start just before, at and just after the middle, and one fills a row."""
    T = config.data.seq_len
    generator = torch.Generator().manual_seed(step)
    shape = (config.train.global_batch, T + 1)
    tokens = torch.randint(config.model.vocab_size, shape, generator=generator)
    second_starts = torch.tensor([T // 2 - 1, T // 2, T // 2 + 1, T])
    documents = (torch.arange(T) >= second_starts[:, None]).int()  # (4, T)
    tokens, documents = (rows.chunk(mesh.dp_size)[mesh.dp_rank] for rows in (tokens, documents))
    return Batch(tokens, documents)


def copied(pieces: Mapping[str, Piece]) -> Values:
    return {name: Piece(p.box, p.values.to("cpu", copy=True)) for name, p in pieces.items()}


def relative_errors(found: Values, whole: Values) -> dict[str, float]:
    """How far each piece is from its part of the whole tensor, as a share of that tensor's norm."""
    errors = {}
    for name, piece in found.items():
        if piece.values.numel():
            expected = whole[name].values
            distance = (piece.values - expected[piece.box.within()]).norm()
            errors[name] = (distance / expected.norm()).nan_to_num(torch.inf, torch.inf).item()
    return errors


def first_difference(found: Values, expected: Values) -> str | None:
    """The name of a tensor that does not have the same bits in both."""
    differing = (name for name in found if not found[name].values.equal(expected[name].values))
    return next(differing, None)
