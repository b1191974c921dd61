"""From any SOURCE to a model: a run, a checkpoint, another library's folder or a hub name."""

import logging
from operator import attrgetter
from pathlib import Path

import torch

from mamba2_megatron.checkpoint.rank_group import ALONE, RankGroup
from mamba2_megatron.checkpoint.reader import (
    Checkpoint,
    is_run_or_checkpoint,
    open_checkpoint,
    saved_model_config,
)
from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.data.model_tokenizer import named_tokenizer, saved_tokenizer
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.data.tokenizer_folder import read_model_settings
from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.limits import require_memory
from mamba2_megatron.hub import may_ask_hub
from mamba2_megatron.interop.in_memory import InMemory
from mamba2_megatron.interop.pretrained import Pretrained, download
from mamba2_megatron.model.language_model import LanguageModel
from mamba2_megatron.model.size import parameter_count

logger = logging.getLogger(__name__)

Source = Checkpoint | Pretrained | InMemory
DATA_SETTINGS = ("seq_len", "reset_at_documents", "end_token")


def load_model(
    source: str | Path | Source,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> LanguageModel:
    """A module from token ids (b, T) to logits (b, T, V).

    Args:
        source: a run folder, one checkpoint, or a Hugging Face or mamba_ssm folder or hub name.
        dtype: of the matrices. As in training, all other weights stay in fp32 at least.
    """
    weights = source if isinstance(source, Source) else open_source(source)
    require_memory(
        parameter_count(weights.model_config) * dtype.itemsize,
        device,
        f"The weights in {dtype}",
        "Use a larger device, or a narrower dtype (--dtype).",
    )
    model = empty_model(weights.model_config, device, dtype)
    model.load_stored(lambda part: weights.read(part.name))
    return model


def empty_model(
    config: ModelConfig, device: torch.device | str, dtype: torch.dtype
) -> LanguageModel:
    """With memory for its weights, but no values."""
    with torch.device("meta"):
        model = LanguageModel(config)
    wide = torch.promote_types(dtype, torch.float32)
    for spec in model.param_specs:
        weight = attrgetter(spec.parameter)(model)
        weight.data = weight.data.to(dtype if spec.dtype == "compute" else wide)
    return model.to_empty(device=device).eval()


def open_source(source: str | Path, ranks: RankGroup = ALONE) -> Checkpoint | Pretrained:
    if is_run_or_checkpoint(source):
        return open_checkpoint(source, ranks)
    pretrained = _open_pretrained(source)
    for what in sorted(pretrained.dropped):
        logger.warning(
            "Dropping the %s weights of %s. The next token's logits do not depend on them.",
            what,
            source,
        )
    return pretrained


def _open_pretrained(source: str | Path) -> Pretrained:
    path = Path(source).expanduser()
    if (path / "config.json").exists():
        return Pretrained(path)
    if path.exists():
        raise UserError(
            f"{source} holds no model. Name a run folder, one of its checkpoints, or a folder "
            "that has a config.json and weights."
        )
    if not (isinstance(source, str) and may_ask_hub(source)):
        raise UserError(
            f"{path.absolute()} does not exist. A hub name has the form OWNER/MODEL, where OWNER "
            "is no folder here."
        )
    return Pretrained(download(str(source)))


def architecture_of(source: str | Path) -> ModelConfig:
    """What `open_source` will find, without verifying a checkpoint's weights."""
    if is_run_or_checkpoint(source):
        return saved_model_config(source)
    return _open_pretrained(source).model_config


def data_settings(source: Source) -> DataConfig:
    """How the model's training data was cut up. The defaults, if it came from elsewhere."""
    record = source.manifest.config if isinstance(source, Checkpoint) else source.note
    return DataConfig(**{k: v for k, v in record.get("data", {}).items() if k in DATA_SETTINGS})


def context_length(source: Source) -> int:
    """The most tokens that the model is meant to read: its `max_position_embeddings`."""
    seq_len = data_settings(source).seq_len
    folder = source.tokenizer_folder
    stated = read_model_settings(folder)[1] if folder else None
    if isinstance(source, Pretrained):
        return stated or seq_len
    # Training on short rows does not shorten the context of the model that a run started from.
    return max(stated or 0, seq_len)


def find_tokenizer(source: Source, name: str | Path | None = None) -> TokenizerRecord | None:
    """The tokenizer `name`, or else the one that the model came with, if any."""
    folder = source.tokenizer_folder
    tokenizer = named_tokenizer(str(name), folder) if name is not None else saved_tokenizer(folder)
    if tokenizer and tokenizer.vocab_size > source.model_config.vocab_size:
        raise UserError(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, and the model only "
            f"{source.model_config.vocab_size}. Name the model's own with --tokenizer."
        )
    return tokenizer
