"""A small training run that any layout can do, and the means to compare two of them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece
from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.config.parallel import ParallelConfig
from mamba2_megatron.config.schema import Config
from mamba2_megatron.data.samples import Batch
from mamba2_megatron.model.layers import LAYER_KINDS
from mamba2_megatron.parallel.mesh import Mesh
from mamba2_megatron.parallel.param_spec import ParamSpec, Role

SETTINGS = (
    "model.d_model=128",
    "data.reset_at_documents=true",
    "train.global_batch=4",
    "train.micro_batch=1",
)
# On a GPU, a context-parallel rank has a whole chunk of the SSD kernels and part of another.
SEQ_LEN = {"cuda": 320, "cpu": 32}

Values = dict[str, Piece]  # this rank's part of some tensors, on the CPU


def trial_config(device: torch.device) -> Config:
    """Every built-in kind of layer, for one process, in the precision of training on `device`."""
    letters = "".join(dict.fromkeys(kind.letter for kind in LAYER_KINDS))
    pattern = letters + letters[0]  # two layers of a kind may take turns in the same memory
    sizes = (f"model.{setting}" for kind in LAYER_KINDS for setting in kind.trial_settings)
    length = f"data.seq_len={SEQ_LEN[device.type]}"
    config = load_config([*SETTINGS, *sizes, f"model.pattern='{pattern}'", length])
    return config.for_ranks(1).for_device(device.type)


def on_layout(config: Config, layout: ParallelConfig, ranks: int) -> Config:
    return replace(config, parallel=layout).for_ranks(ranks)


def initial_weight(model: ModelConfig, spec: ParamSpec) -> Tensor:
    """With values under which a fault shows."""
    whole = spec.initial(0)
    if spec.role == Role.NORM:
        return whole * torch.linspace(0.5, 1.5, len(whole))
    layer, in_mixer, parameter = spec.parameter.partition(".mixer.")
    if not in_mixer:
        return whole
    kind = model.kinds[model.pattern[int(layer.removeprefix("layers."))]]
    return kind.trial_weight(replace(spec, parameter=parameter), whole)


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
