"""This package's own model behind transformers' interface, for what no class there can compute."""

from dataclasses import asdict, fields
from typing import Any

from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.interop.formats.base import Format
from mamba2_megatron.interop.formats.fillers import Fitted
from mamba2_megatron.interop.formats.serving import Unserved
from mamba2_megatron.interop.formats.settings import Settings
from mamba2_megatron.parallel.param_spec import ParamSpec

MODULE = "modeling_mamba2_megatron"
# Exports import these two names, so they must stay where they are.
CODE = '''\
"""Needs the mamba2-megatron package, which has the model."""

from mamba2_megatron.interop.wrapper import WrapperConfig, WrapperForCausalLM


class Mamba2MegatronConfig(WrapperConfig):
    pass


class Mamba2MegatronForCausalLM(WrapperForCausalLM):
    config_class = Mamba2MegatronConfig
'''


class Wrapped(Format):
    name = "wrapper"
    class_name = "Mamba2MegatronForCausalLM"
    model_type = "mamba2_megatron"
    native = False
    embedding = "model.embedding"
    head = "model.lm_head"

    def unsupported_reason(self, config: ModelConfig) -> str | None:
        """It writes every setting, and runs any kind of layer."""
        return None

    def unserved_by_vllm(self, config: ModelConfig) -> Unserved | None:
        return Unserved("it has no such class")

    unserved_by_llama_cpp = unserved_by_vllm

    def loading_code(self, config: ModelConfig) -> str:
        plugins = "".join(f"import {name}\n" for name in config.plugins)
        return (
            f"{plugins}from transformers import AutoModelForCausalLM\n\n"
            'model = AutoModelForCausalLM.from_pretrained("path/to/this/folder", '
            "trust_remote_code=True)"
        )

    def caveats(self, fitted: Fitted) -> list[str]:
        return [
            "The folder wraps mamba2-megatron's own model, and is no class of transformers. "
            "Loading it needs that package and trust_remote_code=True.",
            *(
                f"It needs the plugin {name}, which it does not hold. Import that before loading."
                for name in fitted.config.plugins
            ),
        ]

    def _name(self, part: ParamSpec, config: ModelConfig) -> str:
        return f"model.{part.parameter}"

    def fit(self, config: ModelConfig) -> Fitted:
        return Fitted(config, config, list(range(len(config.pattern))))

    def _write(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "auto_map": {
                "AutoConfig": f"{MODULE}.Mamba2MegatronConfig",
                "AutoModelForCausalLM": f"{MODULE}.{self.class_name}",
            },
            "model_settings": asdict(config),
            # For tools that look for these. The model reads only the entry above.
            "vocab_size": config.vocab_size,
            "hidden_size": config.d_model,
            "num_hidden_layers": len(config.pattern),
        }

    def read(self, settings: Settings) -> ModelConfig:
        """With even the settings that no layer reads."""
        return self._read(settings, ModelConfig())

    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        section = settings.section("model_settings")
        for key in section.values.keys() - {field.name for field in fields(ModelConfig)}:
            raise section.refusal(key, "no such setting. Upgrade mamba2-megatron")
        return ModelConfig(**section.values)
