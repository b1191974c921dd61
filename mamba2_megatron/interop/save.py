"""Saving a model that was built or changed in Python."""

from dataclasses import asdict
from pathlib import Path

import torch

from mamba2_megatron.checkpoint.files import write_file
from mamba2_megatron.checkpoint.index import INDEX
from mamba2_megatron.checkpoint.manifest import Manifest
from mamba2_megatron.checkpoint.shards import Piece, shard_name, write_index, write_shard
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.destination import check_place, draft_of, is_free
from mamba2_megatron.interop.in_memory import InMemory
from mamba2_megatron.interop.load import find_tokenizer
from mamba2_megatron.interop.weight_files import group_into_shards
from mamba2_megatron.model.language_model import LanguageModel

SHARD_BYTES = 2 * 10**9  # of fp32 copies on the CPU at a time


def save_model(
    model: LanguageModel,
    folder: str | Path,
    tokenizer: str | Path | None = None,
    *,
    seq_len: int | None = None,
) -> Path:
    """Write a checkpoint of the weights alone, which any `SOURCE` argument reads.

    Args:
        folder: a new or empty one.
        tokenizer: a hub name, a folder or `bytes`.
        seq_len: the length that the model is meant for. By default, that of `data.seq_len`.
    """
    source = InMemory(model)
    check_place(folder := Path(folder).expanduser())
    if not is_free(folder):
        raise UserError(f"{folder} exists. Save the model to a new or empty folder.")
    if seq_len is not None and seq_len < 1:
        raise UserError(f"seq_len is {seq_len}. It must be 1 or more.")
    record = find_tokenizer(source, tokenizer)
    sizes = {name: t.numel() * torch.float32.itemsize for name, t in source.weights.items()}
    with draft_of(folder.resolve()) as draft:
        files = {}
        for number, names in enumerate(group_into_shards(sizes, SHARD_BYTES)):
            pieces = {name: Piece.of(source.read(name)) for name in names}
            shard = shard_name("model", number)
            files[shard] = write_shard(draft / shard, pieces)
        files[INDEX] = write_index(draft, files)
        for name, content in (record.files() if record else {}).items():
            (draft / "tokenizer").mkdir(exist_ok=True)
            files[f"tokenizer/{name}"] = write_file(draft / "tokenizer" / name, [content])
        data = {} if seq_len is None else {"seq_len": seq_len}
        Manifest(0, {"model": asdict(source.model_config), "data": data}, {}, {}, files).write(
            draft
        )
    return folder
