"""The `model` settings: the function that is trained, whatever the layout."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from mamba2_megatron.config.ablation import AblationConfig
from mamba2_megatron.config.moe import MoeConfig
from mamba2_megatron.errors import UserError
from mamba2_megatron.plugins import provided

if TYPE_CHECKING:
    from mamba2_megatron.model.kind import LayerKind

# They steer training, but the same weights compute the same function whatever they are.
TRAINING_SETTINGS = "moe.bias_update_rate", "moe.aux_loss_coeff"


@dataclass
class ModelConfig:
    pattern: str = "MMMM"  # one letter a layer: M is Mamba-2, * attention, - MLP, E experts
    vocab_size: int = 272
    d_model: int = 64
    tie_embeddings: bool = True
    norm_eps: float = 1e-5

    # Granite's constants, under its names.
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # of every layer's output
    attention_multiplier: float | None = None  # of the scores; by default, 1 / √attn_head_dim
    logits_scaling: float = 1.0  # divides the logits

    d_state: int = 128
    head_dim: int = 64
    n_groups: int = 1
    expand: int = 2
    mamba_heads: int | None = None  # sets the inner width, in place of expand
    d_conv: int = 4

    attn_head_dim: int = 64
    attn_heads: int | None = None  # by default, d_model / attn_head_dim
    attn_kv_heads: int | None = None  # by default, one for each query head
    attn_conv: int = 0  # width of the convolution on q, k and v; 0 for none
    rotary_fraction: float = 0.5  # of each head; 0 for no position encoding
    rotary_base: float = 10000.0

    mlp: str = "swiglu"  # or relu2, the squared ReLU
    mlp_width: int | None = None  # by default, the width that gives about 8 d_model² weights

    moe: MoeConfig = field(default_factory=MoeConfig)
    ablation: AblationConfig = field(default_factory=AblationConfig)

    plugins: list[str] = field(default_factory=list)  # the modules that define the other letters
    options: dict[str, Any] = field(default_factory=dict)  # the settings of those layers

    def __post_init__(self) -> None:
        if isinstance(self.ablation, dict):  # as a checkpoint or an export holds it
            self.ablation = AblationConfig(**self.ablation)
        if isinstance(self.moe, dict):
            self.moe = MoeConfig(**self.moe)

    @property
    def d_inner(self) -> int:
        return self.mamba_heads * self.head_dim if self.mamba_heads else self.expand * self.d_model

    @property
    def ssd_heads(self) -> int:
        return self.d_inner // self.head_dim

    @property
    def query_heads(self) -> int:
        return self.attn_heads or self.d_model // self.attn_head_dim

    @property
    def kv_heads(self) -> int:
        return self.attn_kv_heads or self.query_heads

    @property
    def rotary_dim(self) -> int:
        return round(self.rotary_fraction * self.attn_head_dim)

    @property
    def has_rotary(self) -> bool:
        return self.rotary_fraction > 0 and "rotary_base" not in self.unread_settings()

    @property
    def d_mlp(self) -> int:
        gated_width = math.ceil(8 * self.d_model / 3 / 256) * 256
        return self.mlp_width or (gated_width if self.mlp == "swiglu" else 4 * self.d_model)

    @property
    def kinds(self) -> "dict[str, LayerKind]":
        """The kind of each letter in the pattern. Everything else about a layer is asked of it."""
        return {kind.letter: kind(self) for _, kind in _kinds_in_use(self, self.plugins)}

    @property
    def expert_count(self) -> int:
        """The number that `parallel.ep` must divide. 0 for a dense model."""
        return math.gcd(*(kind.expert_count() for kind in self.kinds.values()))

    def with_plugins(self, plugins: Sequence[str]) -> Self:
        """With the plugins that it needs named, and their options' defaults written out."""
        plugins = [*self.plugins, *plugins]
        if not any(provided("LAYER_KINDS", plugins)):
            return replace(self, plugins=[])
        needed = [(name, kind) for name, kind in _kinds_in_use(self, plugins) if name]
        options = dict(self.options)
        for _, kind in needed:
            options |= asdict(kind(self).options)
        return replace(self, plugins=sorted({name for name, _ in needed}), options=options)

    def unread_settings(self) -> set[str]:
        """Those that belong to kinds of layer that the pattern does not have."""
        read = {name for kind in self.kinds.values() for name in kind.settings}
        return {name for kind in _built_in() for name in kind.settings} - read

    def check(self) -> None:
        """Refuse a shape that cannot be built."""
        kinds = self.kinds.values()
        for name in (setting.name for setting in fields(self)):
            value = getattr(self, name)
            may_be_zero = name in ("attn_conv", "rotary_fraction")
            if type(value) in (int, float) and not (
                0 < value < math.inf or (may_be_zero and value == 0)
            ):
                least = "zero or more" if may_be_zero else "above zero"
                raise UserError(f"model.{name} is {value}. It must be {least}.")
        known = [name for kind in kinds for name in asdict(kind.options)]
        if unknown := sorted(self.options.keys() - known):
            raise UserError(
                f"model.options.{unknown[0]} is read by no layer of model.pattern. They have "
                f"these options: {', '.join(known) or 'none'}."
            )
        for kind in kinds:
            kind.check()

    def check_run(self, seq_len: int, precision: str, packed: bool) -> None:
        """Refuse a run that some kind of layer does not support, on any layout."""
        for kind in self.kinds.values():
            kind.check_length(seq_len)
            refusal = f"A model with {kind.description} cannot run at"
            if precision == "fp8" and not kind.supports.fp8:
                raise UserError(f"{refusal} train.precision=fp8. Use bf16.")
            if packed and not kind.supports.packed_documents:
                raise UserError(f"{refusal} data.reset_at_documents=true. Set it to false.")

    def can_replay(self, precision: str, packed: bool) -> bool:
        """Whether CUDA graphs can stand for this model's passes."""
        return all(kind.can_replay(precision, packed) for kind in self.kinds.values())


def _built_in() -> "list[type[LayerKind]]":
    """Imported late, as a plugin is: settings can then be read without loading torch."""
    return import_module("mamba2_megatron.model.layers").LAYER_KINDS


def _kinds_in_use(
    config: ModelConfig, plugins: Sequence[str]
) -> "list[tuple[str, type[LayerKind]]]":
    """Each with the name of its plugin, which is empty for the built-in kinds."""
    offered = [("", kind) for kind in _built_in()] + [*provided("LAYER_KINDS", plugins)]
    by_letter: dict[str, tuple[str, type[LayerKind]]] = {}
    for plugin, kind in offered:
        if kind.applies(config):
            _, other = by_letter.setdefault(kind.letter, (plugin, kind))
            if other is not kind or len(kind.letter) != 1:
                raise UserError(
                    f"{kind.__name__}, of the plugin {plugin}, has the letter {kind.letter!r}. "
                    f"Give it one character of its own. These are taken: {' '.join(by_letter)}"
                )
    if not config.pattern or set(config.pattern) - by_letter.keys():
        choices = ", ".join(f"{letter} for {kind.name}" for letter, (_, kind) in by_letter.items())
        raise UserError(
            f"model.pattern is {config.pattern!r}. Give one letter a layer: {choices}. For any "
            "other, add --plugin MODULE."
        )
    return [found for letter, found in by_letter.items() if letter in config.pattern]
