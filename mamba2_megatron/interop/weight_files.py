"""Other libraries' weight files, read and written a tensor or a shard at a time."""

import json
import math
import pickle
import shutil
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mamba2_megatron.errors import TransientError, UserError, is_transient
from mamba2_megatron.hub import read_json

SAFETENSORS, PICKLE, INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"


@dataclass(frozen=True)
class OnDisk:
    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]  # some of its rows


@dataclass(frozen=True)
class Planned:
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def list_tensors(folder: Path) -> dict[str, OnDisk]:
    """Every tensor in the folder's weights. As in transformers, safetensors come first."""
    for name, list_file in ((SAFETENSORS, _list_safetensors), (PICKLE, _list_pickle)):
        if (folder / name).exists():
            return list_file(folder / name)
        if (index := folder / (name + INDEX)).exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            if outside := [shard for shard in shards if Path(shard).name != shard]:
                raise UserError(f"{index} lists {outside[0]}, which lies outside its folder.")
            return {k: v for shard in shards for k, v in list_file(folder / shard).items()}
    raise UserError(f"{folder} has no weights: neither {SAFETENSORS}, {PICKLE} nor an index.")


def _list_safetensors(path: Path) -> dict[str, OnDisk]:
    def reader(name: str) -> Callable[[slice], Tensor]:
        def read(rows: slice) -> Tensor:
            with safe_open(path, "pt") as file:  # anew, or all that was read would stay mapped
                return file.get_slice(name)[rows]

        return read

    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from error
    return {name: OnDisk(tuple(shape), reader(name)) for name, shape in shapes.items()}


def _list_pickle(path: Path) -> dict[str, OnDisk]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds more than weights. Loading that could run code, so it "
            "is refused. Save the model's state dict alone, or as safetensors."
        ) from error
    except (OSError, RuntimeError, EOFError) as error:
        raise _unreadable(path, error) from error
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise UserError(f"{path} must hold a state dict: names and tensors, and nothing else.")
    return {name: OnDisk(tuple(t.shape), t.detach().__getitem__) for name, t in tensors.items()}


def _unreadable(path: Path, error: Exception) -> Exception:
    if is_transient(error):
        return TransientError(f"Cannot read {path}: {error}")
    return UserError(f"Cannot read {path}: {error}. Download or copy it again.")


def group_into_shards(sizes: Mapping[str, int], shard_bytes: int) -> list[list[str]]:
    """The names in order. A tensor that is larger than a shard has one to itself."""
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    return shards


def write_safetensors(folder: Path, tensors: Mapping[str, Planned], shard_bytes: int) -> None:
    shards = group_into_shards({name: t.nbytes for name, t in tensors.items()}, shard_bytes)
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        numbered = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        path = folder / (numbered if len(shards) > 1 else SAFETENSORS)
        save_file({name: tensors[name].make() for name in names}, path, {"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # some versions ignore the umask
        places |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        write_json(folder / (SAFETENSORS + INDEX), index)


def write_pickle(folder: Path, tensors: Mapping[str, Planned]) -> None:
    """One file, laid out empty and then filled. A tensor under two names is stored once."""
    path = folder / PICKLE
    # Never touched, so they take no memory.
    blanks = {t: torch.empty(t.shape, dtype=t.dtype) for t in tensors.values()}
    with torch.serialization.skip_data():
        torch.save({name: blanks[tensor] for name, tensor in tensors.items()}, path)
    laid_out = torch.load(path, "meta", weights_only=True)
    offsets = {
        tensors[name]: t.untyped_storage()._checkpoint_offset for name, t in laid_out.items()
    }
    with path.open("r+b") as file:
        for tensor, offset in offsets.items():
            file.seek(offset)
            file.write(tensor.make().view(-1).view(torch.uint8).numpy().data)
