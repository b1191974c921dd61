"""How other libraries describe a model: one file for each class that we write and read."""

from typing import Any

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.formats.bamba import Bamba
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.granite import GraniteMoeHybrid
from mamba2_megatron.interop.formats.llama import Llama
from mamba2_megatron.interop.formats.mamba2 import Mamba2
from mamba2_megatron.interop.formats.mamba_ssm import MambaSsm
from mamba2_megatron.interop.formats.nemotron_h import NemotronH
from mamba2_megatron.interop.formats.wrapped import Wrapped

# An export takes the first that is exact. vLLM has the first four, and the last is always exact.
HUGGING_FACE = (Mamba2(), Llama(), GraniteMoeHybrid(), NemotronH(), Bamba(), Wrapped())


def format_for_export(config: ModelConfig, library: str, name: str | None = None) -> Format:
    """`name` asks for one of transformers' classes."""
    if library == "hf":
        exact = [target for target in HUGGING_FACE if not target.unsupported_reason(config)]
        if name is None:
            return exact[0]
        target = _named(name)
        if reason := target.unsupported_reason(config):
            choices = ", ".join(other.name for other in exact)
            raise UserError(
                f"{target.name} cannot express {reason}. For --class, these can: {choices}."
            )
        return target
    if library != "mamba_ssm":
        raise UserError(f"--format is {library!r}. Choose hf or mamba_ssm.")
    if name is not None:
        raise UserError("mamba_ssm has one class. Leave out --class, or use --format hf.")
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


def _named(name: str) -> Format:
    for target in HUGGING_FACE:
        if name.lower() in (target.name.lower(), target.class_name.lower(), target.model_type):
            return target
    raise UserError(f"--class is {name!r}. Choose from {', '.join(t.name for t in HUGGING_FACE)}.")
