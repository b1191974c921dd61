"""A Hugging Face or mamba_ssm folder, read as if it were one of our checkpoints."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba2_megatron.checkpoint.shards import Piece, require_shape
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.data.tokenizer_folder import fetch_tokenizer
from mamba2_megatron.errors import UserError
from mamba2_megatron.hub import fetch, read_json
from mamba2_megatron.interop.formats import format_of
from mamba2_megatron.interop.formats.base import EMBEDDING, Format, Settings, stacked_shape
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
    """One of our weights, as some rows of one of their tensors."""

    tensor: OnDisk
    first_row: int
    shape: tuple[int, ...]


class Pretrained:
    """Settings and shapes are checked at once. Tensors stay on disk until asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.format, self.model_config = _architecture(folder)
        self._places = self._locate_tensors()
        self.note = read_note(folder)
        self._undo_fitting()

    @property
    def tokenizer_folder(self) -> Path | None:
        """Where its tokenizer is, if it has one, and its generation settings."""
        return self.folder

    def read(self, name: str) -> Tensor:
        """One whole weight, by its name in our checkpoints, in fp32."""
        whole = torch.empty(self._places[name].shape, dtype=torch.float32, device="cpu")
        self.fill({name: Piece.of(whole)})
        return whole

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Overwrite each piece of a weight, reading only the rows that it needs."""
        for name, piece in pieces.items():
            require_shape(name, piece, self._places[name].shape if name in self._places else None)
            tensor, first_row, _ = self._places[name]
            row, *rest = piece.box.offset
            tensor.read_into([first_row + row, *rest], piece.values)

    def _locate_tensors(self) -> dict[str, _Place]:
        found = {
            self.format.canonical(name): tensor
            for name, tensor in list_tensors(self.folder).items()
            if not name.endswith("inv_freq")  # rotary tables, which old versions saved
        }
        if self.model_config.tie_embeddings:
            self._drop_tied_head(found)
        places = {}
        for name, parts in self.format.tensors(self.model_config).items():
            shape = stacked_shape(parts)
            tensor, start = found.pop(name, None), 0
            if tensor is None or tensor.shape != shape:
                raise UserError(
                    f"{self.folder}: config.json calls for {name} of shape {shape}, and the "
                    f"weights have {tensor.shape if tensor else 'none'}."
                )
            for part in parts:
                places[part.name] = _Place(tensor, start, part.shape)
                start += part.shape[0]
        if found:
            raise UserError(
                f"{self.folder}: the weights have {min(found)}, for which the model in "
                "config.json has no place. Without it, this would be another function."
            )
        return places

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
        outputs = [name for name in origins if name.endswith("out_proj.weight")]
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
