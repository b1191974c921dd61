"""A Hugging Face or mamba_ssm folder, read as if it were one of our checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Box, Piece, require_shape
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.data.tokenizer_folder import fetch_tokenizer
from mamba2_megatron.errors import UserError
from mamba2_megatron.hub import fetch, read_json
from mamba2_megatron.interop.formats import format_of
from mamba2_megatron.interop.formats.base import EMBEDDING, Format
from mamba2_megatron.interop.formats.rows import stacked_shape
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.interop.weight_files import (
    INDEX,
    PICKLE,
    SAFETENSORS,
    OnDisk,
    list_tensors,
)

# Beside an export: the model as it was trained, its place in the data, and the files that were
# written. The weights and config.json alone decide the function, so a reader may ignore a note that
# it cannot use.
NOTE = "mamba2_megatron.json"
NOTE_VERSION = 2  # 1 has no place in the data, and no plugins


class _Place(NamedTuple):
    """Some rows of one of our weights, within one of their tensors."""

    box: Box
    tensor: OnDisk  # of the box's shape


class Pretrained:
    """Settings and shapes are checked at once. Tensors stay on disk until asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.format, self.model_config = _architecture(folder)
        self.dropped: set[str] = set()  # what the files hold besides the language model, in words
        self._places = self._locate_tensors()
        self.note = read_note(folder)
        self._undo_fitting()

    @property
    def tokenizer_folder(self) -> Path | None:
        """Where its tokenizer is, if it has one, and its generation settings."""
        return self.folder

    def read(self, name: str) -> Tensor:
        """One whole weight, by its name in our checkpoints, in fp32."""
        whole = torch.empty(self._places[name][0].box.whole, dtype=torch.float32, device="cpu")
        self.fill({name: Piece.of(whole)})
        return whole

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece of a weight, reading only the rows that it needs."""
        for name, piece in pieces.items():
            places = self._places.get(name, [])
            require_shape(name, piece, places[0].box.whole if places else None)
            first, *rest = piece.box.offset
            for box, tensor in places:
                start = max(first, box.offset[0])
                stop = min(first + piece.box.shape[0], box.offset[0] + box.shape[0])
                if start < stop:
                    values = piece.values[start - first : stop - first]
                    tensor.read_into([start - box.offset[0], *rest], values)

    def _list_tensors(self) -> dict[str, OnDisk]:
        """Those of the language model, by the names that the format gives them."""
        found = {}
        for name, tensor in list_tensors(self.folder).items():
            dropped = {
                what for start, what in self.format.dropped.items() if name.startswith(start)
            }
            self.dropped |= dropped
            # Old versions saved rotary tables, and a shared expert of width 0 is empty tensors.
            if dropped or name.endswith("inv_freq") or 0 in tensor.shape:
                continue
            names = self.format.stored_as(name, tensor.shape)
            shape = tensor.shape if len(names) == 1 else tensor.shape[1:]
            for index, own_name in enumerate(names):
                if own_name in found:
                    raise UserError(f"{self.folder}: the weights have {own_name} under two names.")
                found[own_name] = tensor.view(index * math.prod(shape), shape)
        return found

    def _locate_tensors(self) -> dict[str, list[_Place]]:
        found = self._list_tensors()
        self._check_counts(found)
        if self.model_config.tie_embeddings:
            self._drop_tied_head(found)
        places: dict[str, list[_Place]] = {}
        for name, stack in self.format.tensors(self.model_config).items():
            shape = stacked_shape(stack)
            tensor, start = found.pop(name, None), 0
            if tensor is None or tensor.shape != shape:
                raise UserError(
                    f"{self.folder}: config.json calls for {name} of shape {shape}, and the "
                    f"weights have {tensor.shape if tensor else 'none'}."
                )
            for part, box, _ in stack:
                places.setdefault(part.name, []).append(_Place(box, tensor.view(start, box.shape)))
                start += box.numel()
        if found:
            raise UserError(
                f"{self.folder}: the weights have {min(found)}, for which the model in "
                "config.json has no place. Without it, this would be another function."
            )
        return places

    def _check_counts(self, found: dict[str, OnDisk]) -> None:
        """Before the model's tensors are listed, which takes time in proportion to these."""
        config = self.model_config
        experts = config.expert_count
        widest = max((size for tensor in found.values() for size in tensor.shape), default=0)
        if len(config.pattern) > len(found) or experts > widest:
            raise UserError(
                f"{self.folder}: config.json calls for {len(config.pattern):,} layers and "
                f"{experts:,} experts, which is far more than the weights have."
            )

    def _drop_tied_head(self, found: dict[str, OnDisk]) -> None:
        """A tied weight may have been saved under either name, or both."""
        if head := found.pop(f"{self.format.head}.weight", None):
            embedding = found.setdefault(f"{self.format.embedding}.weight", head)
            if not torch.equal(head.read(), embedding.read()):
                raise UserError(
                    f"{self.folder}: config.json ties the embedding to lm_head.weight, but they "
                    "differ. Set tie_word_embeddings (in mamba_ssm, tie_embeddings) to false."
                )

    def _undo_fitting(self) -> None:
        """Go back to the model that was exported, if its fillers and copies are still only that."""
        settings = self.note.get("model", {})
        if not settings or settings.keys() - {field.name for field in fields(ModelConfig)}:
            return
        original = ModelConfig(**settings)
        if self.format.unsupported_reason(original):
            return
        fitted = self.format.fit(original)
        described = self.format.read(Settings(self.format.write(fitted.config)))
        if described != self.model_config:
            return
        origins = {name: fitted.origin(name) for name in self._places}
        outputs = [name for name in origins if ".out_proj" in name]
        if any(self.read(name).any() for name in outputs if origins[name] is None):
            return
        if fitted.copies_head and not self.read("lm_head.weight").equal(self.read(EMBEDDING)):
            return
        self.model_config = original
        self._places = {ours: self._places[name] for name, ours in origins.items() if ours}


def _architecture(folder: Path) -> tuple[Format, ModelConfig]:
    values = read_json(folder / "config.json")
    try:
        theirs = format_of(values)
        Settings(values).require(quantization_config=None)
        config = theirs.read(Settings(values))
        config.check()
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None
    return theirs, config


def read_note(folder: Path) -> dict[str, Any]:
    note = read_json(folder / NOTE) if (folder / NOTE).exists() else {}
    return note if note.get("format_version") in range(1, NOTE_VERSION + 1) else {}


def download(name: str) -> Path:
    """A hub model's settings, tokenizer and one kind of weights. No code is fetched."""
    folder = fetch_tokenizer(name, NOTE)
    _architecture(folder)  # refuse it before the large files
    fetch(name, SAFETENSORS, SAFETENSORS + INDEX, "model-*.safetensors")
    if not any(folder.glob("model*.safetensors")):
        fetch(name, PICKLE, PICKLE + INDEX, "pytorch_model-*.bin")
    return folder
