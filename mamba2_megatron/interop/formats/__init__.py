"""How other libraries describe a model: one file for each class that we write and read."""

from typing import Any

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.formats.bamba import Bamba
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.llama import Llama
from mamba2_megatron.interop.formats.mamba2 import Mamba2
from mamba2_megatron.interop.formats.mamba_ssm import MambaSsm
from mamba2_megatron.interop.formats.nemotron_h import NemotronH
from mamba2_megatron.interop.formats.wrapped import Wrapped

# An export takes the first that is exact. The last always is.
HUGGING_FACE = (Mamba2(), Llama(), Bamba(), NemotronH(), Wrapped())


def format_for_export(config: ModelConfig, library: str) -> Format:
    if library == "hf":
        return next(target for target in HUGGING_FACE if not target.unsupported_reason(config))
    if library != "mamba_ssm":
        raise UserError(f"--format is {library!r}. Choose hf or mamba_ssm.")
    if reason := MambaSsm().unsupported_reason(config):
        raise UserError(f"mamba_ssm cannot express {reason}. Use --format hf.")
    return MambaSsm()


def format_of(settings: dict[str, Any]) -> Format:
    """From the content of a config.json."""
    if "model_type" not in settings and "n_layer" in settings:
        return MambaSsm()
    for candidate in HUGGING_FACE:
        if settings.get("model_type") == candidate.model_type:
            return candidate
    known = ", ".join(candidate.model_type for candidate in HUGGING_FACE)
    raise UserError(
        f"model_type is {settings.get('model_type')!r}. This package reads {known}, and "
        "mamba_ssm's own format."
    )
