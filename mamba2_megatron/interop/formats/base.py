"""What the formats share: a table of tensor names, and a strict way to read settings."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, MAMBA, MLP
from mamba2_megatron.model.kind import LayerKind
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.param_spec import ParamSpec

EMBEDDING, HEAD = "embedding.weight", "lm_head.weight"
GROUPED_NORM_SINCE = "5.23.0"  # older versions of transformers normalise across all the groups
SEPARATE_PROJECTIONS = {
    ATTENTION: {
        "in_proj.weight.q": "q_proj.weight",
        "in_proj.weight.k": "k_proj.weight",
        "in_proj.weight.v": "v_proj.weight",
        "out_proj.weight": "o_proj.weight",
    },
    MLP: {
        "in_proj.weight.up": "up_proj.weight",
        "in_proj.weight.gate": "gate_proj.weight",
        "out_proj.weight": "down_proj.weight",
    },
}


class Settings:
    """The content of a config.json, over the defaults of the class that it is for."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def get(self, key: str, default: Any) -> Any:
        """`default` also gives the type. A null means the default, as it does to transformers."""
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise self.refusal(key, f"a value like {json.dumps(default)}")
        return type(default)(value)

    def size(self, key: str, default: int) -> int:
        if (value := self.get(key, default)) < 1:
            raise self.refusal(key, "1 or more")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.prefix}{key}.")

    def require(self, **only: Any) -> None:
        """Refuse other values of settings for which our model has only their default."""
        for key, value in only.items():
            if self.values.get(key) not in (None, value):
                raise self.refusal(key, json.dumps(value))

    def require_no_step_limit(self, key: str) -> None:
        # transformers 5 spells infinity as an object, to keep the file valid JSON.
        if self.values.get(key) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            raise self.refusal(key, "[0, Infinity]")

    def rotary(self) -> tuple["Settings", float]:
        """The rotary section and base, from the place of either major version of transformers."""
        for key in ("rope_scaling", "rope_parameters"):
            self.section(key).require(rope_type="default", type="default")
        section = self.section("rope_parameters")
        return section, section.get("rope_theta", self.get("rope_theta", 10000.0))

    def refusal(self, key: str, supported: str) -> UserError:
        found = json.dumps(self.values[key]) if key in self.values else "not set"
        return UserError(f"{self.prefix}{key} is {found}, and this package supports {supported}.")


class Format(ABC):
    """One model class of another library.

    It lists what it can express, and takes no other model. So a new kind of layer, or a new model
    setting, cannot be lost in an export.
    """

    class_name: ClassVar[str]
    model_type: ClassVar[str]
    native: ClassVar[bool] = True  # the class is part of transformers
    library_name: ClassVar[str] = "transformers"  # as a model card spells it

    kinds: ClassVar[tuple[type[LayerKind], ...]]  # exactly these, and none of their subclasses
    any_value: ClassVar[frozenset[str]]  # the model settings that it expresses whatever they are
    only_value: ClassVar[dict[str, Any]] = {
        "ablation": AblationConfig(),
        "options": {},
        "mamba_heads": None,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "attention_multiplier": None,
        "logits_scaling": 1,
    }

    # Their names for the modules.
    embedding: ClassVar[str]
    layers: ClassVar[str]
    final_norm: ClassVar[str]
    head: ClassVar[str] = "lm_head"
    modules: ClassVar[dict[str, tuple[str, str]]] = dict.fromkeys(
        [MAMBA, ATTENTION, MLP], ("norm", "mixer")
    )
    renamed: ClassVar[dict[str, dict[str, str]]] = SEPARATE_PROJECTIONS  # inside a mixer
    aliases: ClassVar[dict[str, str]] = {}  # other spellings of the start of a name

    def unsupported_reason(self, config: ModelConfig) -> str | None:
        """What keeps the class from computing exactly this model, if anything does."""
        for kind in config.kinds.values():
            if type(kind) not in self.kinds:
                return kind.description
        harmless = self.any_value | config.unread_settings()
        for name in (field.name for field in fields(config) if field.name not in harmless):
            value = getattr(config, name)
            if name not in self.only_value or value != self.only_value[name]:
                return f"model.{name}={value}"
        return self.unsupported_shape(config)

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        """The class's rules that span several settings."""
        return None

    @abstractmethod
    def write(self, config: ModelConfig) -> dict[str, Any]:
        """The settings in config.json for a model that has been fitted."""

    @abstractmethod
    def read(self, settings: Settings) -> ModelConfig:
        """The inverse of `write`. Refuses any setting that would make it another function."""

    def fit(self, config: ModelConfig) -> Fitted:
        """The same function, in a shape that the class accepts."""
        return fit(config)

    def depth(self, config: ModelConfig) -> int:
        """How many of our layers make one of theirs."""
        return 1

    def least_transformers(self, config: ModelConfig) -> str | None:
        """The version before which transformers would load this as another function."""
        grouped = self.native and MAMBA in config.pattern and config.n_groups > 1
        return GROUPED_NORM_SINCE if grouped else None

    def loading_code(self, config: ModelConfig) -> str:
        """For the model card."""
        return (
            "from transformers import AutoModelForCausalLM\n\n"
            'model = AutoModelForCausalLM.from_pretrained("path/to/this/folder")'
        )

    def caveats(self, fitted: Fitted) -> list[str]:
        """What the user of an export must be told, on the terminal and in the model card."""
        found = []
        if least := self.least_transformers(fitted.config):
            found.append(
                f"With {fitted.config.n_groups} groups, it needs transformers {least} or later. "
                "Older versions can normalise the groups wrongly, so it refuses to load there."
            )
        if fitted.fillers:
            found.append(
                f"To fit {self.class_name}, it has all-zero layers: {fitted.fillers} of "
                f"{len(fitted.origins)}. They change no output, and do not learn in fine-tuning."
            )
        if fitted.copies_head:
            found.append(
                f"{self.class_name} cannot tie weights, so the LM head is a copy of the embedding. "
                "Fine-tuning will move them apart."
            )
        return found

    def tensors(self, config: ModelConfig) -> dict[str, list[ParamSpec]]:
        """Each of their tensors, as a stack of the rows of ours."""
        stacks: dict[str, list[ParamSpec]] = {}
        for part in param_specs(config):
            stacks.setdefault(self._name(part, config), []).append(part)
        return stacks

    def canonical(self, name: str) -> str:
        """A tensor's name as `tensors` spells it."""
        for alias, usual in self.aliases.items():
            if name.startswith(alias):
                name = usual + name.removeprefix(alias)
        return name

    def _name(self, part: ParamSpec, config: ModelConfig) -> str:
        ends = {EMBEDDING: self.embedding, "norm_f.weight": self.final_norm, HEAD: self.head}
        if part.name in ends:
            return f"{ends[part.name]}.weight"
        _, index, module, inner = part.name.split(".", 3)
        letter, layer = config.pattern[int(index)], int(index) // self.depth(config)
        norm, mixer = self.modules[letter]
        if module == "norm":
            return f"{self.layers}.{layer}.{norm}.weight"
        stacked = inner.removesuffix(f".{part.part}")
        renamed = self.renamed.get(letter, {})
        return f"{self.layers}.{layer}.{mixer}.{renamed.get(inner, renamed.get(stacked, stacked))}"


def lock_out_old_transformers(settings: dict[str, Any], least: str) -> dict[str, dict[str, Any]]:
    """The `configuration_files`, of which transformers reads the newest that its version allows.

    The one for old versions names an activation that does not exist, so their error spells out the
    reason.
    """
    reason = f"several groups need transformers>={least}"
    refusal = {key: reason for key in ("hidden_act", "mamba_hidden_act") if key in settings}
    return {"config.0.0.0.json": settings | refusal, f"config.{least}.json": settings}


def stacked_shape(parts: list[ParamSpec]) -> tuple[int, ...]:
    """Of one of the tensors that `Format.tensors` lists."""
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def mixers(layers: int, attention: list[int]) -> list[str]:
    return [ATTENTION if index in attention else MAMBA for index in range(layers)]


def attention_indices(pattern: str) -> list[int]:
    return [index for index, letter in enumerate(pattern) if letter == ATTENTION]
