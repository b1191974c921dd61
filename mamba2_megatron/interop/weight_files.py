"""Other libraries' weight files, read and written a tensor or a shard at a time."""

import json
import math
import pickle
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mamba2_megatron.checkpoint.open_folder import OpenFolder
from mamba2_megatron.checkpoint.shards import Box
from mamba2_megatron.checkpoint.tensor_file import StoredTensor, read_header
from mamba2_megatron.errors import TransientError, UserError, is_transient
from mamba2_megatron.hub import read_json
from mamba2_megatron.torch_internals import offset_in_pickle

SAFETENSORS, PICKLE, INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class OnDisk:
    shape: tuple[int, ...]
    # Overwrites a tensor with the part of its shape that starts at an offset.
    read_into: Callable[[Sequence[int], Tensor], None]
    # The values from some place in the flattened tensor on, as a tensor of some shape.
    view: Callable[[int, tuple[int, ...]], "OnDisk"]

    def read(self) -> Tensor:
        """All of it, in fp32."""
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.read_into([0] * len(self.shape), whole)
        return whole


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
    files = OpenFolder(folder)
    for name, list_file in ((SAFETENSORS, _list_safetensors), (PICKLE, _list_pickle)):
        if (folder / name).exists():
            return list_file(files, name)
        if (index := folder / (name + INDEX)).exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            if outside := [shard for shard in shards if Path(shard).name != shard]:
                raise UserError(f"{index} lists {outside[0]}, which lies outside its folder.")
            return {k: v for shard in shards for k, v in list_file(files, shard).items()}
    raise UserError(f"{folder} has no weights: neither {SAFETENSORS}, {PICKLE} nor an index.")


def _list_safetensors(folder: OpenFolder, file: str) -> dict[str, OnDisk]:
    path = folder.path / file
    try:
        with folder.descriptor(file) as descriptor, safe_open(f"/dev/fd/{descriptor}", "pt"):
            header, data_start = read_header(folder, file)  # which safetensors has now checked
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise UserError(
                f"{path} has {name} in {entry['dtype']}, as a quantized model would. Use weights "
                f"in one of {', '.join(DTYPES)}."
            )
        shape, start = tuple(entry["shape"]), data_start + entry["data_offsets"][0]
        stored = StoredTensor(folder, file, start, DTYPES[entry["dtype"]], shape)
        tensors[name] = _in_safetensors(stored, 0, shape)
    return tensors


def _in_safetensors(whole: StoredTensor, first: int, shape: tuple[int, ...]) -> OnDisk:
    stored = whole._replace(start=whole.start + first * whole.dtype.itemsize, shape=shape)
    return OnDisk(shape, stored.read_into, partial(_in_safetensors, stored))


def _list_pickle(folder: OpenFolder, file: str) -> dict[str, OnDisk]:
    path = folder.path / file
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
    return {name: _in_pickle(t, 0, tuple(t.shape)) for name, t in tensors.items()}


def _in_pickle(whole: Tensor, first: int, shape: tuple[int, ...]) -> OnDisk:
    values = whole.detach().reshape(-1)[first : first + math.prod(shape)].view(shape)
    return OnDisk(shape, partial(_copy_part, values), partial(_in_pickle, values))


def _copy_part(whole: Tensor, offset: Sequence[int], target: Tensor) -> None:
    target.copy_(whole[Box(tuple(whole.shape), tuple(offset), target.shape).within()])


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
    offsets = {tensors[name]: offset_in_pickle(t) for name, t in laid_out.items()}
    with path.open("r+b") as file:
        for tensor, offset in offsets.items():
            file.seek(offset)
            file.write(tensor.make().view(-1).view(torch.uint8).numpy().data)
