"""What a format is: tables of the settings and the tensors that one class of a library has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, ClassVar

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.config.model import TRAINING_SETTINGS, ModelConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.interop.formats.fillers import Fitted, fit
from mamba2_megatron.interop.formats.kinds import ATTENTION, EXPERTS, MAMBA, MLP, is_standard
from mamba2_megatron.interop.formats.rows import Rows
from mamba2_megatron.interop.formats.serving import Unserved
from mamba2_megatron.interop.formats.settings import Key, Settings
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.parallel.param_spec import ParamSpec

EMBEDDING, HEAD = "embedding.weight", "lm_head.weight"
GROUPED_NORM_SINCE = "5.23.0"  # older versions of transformers normalise across all the groups

# Every class takes these: the first is its layers, and the rest do not change the function.
ALWAYS_EXPRESSED = frozenset({"pattern", "plugins", *TRAINING_SETTINGS})
# With these values a setting does nothing, so a class that lacks it loses nothing.
NEUTRAL = {
    "ablation": AblationConfig(),
    "options": {},
    "attn_conv": 0,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "attention_multiplier": None,
    "logits_scaling": 1,
    "moe.latent_width": None,
    "moe.routed_scale": 1,
}
INNER_WIDTH = frozenset({"expand", "mamba_heads"})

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


class Format(ABC):
    """One model class of another library.

    It lists what it can express, and takes no other model. So a new kind of layer, or a new model
    setting, cannot be lost in an export.
    """

    name: ClassVar[str]  # as --class spells it
    class_name: ClassVar[str]
    model_type: ClassVar[str]
    native: ClassVar[bool] = True  # the class is part of transformers
    library_name: ClassVar[str] = "transformers"  # as a model card spells it

    # What it can express. The tables serve to choose a class, to write and to read.
    kinds: ClassVar[tuple[str, ...]]  # by their letters
    keys: ClassVar[dict[str, Key]] = {}  # our settings that it has too
    expert_keys: ClassVar[dict[str, Key]] = {}  # likewise of `model.moe`, in a model with experts
    translated: ClassVar[frozenset[str]] = frozenset()  # ours that `_write` and `_read` convert
    only_value: ClassVar[dict[str, Any]] = {}  # ours that it fixes
    constants: ClassVar[dict[str, Any]] = {}  # its own that our model fixes

    # Their names for the modules.
    embedding: ClassVar[str]
    layers: ClassVar[str]
    final_norm: ClassVar[str]
    head: ClassVar[str] = "lm_head"
    # Of a layer's norm, and of what comes before each of its mixer's weights.
    modules: ClassVar[dict[str, tuple[str, str]]] = dict.fromkeys(
        [MAMBA, ATTENTION, MLP, EXPERTS], ("norm", "mixer.")
    )
    renamed: ClassVar[dict[str, dict[str, str]]] = SEPARATE_PROJECTIONS  # inside a mixer
    aliases: ClassVar[dict[str, str]] = {}  # other spellings of a part of a name
    dropped: ClassVar[dict[str, str]] = {}  # what an import leaves out, by the start of its names

    # Settings.

    def unsupported_reason(self, config: ModelConfig) -> str | None:
        """What keeps the class from computing exactly this model, if anything does."""
        for letter, kind in config.kinds.items():
            if letter not in self.kinds or not is_standard(kind):
                return kind.description
        any_value = {*self.keys, *(f"moe.{name}" for name in self.expert_keys), *self.translated}
        any_value |= ALWAYS_EXPRESSED | config.unread_settings()
        unlisted = _unlisted(config, any_value, NEUTRAL | self.only_value)
        return next(unlisted, None) or self.unsupported_shape(config)

    def unsupported_shape(self, config: ModelConfig) -> str | None:
        """The class's rules that span several settings."""
        if MAMBA in config.pattern and config.d_inner % config.d_model:
            return f"an inner width of {config.d_inner}, which is no multiple of model.d_model"
        return None

    def fit(self, config: ModelConfig) -> Fitted:
        """The same function, in a shape that the class accepts."""
        return fit(config)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        """The settings in config.json for a model that has been fitted."""
        explicit = with_defaults_written_out(config)
        written = {key: getattr(explicit, ours) for ours, (key, _) in self.keys.items()}
        if EXPERTS in config.pattern:
            written |= {
                key: getattr(explicit.moe, ours) for ours, (key, _) in self.expert_keys.items()
            }
        return written | self.constants | self._write(config)

    def read(self, settings: Settings) -> ModelConfig:
        """The inverse of `write`. Refuses any setting that would make it another function."""
        settings.require(**self.constants)
        fixed = {name: value for name, value in self.only_value.items() if "." not in name}
        config = self._read(settings, ModelConfig(**settings.read(self.keys), **fixed))
        usual = ModelConfig()
        return replace(config, **{name: getattr(usual, name) for name in config.unread_settings()})

    @abstractmethod
    def _write(self, config: ModelConfig) -> dict[str, Any]:
        """What the tables do not cover."""

    @abstractmethod
    def _read(self, settings: Settings, config: ModelConfig) -> ModelConfig:
        """Complete the `config` that the tables gave."""

    def _read_experts(self, settings: Settings) -> MoeConfig:
        return MoeConfig(router=self.only_value["moe.router"], **settings.read(self.expert_keys))

    # Tensors.

    def depth(self, config: ModelConfig) -> int:
        """How many of our layers make one of theirs."""
        return 1

    def tensors(self, config: ModelConfig) -> dict[str, list[Rows]]:
        """Each of their tensors, as a stack of the rows of ours."""
        stacks: dict[str, list[Rows]] = {}
        for part in param_specs(config):
            self._stack(stacks, self._name(part, config), part, config)
        return stacks

    def stored_as(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """A tensor's name as `tensors` spells it, or the name of each of its first dimension."""
        for alias, usual in self.aliases.items():
            name = name.replace(alias, usual)
        return [name]

    def _stack(
        self, stacks: dict[str, list[Rows]], name: str, part: ParamSpec, config: ModelConfig
    ) -> None:
        """Give one of our weights its place in the tensor `name`."""
        stacks.setdefault(name, []).append(Rows.of(part))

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
        return f"{self.layers}.{layer}.{mixer}{renamed.get(inner, renamed.get(stacked, stacked))}"

    # Where a fitted model runs.

    def least_transformers(self, config: ModelConfig) -> str | None:
        """The version before which transformers would load this as another function."""
        grouped = self.native and MAMBA in config.pattern and config.n_groups > 1
        return GROUPED_NORM_SINCE if grouped else None

    def unserved_by_vllm(self, config: ModelConfig) -> Unserved | None:
        return None

    def unserved_by_llama_cpp(self, config: ModelConfig) -> Unserved | None:
        return None

    def llama_cpp_evidence(self, config: ModelConfig) -> str:
        """What tools/check_llama_cpp.py found."""
        return "Build b9222 gave the right logits for a tiny model of this class."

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
        if fitted.adds_shared_expert:
            found.append(
                f"To fit {self.class_name}, it has all-zero shared experts. They change no output, "
                "and do not learn in fine-tuning."
            )
        if fitted.copies_head:
            found.append(
                f"{self.class_name} cannot tie weights, so the LM head is a copy of the embedding. "
                "Fine-tuning will move them apart."
            )
        return found


def _unlisted(
    group: Any, any_value: set[str], only_value: dict[str, Any], prefix: str = ""
) -> Iterator[str]:
    """The settings of a model, or of a group within it, that the tables do not allow."""
    for field in fields(group):
        name, value = prefix + field.name, getattr(group, field.name)
        if name in any_value or (name in only_value and value == only_value[name]):
            continue
        if is_dataclass(value) and name not in only_value:
            yield from _unlisted(value, any_value, only_value, f"{name}.")
        else:
            yield f"model.{name}={value}"


def with_defaults_written_out(config: ModelConfig) -> ModelConfig:
    return replace(
        config,
        expand=max(config.d_inner // config.d_model, 1),
        mamba_heads=config.ssd_heads,
        attn_heads=config.query_heads,
        attn_kv_heads=config.kv_heads,
        mlp_width=config.d_mlp,
        moe=replace(config.moe, expert_width=config.moe.expert_width or config.d_model),
    )
