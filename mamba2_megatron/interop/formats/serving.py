"""Where an export runs, and keeping it out of programs that would run it wrongly."""

from typing import Any, NamedTuple

from mamba2_megatron.config.model import ModelConfig

# llama.cpp's converter takes its class from this section, which other programs ignore.
CONVERTER_SECTION = "lm_config"


class Unserved(NamedTuple):
    reason: str
    is_silent: bool = False  # the program would give wrong results, or soon might, with no error


def vllm_note(unserved: Unserved | None) -> str:
    if unserved:
        return f"vLLM does not serve it: {unserved.reason}."
    return "vLLM should serve it, going by the source of version 0.36. That has not been run."


def llama_cpp_note(unserved: Unserved | None, evidence: str) -> str:
    if unserved is None:
        return f"llama.cpp runs it, if it knows the tokenizer. {evidence}"
    if unserved.is_silent:
        return (
            f"llama.cpp must not run it: {unserved.reason}. `{CONVERTER_SECTION}` in config.json "
            "is there to stop its converter."
        )
    return f"llama.cpp does not run it: {unserved.reason}."


def inner_width_unserved(config: ModelConfig) -> Unserved | None:
    if config.d_inner != 2 * config.d_model:
        return Unserved("it needs an inner width of twice the model's")
    return None


def vocabulary_unserved(config: ModelConfig, multiple: int) -> Unserved | None:
    """llama.cpp's converter pads the tokenizer of a model with Mamba-2, but not its embedding."""
    if config.vocab_size % multiple:
        return Unserved(f"it needs a vocabulary that {multiple} divides")
    return None


def lock_out_llama_cpp(class_name: str) -> dict[str, Any]:
    """Its converter then stops with "Model NAME is not supported"."""
    name = f"{class_name} with these rotary settings (see its README.md)"
    return {CONVERTER_SECTION: {"architectures": [name]}}


def lock_out_old_transformers(settings: dict[str, Any], least: str) -> dict[str, dict[str, Any]]:
    """The `configuration_files`, of which transformers reads the newest that its version allows.

    The one for old versions names an activation that does not exist, so their error spells out the
    reason.
    """
    reason = f"several groups need transformers>={least}"
    refusal = {key: reason for key in ("hidden_act", "mamba_hidden_act") if key in settings}
    return {"config.0.0.0.json": settings | refusal, f"config.{least}.json": settings}
